"""What it takes to call any target in this process: its backend, its inputs, its state and its buffers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends import interpreters, open_backend
from kernfuzz.backends.interface import Backend
from kernfuzz.checks.call import KernelCall
from kernfuzz.checks.support import States, lacking
from kernfuzz.checks.truth import Expectation
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import GRADIENTS, VALUES, VARIES, Failure, Kind, Outcome, Verdict
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.phase import Phase, PhaseClock
from kernfuzz.simulator.report import RAN_AS_PTX

# No honest kernel runs out of memory on arrays of this many elements: even their fourth power is 64 MiB.
TINY_ELEMENTS = 64
# Where the smallest case is larger than that, a few times its size is still tiny, up to the second figure.
TINY_FACTOR, MOST_TINY_ELEMENTS = 4, 2**14
UNWATCHED = "races and stray loads that left no mark: --device sim sees them in Triton and CUDA kernels"


@functools.cache
def _tiny_elements(target: Target) -> int:
    space = space_of(target, NO_MEMORY_LIMIT)
    return max(TINY_ELEMENTS, min(TINY_FACTOR * space.elements(space.smallest), MOST_TINY_ELEMENTS))


def _is_tiny(expectation: Expectation) -> bool:
    limit = _tiny_elements(expectation.target)
    return all(getattr(value, "size", 1) <= limit for value in expectation.inputs.values()) and all(
        out.value.size <= limit for out in expectation.outputs.values()
    )


class Caller:
    def __init__(self, targets: dict[str, Target], device: str | None, clock: PhaseClock) -> None:
        self.targets, self.device, self.clock = targets, device, clock
        self._backends: dict[str, Backend] = {}
        self._supported: set[Target] = set()
        self._states = States()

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

    @contextlib.contextmanager
    def watching(self, target: Target, case: Case) -> Iterator[interpreters.Watch]:
        """Surrounds all the calls of one case."""
        backend, recipe, stress = self.backend_of(target), case.recipe, case.recipe.stress
        with (
            backend.running(recipe.dtype, stress and not target.default_stream),
            interpreters.Watch(
                backend.device,
                stress,
                schedule=recipe.schedule,
                target=target.name,
                tuning=recipe.tuning,
                threads=recipe.threads,
            ) as watch,
            np.errstate(all="ignore"),
        ):
            try:
                yield watch
            finally:
                if watch.broken:
                    raise HarnessError(watch.broken)

    def placed(self, expectation: Expectation, case: Case, earlier: KernelCall | None = None) -> KernelCall:
        target = expectation.target
        backend = self.backend_of(target)
        backend.switch_to(target.name)
        state = None
        if target.setup:
            self.clock.set(Phase.IMPORT)
            state = self._states.get(target, case.recipe, backend)
        self.clock.set(Phase.CHECKING)
        self.clock.set_tiny(_is_tiny(expectation))
        call = KernelCall(expectation, case.recipe, backend, self.clock, state)
        call.place(earlier.buffers if earlier else {})
        return call

    def call_aside(self, expectation: Expectation, case: Case, kernel: Function) -> KernelCall:
        """A forward call that is not the one being judged."""
        call = self.placed(expectation, case)
        call.run(kernel, backward=False)
        return call


def as_watched(verdict: Verdict, watch: interpreters.Watch, overlooked: tuple[str, ...] = ()) -> Verdict:
    """The same verdict, completed with where the calls ran and what was seen there."""
    faults = [fault for fault in watch.faults if fault.symptom not in overlooked]
    # It is the cause of whatever else went wrong, and a fault even where nothing did.
    if watch.race and "race" not in overlooked:
        also = f"; {verdict.failure.message}" if verdict.failure else ""
        verdict.outcome, verdict.failure = Outcome.FAILED, Failure(Kind.RACE, "race", watch.race + also)
    elif faults:  # likewise, and the first may have caused the later ones
        verdict.outcome, verdict.failure = Outcome.FAILED, faults[0]
    elif watch.hints and verdict.failure and verdict.failure.symptom in (VALUES, GRADIENTS, VARIES):
        hint = f"\n{min(watch.hints, key=RAN_AS_PTX.__eq__)}"  # the first that says more than that
        verdict.failure = attrs.evolve(verdict.failure, message=verdict.failure.message + hint, hint=hint)
    if watch.uncompiled and verdict.failure:  # no launch has said where it happened
        watch.interpreter = watch.uncompiled[0]
    elif watch.uncompiled and not watch.tuners:  # an autotuner catches such errors, and has gaps of its own
        watch.limits.add(f"{watch.uncompiled[1]}: it does not compile, and its caller went on without it")
    if watch.device.startswith("cuda") and watch.interpreter is None:
        watch.limits.add(UNWATCHED)
    verdict.thread_risk = watch.thread_risk
    verdict.where, verdict.interpreted = watch.interpreter or watch.device, watch.interpreter is not None
    verdict.limits, verdict.tuned = frozenset(watch.limits), frozenset(watch.tuned)
    verdict.vast = watch.vast
    verdict.warnings, verdict.trace = tuple(sorted(watch.warnings)), watch.trace if watch.trace.ran else None
    return verdict
