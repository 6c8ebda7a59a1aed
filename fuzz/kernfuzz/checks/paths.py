"""One configuration of a sweep, in a worker: each path on the same inputs, and the errors between them."""

import math
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.interface import Backend
from kernfuzz.checks.caller import Caller, as_watched
from kernfuzz.checks.expectations import blaming, same_answer, two_answers
from kernfuzz.checks.memory import check_buffers
from kernfuzz.checks.raised import caught
from kernfuzz.checks.support import require_launch, require_support
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.truth import Expectation
from kernfuzz.checks.values import check_form
from kernfuzz.data.recipe import Case, Swept
from kernfuzz.data.verdict import Failure, Kind, Measured, Outcome, Verdict, failed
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
from kernfuzz.errors import HarnessError
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import drawn_array, expand_inputs
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of, tensor_of
from kernfuzz.patterns.values import representable_range
from kernfuzz.phase import Phase
from kernfuzz_oracles import Expected, compare, evaluate, is_float

# Keeps rel_max defined where the reference is all zero.
EPSILON = 1e-12

Outputs = dict[str, np.ndarray]


def _sweep_of(caller: Caller, target: Target, swept: Swept) -> Sweep:
    """The target's own; or, for a case replayed against another target, that of any with the same op."""
    if not target.sweeps and (swept.sweep, swept.criterion) == (DEFAULT_NAME, None):
        return Sweep()
    for owner in (target, *caller.targets.values()):
        for sweep in owner.sweeps if owner.op is target.op else ():
            if sweep.name == swept.sweep:
                return sweep
    raise HarnessError(f"{target.name} no longer has the sweep {swept.sweep!r}")


def unrounded_inputs(caller: Caller, target: Target, case: Case) -> Outputs:
    """The float tensors, scaled, in float64: each path rounds them to its own dtype."""
    assert case.swept is not None
    scaled, arrays = scaled_inputs(target, _sweep_of(caller, target, case.swept)), dict(case.literals)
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
    caller: Caller
    case: Case
    truth: Expectation
    results: dict[str, Outputs]  # by path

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
        if dtype == self.truth.dtype and backend is self.caller.backend_of(target):
            return self.truth.inputs
        with self.caller.clock.during(Phase.TRUTH):
            return expand_inputs(target, self.case.with_recipe(dtype=dtype), narrow=narrow)

    def run(self, name: str, route: Route) -> Verdict:
        """Call a path as `kernfuzz run` calls a kernel, and keep its outputs unless it fails."""
        caller, target = self.caller, route.target
        backend, case = caller.backend_of(target), self._placing(route)
        dtype = case.recipe.dtype
        require_support(target, case.recipe, backend)
        expectation = attrs.evolve(
            self.truth, target=target, dtype=dtype, inputs=self._inputs(dtype, backend)
        )

        def attempt(case: Case) -> Verdict:
            call = caller.call_aside(expectation, case, route.function)
            trial = Trial(caller, case, call)
            failure = check_buffers(trial) or check_form(trial)
            # A plain function is not bound by the dtypes that the target declares for its kernel.
            if failure and (route.function is target.kernel or failure.symptom != "dtype"):
                return failed(failure, spoiled=True)
            self.results[name] = {
                k: _specified(got, self.truth.outputs[k]) for k, got in call.outputs.items()
            }
            return Verdict(Outcome.PASSED, seconds=call.seconds)

        with caller.watching(target, case) as watch:
            watch.any_order = expectation.any_order
            verdict = caught(attempt, caller, target, case)
        verdict = as_watched(verdict, watch)
        # A plain function among the paths is a reference, which need launch nothing.
        return require_launch(target, backend, verdict) if route.function is target.kernel else verdict


def _configuration(caller: Caller, target: Target, case: Case) -> _Configuration:
    with caller.clock.during(Phase.TRUTH), blaming(f"the truth {target.op.name!r} or its inputs"):
        case = attrs.evolve(case, literals=unrounded_inputs(caller, target, case))
        inputs, truth = caller.inputs_of(target, case), target.op.truth
        plain = evaluate(truth.function, truth.select(inputs), dtype=case.recipe.dtype, plain=True)
    results = {TRUTH: {name: _specified(out.value, out) for name, out in plain.outputs.items()}}
    return _Configuration(
        caller, case, Expectation(target, case.recipe.dtype, inputs, plain.form, plain.outputs), results
    )


def _require_one_answer(first: _Configuration) -> None:
    target = first.truth.target
    second = _configuration(first.caller, target, first.case).results[TRUTH]
    for name, values in first.results[TRUTH].items():
        if name not in second or not same_answer(values, second[name]):
            raise HarnessError(two_answers(target.op.name, name))


def breach(sweep: str, criterion: Criterion, value: float, limit: float) -> Failure:
    """The failure of a criterion in one configuration."""
    if isinstance(criterion, Finite):
        kind, detail = Kind.NONFINITE, "it gave NaN or infinity"
    else:
        kind, detail = Kind.MISMATCH, f"rel_max is {value:.3g}, and the limit {limit:.3g}"
    return Failure(
        kind, f"sweep {sweep} {criterion.key}", f"in the sweep {sweep}, not {criterion.text}: {detail}"
    )


def _judged(sweep: str, criteria: list[Criterion], measured: Measured, kernel: Verdict) -> Verdict:
    """The verdict on a saved case, whose criterion must be measured again for it to pass."""
    for criterion in criteria:
        if (measure := criterion.measure(measured)) is None:
            reasons = [f"the path {path}: {reason}" for path, reason in measured.skipped.items()]
            return Verdict(Outcome.SKIPPED, "; ".join(reasons) or "there is nothing to compare")
        if not criterion.holds(*measure):
            return attrs.evolve(kernel, outcome=Outcome.FAILED, failure=breach(sweep, criterion, *measure))
    return attrs.evolve(kernel, asserted=True)


def run_paths(caller: Caller, target: Target, case: Case) -> Verdict:
    """With a criterion named in the case, the verdict on it. Otherwise a pass that holds the measures."""
    assert case.swept is not None
    sweep, dtype, key = _sweep_of(caller, target, case.swept), case.recipe.dtype, case.swept.criterion
    criteria, pairings = criteria_of(target, sweep, dtype), pairings_of(target, sweep, dtype)
    if key is not None:
        criteria = [criterion for criterion in criteria if criterion.key == key and criterion.required]
        pairings = [pairing for criterion in criteria for pairing in criterion.pairings]
        if not criteria:
            raise HarnessError(f"the sweep {sweep.name!r} no longer requires {key} in {dtype}")
    needed = {KERNEL, *(path for paths in (*pairings, *(c.paths for c in criteria)) for path in paths)}
    configuration, skipped = _configuration(caller, target, case), {}
    results, verdicts = configuration.results, dict[str, Verdict]()
    for name, route in ((name, route) for name, route in routes_of(target, sweep).items() if name in needed):
        try:
            verdict = verdicts[name] = configuration.run(name, route)
        except Skip as reason:
            if name == KERNEL:
                raise
            skipped[name] = str(reason)
            continue
        if verdict.failure and name == KERNEL:
            return verdict
        if verdict.failure:
            return Verdict(
                Outcome.BROKEN, f"the path {name!r} failed: {verdict.failure.message}", spoiled=True
            )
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
    measured = Measured(errors, largest, skipped, {name: each.where for name, each in verdicts.items()})
    measures = [(criterion, measure) for criterion in criteria if (measure := criterion.measure(measured))]
    if any(TRUTH in criterion.paths and not criterion.holds(*measure) for criterion, measure in measures):
        _require_one_answer(configuration)
    if key is not None:
        return _judged(sweep.name, criteria, measured, verdicts[KERNEL])
    asserted = any(criterion.required for criterion, _ in measures)
    return attrs.evolve(verdicts[KERNEL], measured=measured, asserted=asserted)
