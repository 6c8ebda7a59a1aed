"""One case from start to verdict, inside a worker."""

import functools
import traceback
from typing import Any

import attrs

from kernfuzz.backends.interface import Backend
from kernfuzz.checks.call import KernelCall
from kernfuzz.checks.caller import Caller, as_watched
from kernfuzz.checks.expectations import Expectations
from kernfuzz.checks.judge import Judge
from kernfuzz.checks.offsets import judged_vast
from kernfuzz.checks.paths import run_paths
from kernfuzz.checks.raised import Attempt, allowing_refusal, caught
from kernfuzz.checks.reference import unless_shared
from kernfuzz.checks.support import require_launch, require_support
from kernfuzz.checks.truth import Expectation
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome, Verdict, wrong_in
from kernfuzz.declare.options import Skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, user_line
from kernfuzz.phase import Phase, PhaseClock
from kernfuzz_oracles import Discard
from kernfuzz_oracles.errors import GraphTooLarge

# jax keeps about 2 MB for every shape that it has compiled.
SHAPES_BEFORE_FORGETTING = 50
TRACEBACK_FRAMES = 8


class Runner(Caller):
    def __init__(self, targets: dict[str, Target], device: str | None, clock: PhaseClock) -> None:
        super().__init__(targets, device, clock)
        self._expectations, self._judge = Expectations(self), Judge(self)
        self._shapes: dict[str, set[Any]] = {}

    @property
    def latest(self) -> KernelCall | None:
        """The latest call that was judged, if it returned."""
        return self._judge.latest

    def expectation_of(self, target: Target, case: Case, *, quick: bool = False) -> Expectation:
        expectation = self._expectations.of(target, case, quick=quick)
        if not (overlooked := case.recipe.overlooked):
            return expectation
        # The judge knows a repeat by its expectation, so that is copied only where it differs.
        wrong = frozenset(name for name in expectation.everything if wrong_in(name) in overlooked)
        return attrs.evolve(expectation, overlooked=wrong) if wrong else expectation

    def run(self, call: Call, *, detail: bool = False, following: Call | None = None) -> Verdict:
        """The truth of the `following` call is computed if this one's device is found busy."""
        target, case, backend = self.targets[call.target], call.case, None
        try:
            backend = self.backend_of(target)
            require_support(target, case.recipe, backend)
            self._note_shape(target, case, backend)
            return run_paths(self, target, case) if case.swept else self._run(target, call, detail, following)
        except Skip as reason:
            return Verdict(Outcome.SKIPPED, str(reason))
        except Discard as discard:
            implied = str(discard).startswith("implied")  # there is no kf.assume to point at
            return Verdict(Outcome.DISCARDED, (not implied and user_line(discard)) or str(discard))
        except HarnessError as error:
            return Verdict(Outcome.BROKEN, str(error))
        except Exception as error:
            if isinstance(error, MemoryError) or (backend and backend.is_out_of_memory(error)):
                self._judge.forget()
                self._expectations.forget()
                if isinstance(error, GraphTooLarge):
                    return Verdict(Outcome.OUT_OF_MEMORY, str(error), too_large=True)
                return Verdict(Outcome.OUT_OF_MEMORY)
            text = "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES))
            return Verdict(Outcome.BROKEN, f"kernfuzz itself failed, not the kernel:\n{text}", spoiled=True)
        finally:
            self.clock.set(Phase.HARNESS)

    def _run(self, target: Target, call: Call, detail: bool, following: Call | None) -> Verdict:
        case, meanwhile = call.case, None
        try:
            expectation = self.expectation_of(target, case, quick=call.can_wait)
        except GraphTooLarge:
            if not call.can_wait:
                raise
            return Verdict(Outcome.NOT_RUN, put_off=True)
        # Reading the results late would hide a missing wait between streams, which stress is there to show.
        if following and not case.recipe.stress:
            meanwhile = functools.partial(
                self._expectations.prepare, self.targets[following.target], following.case
            )
        judge = functools.partial(self._judge.verdict, expectation, detail=detail, meanwhile=meanwhile)
        attempt = functools.partial(caught, judge, self, target)
        lenient = functools.partial(self._watched, functools.partial(allowing_refusal, attempt), expectation)
        if name := case.recipe.vast:
            return judged_vast(
                lenient, functools.partial(self._watched, attempt, expectation), target, case, name
            )
        return lenient(case)

    def _watched(self, attempt: Attempt, expectation: Expectation, case: Case) -> Verdict:
        with self.watching(expectation.target, case) as watch:
            watch.any_order = expectation.any_order
            watch.limits |= expectation.gaps
            try:
                verdict = unless_shared(attempt(case), self.latest, self, expectation, case)
            except Skip:
                if not watch.faults:  # which stand, and may have sent the kernel where it was skipped
                    raise
                verdict = Verdict(Outcome.SKIPPED)
        verdict = as_watched(verdict, watch, case.recipe.overlooked)
        return require_launch(expectation.target, self.backend_of(expectation.target), verdict)

    def _note_shape(self, target: Target, case: Case, backend: Backend) -> None:
        shapes = self._shapes.setdefault(target.backend, set())
        shapes.add((target.name, case.recipe.dtype, *case.recipe.dims.values()))
        if len(shapes) > SHAPES_BEFORE_FORGETTING:
            shapes.clear()
            backend.forget_shapes()
