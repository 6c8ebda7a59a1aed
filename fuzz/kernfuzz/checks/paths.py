"""One configuration of a sweep, in a worker: each path on the same inputs, and the errors between them."""

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from kernfuzz.backends import interpreters
from kernfuzz.backends.interface import Backend
from kernfuzz.checks.call import KernelRaised, Malformed
from kernfuzz.checks.memory import check_buffers
from kernfuzz.checks.support import require_support
from kernfuzz.checks.truth import Expectation
from kernfuzz.checks.values import check_form
from kernfuzz.data.recipe import Case, Swept
from kernfuzz.data.verdict import Failure, Measured, Outcome, Verdict, failed
from kernfuzz.declare.criteria import KERNEL, TRUTH, Criterion, Finite
from kernfuzz.declare.inputs import Tensor
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.sweep import (
    DEFAULT_NAME,
    Route,
    Sweep,
    criteria_of,
    pairings_of,
    routes_of,
    scaled_inputs,
)
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe, foreign_frames
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import drawn_array, expand_inputs
from kernfuzz.generate.profile import space_of, tensor_of
from kernfuzz.patterns.values import representable_range
from kernfuzz.phase import Phase
from kernfuzz_oracles import DeclarationError, Discard, Expected, compare, evaluate, is_float

if TYPE_CHECKING:
    from kernfuzz.checks.runner import Runner

# Keeps rel_max defined where the reference is all zero.
EPSILON = 1e-12
# A path runs only at the grid's sizes, which were held to the limit when the sweep was planned.
NO_MEMORY_LIMIT = 2**80

Outputs = dict[str, np.ndarray]


class _Faulty(Exception):
    """A path failed before there was anything to compare."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _sweep_of(runner: "Runner", target: Target, swept: Swept) -> Sweep:
    """The target's own; or, for a case replayed against another target, that of any with the same op."""
    if not target.sweeps and (swept.sweep, swept.criterion) == (DEFAULT_NAME, None):
        return Sweep()
    for owner in (target, *runner.targets.values()):
        for sweep in owner.sweeps if owner.op is target.op else ():
            if sweep.name == swept.sweep:
                return sweep
    raise HarnessError(f"{target.name} no longer has the sweep {swept.sweep!r}")


def unrounded_inputs(runner: "Runner", target: Target, case: Case) -> Outputs:
    """The float tensors, scaled, in float64: each path rounds them to its own dtype."""
    assert case.swept is not None
    scaled, arrays = scaled_inputs(target, _sweep_of(runner, target, case.swept)), dict(case.literals)
    for name, spec in target.inputs.items():
        if (
            isinstance(spec, Tensor)
            and is_float(dtype := spec.dtype or case.recipe.dtype)
            and name not in arrays
        ):
            tensor, values = tensor_of(target, name), drawn_array(target, name, spec, case.recipe, "float64")
            values *= case.swept.scale if name in scaled else 1.0
            arrays[name] = np.clip(values, *representable_range(dtype, tensor.low, tensor.high), out=values)
    return arrays


def rel_max(got: np.ndarray, reference: np.ndarray) -> float:
    """A NaN or an infinity is no error where the reference has the same, and an infinite one elsewhere."""
    with np.errstate(all="ignore"):
        same = (got == reference) | (np.isnan(got) & np.isnan(reference))
        error = float(np.max(abs(got - reference), where=~same, initial=0.0))
        size = float(np.max(abs(reference), where=np.isfinite(reference), initial=0.0))
    return math.inf if math.isnan(error) else error / (size + EPSILON)


def _specified(got: np.ndarray, expected: Expected) -> np.ndarray:
    """The elements that mean something, with any legal winner of a scatter or a tie as the truth's."""
    values = got.astype(np.float64)
    if expected.alternatives is not None:
        values += expected.value.astype(np.float64) - compare(got, expected).value
    return values.ravel() if expected.unspecified is None else values[~expected.unspecified]


@attrs.define
class _Configuration:
    runner: "Runner"
    case: Case
    truth: Expectation
    where: dict[str, str] = attrs.field(factory=dict)

    def _placing(self, route: Route) -> Case:
        """How the path's arguments and its own buffers are laid out."""
        recipe, space = self.case.recipe, space_of(route.target, NO_MEMORY_LIMIT)
        own = attrs.evolve(
            plain_recipe(space, route.dtype or recipe.dtype, recipe.dims), options=recipe.options
        )
        if route.target is not self.truth.target and (objection := space.objection(own)):
            skip(objection)
        return Case(own)

    def _inputs(self, dtype: str, backend: Backend) -> dict[str, Any]:
        target, narrow = self.truth.target, backend.narrows_integers(dtype)
        if dtype == self.truth.dtype and backend is self.runner.backend_of(target):
            return self.truth.inputs
        with self.runner.clock.during(Phase.TRUTH):
            return expand_inputs(target, self.case.with_recipe(dtype=dtype), narrow=narrow)

    def outputs(self, name: str, route: Route) -> Outputs:
        runner, target = self.runner, route.target
        backend, case = runner.backend_of(target), self._placing(route)
        dtype = case.recipe.dtype
        require_support(target, case.recipe, backend)
        inputs = self._inputs(dtype, backend)
        with (
            backend.running(dtype, False),
            interpreters.Watch(backend.device, stress=False) as watch,
            np.errstate(all="ignore"),
        ):
            try:
                expectation = attrs.evolve(self.truth, target=target, dtype=dtype, inputs=inputs)
                call = runner.call_aside(expectation, case, route.function)
            except Malformed as malformed:
                raise _Faulty(Failure("mismatch", "form", str(malformed))) from None
            except KernelRaised as raised:
                error = raised.error
                if isinstance(error, Discard) or backend.is_out_of_memory(error):
                    raise error from None
                kind, log = interpreters.kind_of(error), foreign_frames(error)
                raise _Faulty(Failure(kind, type(error).__name__, describe(error), log=log)) from None
            failure = check_buffers(call) or check_form(call)
        if watch.race:
            failure = Failure("race", "race", watch.race)
        # A plain function is not bound by the dtypes that the target declares for its kernel.
        if failure and (route.function is target.kernel or failure.symptom != "dtype"):
            raise _Faulty(failure)
        self.where[name] = watch.interpreter or backend.device
        return {key: _specified(got, self.truth.outputs[key]) for key, got in call.outputs.items()}


def _configuration(runner: "Runner", target: Target, case: Case) -> _Configuration:
    with runner.clock.during(Phase.TRUTH):
        try:
            case = attrs.evolve(case, literals=unrounded_inputs(runner, target, case))
            inputs, truth = runner.inputs_of(target, case), target.op.truth
            plain = evaluate(truth.function, truth.select(inputs), dtype=case.recipe.dtype, plain=True)
        except (Discard, MemoryError, HarnessError):
            raise
        except (Exception, SystemExit) as error:
            cause = f": {error}" if isinstance(error, DeclarationError) else f" raised {describe(error)}"
            raise HarnessError(f"the truth {target.op.name!r} or its inputs{cause}") from error
    return _Configuration(
        runner, case, Expectation(target, case.recipe.dtype, inputs, plain.form, plain.outputs)
    )


def breach(sweep: str, criterion: Criterion, value: float, limit: float) -> Failure:
    """The failure of a criterion in one configuration."""
    if isinstance(criterion, Finite):
        kind, detail = "nonfinite", "it gave NaN or infinity"
    else:
        kind, detail = "mismatch", f"rel_max is {value:.3g}, and the limit {limit:.3g}"
    return Failure(
        kind, f"sweep {sweep} {criterion.key}", f"in the sweep {sweep}, not {criterion.text}: {detail}"
    )


def _judged(sweep: str, criteria: list[Criterion], measured: Measured) -> Verdict:
    """The verdict on a saved case, whose criterion must be measured again for it to pass."""
    where = measured.where[KERNEL]
    for criterion in criteria:
        if (measure := criterion.measure(measured)) is None:
            reasons = [f"the path {path}: {reason}" for path, reason in measured.skipped.items()]
            return Verdict(Outcome.SKIPPED, "; ".join(reasons) or "there is nothing to compare")
        if not criterion.holds(*measure):
            return Verdict(Outcome.FAILED, failure=breach(sweep, criterion, *measure), where=where)
    return Verdict(Outcome.PASSED, where=where, asserted=True)


def run_paths(runner: "Runner", target: Target, case: Case) -> Verdict:
    """With a criterion named in the case, the verdict on it. Otherwise a pass that holds the measures."""
    assert case.swept is not None
    sweep, dtype, key = _sweep_of(runner, target, case.swept), case.recipe.dtype, case.swept.criterion
    criteria, pairings = criteria_of(target, sweep, dtype), pairings_of(target, sweep, dtype)
    if key is not None:
        criteria = [criterion for criterion in criteria if criterion.key == key and criterion.required]
        pairings = [pairing for criterion in criteria for pairing in criterion.pairings]
        if not criteria:
            raise HarnessError(f"the sweep {sweep.name!r} no longer requires {key} in {dtype}")
    needed = {KERNEL, *(path for paths in (*pairings, *(c.paths for c in criteria)) for path in paths)}
    configuration, skipped = _configuration(runner, target, case), {}
    results = {TRUTH: {name: _specified(out.value, out) for name, out in configuration.truth.outputs.items()}}
    for name, route in routes_of(target, sweep).items():
        try:
            if name in needed:
                results[name] = configuration.outputs(name, route)
        except Skip as reason:
            if name == KERNEL:
                raise
            skipped[name] = str(reason)
        except _Faulty as fault:
            if name == KERNEL:
                return failed(fault.failure, spoiled=True)
            return Verdict(Outcome.BROKEN, f"the path {name!r} failed: {fault.failure.message}", spoiled=True)
    filled = [name for name, values in results[TRUTH].items() if values.size]
    errors = {
        (path, reference): max(rel_max(results[path][name], results[reference][name]) for name in filled)
        for path, reference in pairings
        if filled and path in results and reference in results
    }
    largest = {
        path: max(float(np.nan_to_num(abs(outputs[n]).max(), nan=np.inf, posinf=np.inf)) for n in filled)
        for path, outputs in results.items()
        if filled
    }
    measured = Measured(errors, largest, skipped, configuration.where)
    if key is not None:
        return _judged(sweep.name, criteria, measured)
    return Verdict(Outcome.PASSED, where=measured.where[KERNEL], measured=measured)
