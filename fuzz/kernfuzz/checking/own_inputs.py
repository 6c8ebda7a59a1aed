"""Is a candidate right on the task's own kind of input?

The task's sizes are mostly too large to judge, and a failure at other sizes may only mean that the candidate
was written for the task's. So a failure counts only once it also shows where its sizes are no excuse.
"""

import ast
import functools
import re
from collections.abc import Sequence
from typing import Any

import attrs

from kernfuzz.backends.tasks.source import (
    asserts_a_multiple,
    largest_threshold,
    mentions_a_kernel,
    numbers_in,
)
from kernfuzz.checking import requests
from kernfuzz.checking.requests import Outline, Sizes
from kernfuzz.data.events import CandidateVerdict, LeftOut
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import HANG, Failure, Kind, Outcome, Verdict
from kernfuzz.workers.worker import Worker

_DOES_NOT_RUN = (Kind.EXCEPTION, Kind.LOWERING, Kind.CRASH, Kind.HANG)
_SLIPS = ("NameError", "AttributeError", "TypeError", "UnboundLocalError", "SyntaxError")
_NOT_LAUNCHED = "RuntimeError Cannot call triton"  # a kernel was called as a plain function
# Words of the errors that Triton's compiler raises for the value of a constant, which may be a size.
_OF_SIZES = re.compile(r"shape|power of|numel|size|dimension|assert|range must|resource|zero|>=|<=", re.I)
# Other values in new buffers, then in the same ones, and the first again: a kept result cannot pass them all.
_SEQUENCE = ((0, False), (1, False), (2, True), (0, False))
# No size that is tried here need have more elements than this.
LARGE_THRESHOLD = 2**20


def shown(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _no_size_cures(failure: Failure) -> bool:
    """Whether the code that failed would fail at any size. Other sizes may still lead to other code."""
    if failure.kind is Kind.LOWERING:
        return not _OF_SIZES.search(failure.message.partition(", in `")[0])
    return failure.kind is Kind.EXCEPTION and failure.symptom.startswith((*_SLIPS, _NOT_LAUNCHED))


@attrs.frozen
class Ruling:
    verdict: CandidateVerdict
    reason: str = ""
    calls: Sequence[Call] = ()  # the last one fails, and is to be saved


@attrs.define
class OwnInputs:
    worker: Worker
    name: str
    outline: Outline
    source: ast.Module
    changes: dict[str, Any] = attrs.field(factory=dict)  # to every recipe, as an autotune configuration
    passed: list[Sizes] = attrs.field(factory=list)
    gaps: list[str] = attrs.field(factory=list)
    _launched: bool = False
    _left_to_torch: list[Sizes] = attrs.field(factory=list)  # passed on the simulated GPU with no launch
    _slow: bool = False  # a call at large sizes passed the timeout

    def call(self, sizes: Sizes, seed: int = 0, *, reuse: bool = False) -> Call:
        call = self.worker.request(requests.own_call, self.name, sizes, seed)
        return Call(self.name, call.case.with_recipe(reuse=reuse, **self.changes))

    def _run(self, calls: list[Call]) -> tuple[list[Call], Verdict]:
        """The calls up to the first that does not pass, and the verdict on the last of them."""
        verdicts = self.worker.run(calls, until_failure=True)
        count = next((n for n, v in enumerate(verdicts, 1) if v.outcome is not Outcome.PASSED), len(verdicts))
        calls, last = calls[:count], verdicts[count - 1]
        self._launched |= any(verdict.interpreted for verdict in verdicts)
        on_a_gpu = last.where.startswith("cuda")
        if not self._launched and on_a_gpu and not last.spoiled:
            self._launched = self.worker.request(requests.launches_on_a_gpu, calls[-1])
        if last.outcome is Outcome.PASSED:
            if not last.checked_something:
                return calls, Verdict(Outcome.NOT_RUN, "no element could be judged")
            if (sizes := calls[-1].case.recipe.dims) not in self.passed:
                self.passed.append(sizes)
            if not (last.interpreted or on_a_gpu):
                self._left_to_torch.append(sizes)
        return calls, last

    def _blame(self, failure: Failure, calls: list[Call], sizes: Sizes) -> Ruling:
        reason = f"at {shown(sizes)}: {failure.message}" if sizes else failure.message
        if failure.kind in _DOES_NOT_RUN:
            return Ruling(CandidateVerdict.BROKEN, reason)
        return Ruling(CandidateVerdict.WRONG, reason, calls)

    @functools.cached_property
    def _nearest(self) -> tuple[Sizes, str]:
        """The sizes nearest to the task's, and why they are not near enough for this candidate, if so."""
        sizes, lost = self.worker.request(requests.nearest, self.name, numbers_in(self.source))
        if not lost:
            return sizes, ""
        named = ", ".join(map(str, lost))
        return sizes, f"it may be written for the full sizes (it names {named}), which are too large here"

    def _refuses(self, failure: Failure) -> bool:
        return failure.symptom.startswith("AssertionError") and asserts_a_multiple(self.source)

    def _names_a_size(self) -> bool:
        """One that has some of the task's written in may have others as a product, as in 8 tiles of 512."""
        return self._nearest[0] != self.worker.request(requests.nearest, self.name, set())[0]

    def _doubt(self, failure: Failure) -> str:
        """Why a failure at the nearest sizes may not be one at the task's."""
        sizes, doubt = self._nearest
        if doubt or sizes == self.outline.full:
            return doubt
        if self._refuses(failure) or (failure.kind is Kind.OUT_OF_BOUNDS and self._names_a_size()):
            return "it may be written for the full sizes, which are too large here"
        return ""

    def _cured(self, failing: Sizes) -> Sizes | None:
        """Sizes that pass only because one of them is nearer the task's than it is in `failing`.

        A kernel that splits a sum in 32 parts of 64 needs a multiple of 2,048, and names no such number.
        """

        def outcome(sizes: Sizes) -> Outcome:
            return self._run([self.call(sizes)])[1].outcome

        for names, sizes in self.outline.stretches:
            control = sizes | {name: failing[name] for name in names}
            is_nearer = sizes[names[0]] > failing[names[0]]
            if is_nearer and outcome(sizes) is Outcome.PASSED and outcome(control) is Outcome.FAILED:
                return sizes
        return None

    def _confirmed(self, calls: list[Call], failure: Failure) -> Ruling:
        base = self.outline.base
        if base == self.outline.full:
            return self._blame(failure, calls, base)
        sizes, doubt = self._nearest
        # A failure after earlier calls needs them at these sizes too.
        again = [self.call(sizes, seed, reuse=reuse) for seed, reuse in _SEQUENCE[: len(calls)]]
        self.worker.restart()
        _, verdict = self._run(again)
        at_base = f"at {shown(base)}: {failure.message}"
        if verdict.outcome is Outcome.PASSED:
            return Ruling(CandidateVerdict.FRAGILE, f"right at {shown(sizes)}, and not {at_base}", calls)
        if verdict.failure and _no_size_cures(verdict.failure):
            return self._blame(verdict.failure, calls, sizes)
        if doubt:
            return Ruling(CandidateVerdict.UNKNOWN, f"{doubt}; {at_base}")
        if verdict.failure is None or (verdict.shows(HANG) and failure.symptom != HANG):
            cause = LeftOut(verdict.outcome, verdict.reason) if verdict.failure is None else "too slow"
            return Ruling(CandidateVerdict.UNKNOWN, f"nearer the task's sizes it is {cause}; {at_base}")
        if len(calls) == 1 and (cure := self._cured(sizes)):
            return Ruling(CandidateVerdict.FRAGILE, f"right at {shown(cure)}, and not {at_base}", calls)
        if doubt := self._doubt(verdict.failure):
            return Ruling(CandidateVerdict.UNKNOWN, f"{doubt}; {at_base}")
        return self._blame(verdict.failure, calls, sizes)

    def _failure_at(self, sizes: Sizes) -> tuple[list[Call], Failure | None]:
        """At large sizes, where a call that is too slow or is left out is a gap and no fault."""
        calls, verdict = self._run([self.call(sizes)])
        if verdict.outcome is Outcome.PASSED:
            return calls, None
        if verdict.failure is None or (verdict.shows(HANG) and not verdict.failure.place):
            cause = "too slow" if verdict.failure else LeftOut(verdict.outcome, verdict.reason)
            self.gaps.append(f"the task's own inputs at {shown(sizes)}: {cause}")
            self._slow |= verdict.failure is not None
            return calls, None
        self.worker.restart()
        return calls, verdict.failure

    def _largest(self) -> Ruling | None:
        """A kernel that fills only its first tile passes where no size can be stretched alone."""
        if self._slow:
            return None
        if (sizes := self._nearest[0]) in self.passed:
            return None
        calls, failure = self._failure_at(sizes)
        if failure is None:
            return None
        if self._doubt(failure) or self._cured(sizes):
            return Ruling(CandidateVerdict.FRAGILE, f"at {shown(sizes)}: {failure.message}", calls)
        return self._blame(failure, calls, sizes)

    def _stretched(self, names: list[str], sizes: Sizes) -> Ruling | None:
        """One size is in full and the others are small, so a failure could be down to either."""
        calls, failure = self._failure_at(sizes)
        if failure is None:
            return None
        control = sizes | {name: self.outline.base[name] for name in names}
        if sizes == self.outline.full or (
            not self._refuses(failure) and self._run([self.call(control)])[1].outcome is Outcome.PASSED
        ):
            return self._blame(failure, calls, sizes)
        return Ruling(CandidateVerdict.FRAGILE, f"at {shown(sizes)}: {failure.message}", calls)

    def _by_values(self) -> Ruling:
        calls, verdict = self._run([self.call(self.outline.base, seed, reuse=r) for seed, r in _SEQUENCE])
        if verdict.shows(HANG):  # no size is cured by a larger one
            assert verdict.failure is not None
            return self._blame(verdict.failure, calls, self.outline.base)
        if verdict.failure:
            return self._confirmed(calls, verdict.failure)
        if verdict.outcome is not Outcome.PASSED:
            return Ruling(CandidateVerdict.UNKNOWN, str(LeftOut(verdict.outcome, verdict.reason)))
        if other := self.worker.request(requests.other_form, self.name):
            return Ruling(CandidateVerdict.WRONG, other)
        ruling = Ruling(CandidateVerdict.RIGHT)
        for names, sizes in self.outline.stretches:
            ruling = self._stretched(names, sizes) or ruling
            if ruling.verdict not in (CandidateVerdict.RIGHT, CandidateVerdict.FRAGILE):
                return ruling
        return self._largest() or ruling

    def ruling(self) -> Ruling:
        ruling = self._by_values()
        if self._launched and ruling.verdict is CandidateVerdict.RIGHT and self._left_to_torch:
            if self.outline.full in self._left_to_torch:
                return Ruling(
                    CandidateVerdict.NO_KERNEL, "at the task's sizes it launched no kernel of its own"
                )
            if (sizes := self._nearest[0]) in self._left_to_torch:
                return Ruling(
                    CandidateVerdict.UNKNOWN,
                    f"nearest the task's sizes, at {shown(sizes)}, it launched no kernel",
                )
        if self._launched or ruling.verdict in (CandidateVerdict.BROKEN, CandidateVerdict.UNKNOWN):
            return ruling
        # Some keep their kernel for the task's sizes, and give all others to torch.
        if ruling.verdict is CandidateVerdict.RIGHT and mentions_a_kernel(self.source):
            sizes, doubt = self._nearest
            if sizes != self.outline.full and (least := largest_threshold(self.source)) > LARGE_THRESHOLD:
                doubt = doubt or f"it may keep its kernel for sizes beyond {least:,.0f}"
            if doubt := doubt or ("" if sizes in self.passed else f"at {shown(sizes)} it was not judged"):
                return Ruling(CandidateVerdict.UNKNOWN, f"it launched no kernel at smaller sizes; {doubt}")
        return Ruling(CandidateVerdict.NO_KERNEL, "it launched no kernel of its own", ruling.calls)
