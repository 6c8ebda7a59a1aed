"""One case from start to verdict, inside a worker."""

import collections
import copy
import re
import time
import traceback
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends import interpreters, open_backend
from kernfuzz.backends.interface import Backend
from kernfuzz.checks.baseline import bias_of, check_baseline, is_plain
from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.lookahead import Lookahead
from kernfuzz.checks.memory import HeldResults, check_buffers
from kernfuzz.checks.paths import run_paths
from kernfuzz.checks.properties import check_properties
from kernfuzz.checks.support import States, lacking, require_support
from kernfuzz.checks.truth import Expectation, values_key
from kernfuzz.checks.truth_cache import expect_cached
from kernfuzz.checks.values import (
    check_determinism,
    check_form,
    check_values,
    damage_of,
    differing,
    digest_of,
)
from kernfuzz.data.recipe import DENSE, Call, Case
from kernfuzz.data.verdict import Failure, Outcome, Verdict, failed
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe, foreign_frames, user_line
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import with_inputs
from kernfuzz.phase import Phase, PhaseClock
from kernfuzz_oracles import DeclarationError, Discard, Unfollowable

# jax keeps about 2 MB for every shape that it has compiled.
SHAPES_BEFORE_FORGETTING = 50
TRACEBACK_FRAMES = 8
# Enough of a message to tell two exceptions apart; later words tend to describe the case.
SYMPTOM_WORDS = 3
# Slack and bias are reported as averages: after this many of a target's cases, one in so many is enough.
SAMPLED_CASES, SAMPLE_STRIDE = 500, 8


class Runner:
    """Owns what outlives a case: backends, kernel state, the latest truth, and the latest call."""

    def __init__(self, targets: dict[str, Target], device: str | None, clock: PhaseClock) -> None:
        self.targets, self.device, self.clock = targets, device, clock
        self.latest: KernelCall | None = None
        self._backends: dict[str, Backend] = {}
        self._shapes: dict[str, set[Any]] = {}
        self._states = States()
        self._supported: set[Target] = set()
        self._judged: collections.Counter[Target] = collections.Counter()
        self._truth: tuple[Any, Expectation] | None = None
        self._lookahead = Lookahead(self._expect)
        self._following: Call | None = None
        self._held: HeldResults | None = None
        self._passed: tuple[KernelCall, Verdict] | None = None

    def backend_of(self, target: Target) -> Backend:
        """Raises Skip where the target cannot run at all."""
        if target in self._supported:
            return self._backends[target.backend]
        if target.backend not in self._backends:
            try:
                with self.clock.during(Phase.IMPORT):
                    self._backends[target.backend] = open_backend(target.backend, self.device)
            except ModuleNotFoundError as error:
                if error.name != target.backend:
                    raise
                skip(f"needs {target.backend}, which is not installed")
        if reason := lacking(target, self._backends[target.backend]):
            skip(reason)
        self._supported.add(target)
        return self._backends[target.backend]

    def why_not(self, name: str) -> str:
        """Why a target cannot run at all, if it cannot."""
        try:
            self.backend_of(self.targets[name])
        except Skip as reason:
            return str(reason)
        return ""

    def inputs_of(self, target: Target, case: Case) -> dict[str, Any]:
        return expand_inputs(target, case, narrow=self.backend_of(target).narrows_integers(case.recipe.dtype))

    def expectation_of(self, target: Target, case: Case) -> Expectation:
        key = values_key(target, case)
        if self._truth is not None and self._truth[0] == key:
            return self._truth[1]
        self._truth = self._passed = None
        if (expectation := self._lookahead.take(key)) is None:
            start = time.monotonic()
            with self.clock.during(Phase.TRUTH):
                expectation = self._expect(target, case)
            self._lookahead.note(target, case, time.monotonic() - start)
        self._truth = (key, expectation)
        return expectation

    def _expect(self, target: Target, case: Case) -> Expectation:
        stage = "making the inputs"
        try:
            inputs = self.inputs_of(target, case)
            stage = f"the truth {target.op.name!r}"
            if case.raises:
                return Expectation(target, case.recipe.dtype, inputs, "dict", {})
            return expect_cached(target, case, inputs)
        except (Discard, MemoryError):
            raise
        except (DeclarationError, Unfollowable) as error:
            raise HarnessError(f"{stage}: {error}") from error
        except (Exception, SystemExit) as error:
            raise HarnessError(f"{stage} raised {describe(error)}") from error

    def _look_ahead(self) -> None:
        if self._following and self._truth:
            self._lookahead.prepare(
                self.targets[self._following.target], self._following.case, self._truth[0]
            )

    def run(self, call: Call, *, detail: bool = False, following: Call | None = None) -> Verdict:
        """The truth of the `following` call is computed if this one's device is found busy."""
        target, case = self.targets[call.target], call.case
        # Reading the results late would hide a missing wait between streams, which stress is there to show.
        self._following = None if case.recipe.stress else following
        backend = None
        try:
            backend = self.backend_of(target)
            require_support(target, case.recipe, backend)
            self._note_shape(target, case, backend)
            if case.swept:
                return run_paths(self, target, case)
            expectation = self.expectation_of(target, case)
            with (
                backend.running(case.recipe.dtype, case.recipe.stress),
                interpreters.Watch(backend.device, case.recipe.stress) as watch,
                np.errstate(all="ignore"),
            ):
                verdict = self._attempt(expectation, case, detail)
            if watch.race:
                verdict = self._with_race(verdict, watch.race)
            verdict.where = watch.interpreter or backend.device
            return verdict
        except Skip as reason:
            return Verdict(Outcome.SKIPPED, str(reason))
        except Discard as discard:
            return Verdict(Outcome.DISCARDED, user_line(discard))
        except HarnessError as error:
            return Verdict(Outcome.BROKEN, str(error))
        except Exception as error:
            if isinstance(error, MemoryError) or (backend and backend.is_out_of_memory(error)):
                self.latest = self._truth = self._held = self._passed = None
                return Verdict(Outcome.OUT_OF_MEMORY)
            text = "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES))
            return Verdict(Outcome.BROKEN, f"kernfuzz itself failed, not the kernel:\n{text}", spoiled=True)
        finally:
            self.clock.set(Phase.HARNESS)

    @staticmethod
    def _with_race(verdict: Verdict, race: str) -> Verdict:
        """A detected race is the cause of whatever else went wrong, and a fault even where nothing did."""
        also = f"; {verdict.failure.message}" if verdict.failure else ""
        return attrs.evolve(verdict, outcome=Outcome.FAILED, failure=Failure("race", "race", race + also))

    def _note_shape(self, target: Target, case: Case, backend: Backend) -> None:
        shapes = self._shapes.setdefault(target.backend, set())
        shapes.add((target.name, case.recipe.dtype, *case.recipe.dims.values()))
        if len(shapes) > SHAPES_BEFORE_FORGETTING:
            shapes.clear()
            backend.forget_shapes()

    def placed(self, expectation: Expectation, case: Case, earlier: KernelCall | None = None) -> KernelCall:
        target = expectation.target
        backend = self.backend_of(target)
        state = None
        if target.setup:
            self.clock.set(Phase.IMPORT)
            state = self._states.get(target, case.recipe, backend)
        self.clock.set(Phase.CHECKING)
        call = KernelCall(expectation, case.recipe, backend, self.clock, state)
        call.place(earlier.buffers if earlier else {})
        return call

    def call_aside(self, expectation: Expectation, case: Case, kernel: Function) -> KernelCall:
        """A forward call that is not the one being judged."""
        call = self.placed(expectation, case)
        call.run(kernel, backward=False)
        return call

    def _attempt(self, expectation: Expectation, case: Case, detail: bool) -> Verdict:
        """Judge the case, telling a refused layout from an exception."""
        verdict = self._caught(expectation, case, detail)
        if not (verdict.failure and verdict.failure.kind in ("exception", "lowering")):
            return verdict
        strided = tuple(f"{name} {a.layout}" for name, a in case.recipe.arrays.items() if a.layout != DENSE)
        if not strided:
            return verdict
        twin = self._caught(expectation, case.dense(), detail)
        if twin.outcome is not Outcome.PASSED:
            return twin
        # An exception that does not come back was no refusal, but a fault that shows now and then.
        if not self._caught(expectation, case, detail).shows(verdict.failure.symptom):
            return verdict
        return attrs.evolve(twin, refused=strided)

    def _caught(self, expectation: Expectation, case: Case, detail: bool) -> Verdict:
        try:
            return self._judge(expectation, case, detail)
        except Malformed as malformed:
            return failed(Failure("mismatch", "form", str(malformed)))
        except KernelRaised as raised:
            return self._raised(raised.error, expectation.target, case)

    def _raised(self, error: BaseException, target: Target, case: Case) -> Verdict:
        backend = self.backend_of(target)
        if case.raises in [kind.__name__ for kind in type(error).__mro__]:
            return Verdict(Outcome.PASSED, asserted=True)
        if backend.is_out_of_memory(error):
            raise MemoryError from error
        if isinstance(error, Discard):
            raise error
        if isinstance(error, ImportError):
            raise HarnessError(f"the kernel could not import what it needs: {describe(error)}")
        log = foreign_frames(error)
        try:
            with self.clock.during(Phase.KERNEL, then=Phase.CHECKING):
                backend.wait()
        except Exception:
            message = f"the device's context is spoiled after {describe(error)}"
            return failed(Failure("crash", "crash", message, log=log), spoiled=True)
        # Without its numbers or its line, which change with the case and with every edit.
        symptom = " ".join(
            [type(error).__name__, *re.findall(r"\b[A-Za-z_]{2,}\b", str(error))[:SYMPTOM_WORDS]]
        )
        return failed(Failure(interpreters.kind_of(error), symptom, describe(error), log=log))

    def _judge(self, expectation: Expectation, case: Case, detail: bool) -> Verdict:
        target, earlier, held = expectation.target, self.latest, self._held
        reuse = case.recipe.reuse and earlier is not None and earlier.expectation.target is target
        self.latest = self._held = None
        if held and held.target != target.name:  # a result in shared memory is its own kernel's fault
            held = None
        call = self.placed(expectation, case, earlier if reuse else None)
        if held and reuse:  # a result may be a view of a buffer that this call is entitled to write
            held = None if call.writable else held.refreshed()
        call.run(target.kernel, meanwhile=self._look_ahead if self._following else None)
        if case.raises:
            return failed(Failure("mismatch", "no exception", f"the kernel did not raise {case.raises}"))
        self.latest = call
        failure = check_buffers(call) or check_form(call)
        if failure:
            # What went through a guard band may have damaged anything in the process.
            return failed(failure, spoiled=any(buffer.breached() for buffer in call.buffers.values()))
        overwrite = held.check() if held else None
        verdict = self._judge_outputs(call, case, detail)
        if call.backend.writable:
            self._held = HeldResults(target.name, call.backend, call.on_device, call.outputs)
            if target.relations or target.op.relations or target.baseline:
                self._held = self._held.refreshed()  # their calls are not the next one's doing
        if overwrite and not verdict.failure:
            verdict = failed(overwrite)
        verdict.seconds, verdict.digest = call.seconds, digest_of(call) if detail else ""
        return verdict

    def _judge_outputs(self, call: KernelCall, case: Case, detail: bool) -> Verdict:
        varied: tuple[str, ...] = ()
        repeat = self._passed is not None and _layouts(self._passed[0]) == _layouts(call)
        if self._passed:
            changed = differing(call, self._passed[0].outputs)
            # A check may read the elements that the budget leaves unspecified.
            settled = repeat or not (call.expectation.target.checks or call.expectation.target.op.checks)
            if settled and not changed and (self._passed[1].damage or not detail):
                self._passed = (call, self._passed[1])
                same = copy.copy(self._passed[1])
                same.bias = None
                return same
            varied = changed if repeat else ()  # another layout may sum in another order
        comparisons = {name: call.expectation.compare(name, got) for name, got in call.outputs.items()}
        failure = check_values(call, comparisons) or check_determinism(call, varied)
        answer = failure or self._beyond_the_budget(call, case)
        failure = answer if isinstance(answer, Failure) else None
        self._judged[call.expectation.target] += 1
        count = self._judged[call.expectation.target]
        sampled = comparisons.values() if count <= SAMPLED_CASES or count % SAMPLE_STRIDE == 0 else ()
        slacks = [comparison.slack for comparison in sampled if comparison.slack is not None]
        verdict = Verdict(
            Outcome.FAILED if failure else Outcome.PASSED,
            failure=failure,
            judged={
                name: (comparison.judged, comparison.elements) for name, comparison in comparisons.items()
            },
            doubt=call.expectation.doubt,
            asserted=answer is True,
            ratio=max(comparison.ratio for comparison in comparisons.values()),
            slack=max(slacks, default=None),
            bias=bias_of(call) if sampled and not failure and is_plain(case) else None,
            varied=varied,
            damage=damage_of(call, comparisons) if detail else "",
            winners=next((c.winners for c in comparisons.values() if detail and c.winners), {}),
        )
        if not failure and not repeat:
            self._passed = (call, verdict)
        return verdict

    def _beyond_the_budget(self, call: KernelCall, case: Case) -> Failure | bool:
        expectation, target = call.expectation, call.expectation.target
        if target.baseline and is_plain(case):
            try:
                baseline = self.call_aside(expectation, case.dense(), target.baseline)
            except (KernelRaised, Malformed) as fault:
                cause = fault.error if isinstance(fault, KernelRaised) else fault
                if call.backend.is_out_of_memory(cause):
                    raise MemoryError from cause
                raise HarnessError(f"the baseline raised {describe(cause)}") from cause
            if (wrong := check_form(baseline)) and wrong.symptom == "shape":
                raise HarnessError(f"in the baseline, {wrong.message}")
            if failure := check_baseline(call, baseline):
                return failure
        if not (target.checks or target.op.checks or target.relations or target.op.relations):
            return False

        def recall(replaced: dict[str, Any]) -> KernelCall:
            kept = {
                n: v
                for n, v in expectation.inputs.items()
                if n in case.recipe.arrays and n not in target.op.derived_order
            }
            other = with_inputs(target, Case(case.dense().recipe, kept, pinned=True), replaced)
            return self.call_aside(
                attrs.evolve(expectation, inputs=self.inputs_of(target, other)), other, target.kernel
            )

        with self.clock.during(Phase.TRUTH, then=Phase.CHECKING):
            return check_properties(call, recall)


def _layouts(call: KernelCall) -> list[str]:
    return [array.layout for array in call.recipe.arrays.values()]
