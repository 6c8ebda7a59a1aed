"""Whether a failure that a looser precision would excuse looks like the work of that precision.

Shrinking ends where a fault is small, and there a loose precision excuses almost any fault. An author who
then declares it hides the fault for good.
"""

import attrs
import numpy as np

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.declare.inputs import Tensor
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import widened
from kernfuzz.generate.profile import tensor_of
from kernfuzz.generate.space import Space
from kernfuzz.patterns.values import representable_range
from kernfuzz.shrink.resize import keeping
from kernfuzz.triage.capture import freeze
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import is_excused, wrong_elements
from kernfuzz.triage.looser import looser_precisions
from kernfuzz_oracles import Precision, format_of, is_float, round_to
from kernfuzz_oracles.precision import format_in

ORDINARY_DRAWS = 3
# A narrower format errs at least 8,192 times as much as float32, and budgets are seldom 500 times too wide.
LEAST_RATIO = 16
# Inputs are nudged by a few steps of the narrowest format at work. Its rounding errors are then drawn anew,
# while a wrong formula's mostly change by less than the last share.
NUDGES, NUDGE_STEPS, STEADY = 5, 8, 1 / 3
LARGE_FIRST, HALVED = ("absorbed", "outlier_first"), (0.25, 0.8)


def _ordinary(call: Call, space: Space) -> list[Call]:
    recipe = call.case.recipe
    plain = (plain_recipe(space, recipe.dtype, recipe.dims, seed) for seed in range(ORDINARY_DRAWS))
    return [Call(call.target, Case(attrs.evolve(other, options=recipe.options))) for other in plain]


def _nudged(runner: Runner, call: Call, share: float, seed: int) -> Call:
    target, random, case = runner.targets[call.target], np.random.default_rng(seed), call.case
    for name, values in runner.inputs_of(target, case).items():
        if isinstance(target.inputs[name], Tensor) and is_float(values.dtype):
            spec, moved = (
                tensor_of(target, name),
                widened(values) * (1 + random.uniform(-share, share, values.shape)),
            )
            legal = np.clip(moved, *representable_range(values.dtype.name, spec.low, spec.high))
            case = case.with_literal(
                name, round_to(np.where(np.isfinite(moved), legal, moved), values.dtype.name)
            )
    return Call(call.target, case)


def _error(runner: Runner, _: Call, name: str, where: np.ndarray) -> np.ndarray | None:
    """Of the latest result, which is that call's."""
    if (call := runner.latest) is None or name not in call.outputs or call.outputs[name].shape != where.shape:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(widened(call.outputs[name]) - call.expectation.everything[name].value)[where]


def _offers(runner: Runner, call: Call) -> list[Precision]:
    return list(looser_precisions(runner.targets[call.target], call.case.recipe))


def _is_steady(experiments: Experiments, shrunk: Call, precision: Precision) -> bool:
    """Whether the error stays as it is when the inputs' low bits change."""
    experiments.once(shrunk)
    place = experiments.worker.request(wrong_elements, shrunk)
    if place is None or (error := experiments.worker.request(_error, shrunk, *place)) is None:
        return False
    dtype = shrunk.case.recipe.dtype
    formats = [format_in(dtype, field) for field in attrs.astuple(precision, recurse=False)]
    formats += [format_of(dtype)] if is_float(dtype) else []
    share = NUDGE_STEPS * max(each.unit_roundoff for each in formats if each)
    steady = 0
    for seed in range(NUDGES):
        experiments.once(experiments.worker.request(_nudged, shrunk, share, seed))
        other = experiments.worker.request(_error, shrunk, *place)
        steady += other is not None and bool(np.linalg.norm(other - error) <= STEADY * np.linalg.norm(error))
    return steady > NUDGES / 2


def _is_absorbed(experiments: Experiments, space: Space, shrunk: Call) -> bool:
    """Whether the small terms after a large one are lost, and those before it are not.

    Such a sum is steady. With the large term in the middle, it keeps about half of its error, where a wrong
    formula keeps all, and a fault at one place none.
    """
    recipe = shrunk.case.recipe
    if all(array.pattern not in LARGE_FIRST for array in recipe.arrays.values()):
        return False
    name, size = max(space.active(recipe.dims).items(), key=lambda item: item[1])
    frozen, _ = experiments.worker.request(freeze, shrunk)
    turned = keeping(frozen, space, name, np.roll(np.arange(size), size // 2))
    whole, part = (experiments.once(Call(shrunk.target, case)).ratio for case in (frozen, turned))
    return HALVED[0] * whole < part < HALVED[1] * whole


def _passes_under(experiments: Experiments, call: Call, precision: Precision) -> bool:
    failed = experiments.shows(experiments.once(call))
    return not failed or experiments.worker.request(is_excused, call, precision)


def rounding_precision(experiments: Experiments, space: Space, found: Call, shrunk: Call) -> Precision | None:
    """The least loose precision that excuses the failure, as shrunk, as found, and on ordinary values."""
    ordinary = [(call, experiments.once(call)) for each in (found, shrunk) for call in _ordinary(each, space)]
    failed = [(call, verdict) for call, verdict in ordinary if experiments.shows(verdict)]
    # A narrower format shows on ordinary values. A sum in 16 bits may show only when it is long, or on data
    # that cancels.
    is_plain = any(verdict.ratio > LEAST_RATIO for _, verdict in failed)
    if shrunk.case.recipe.dtype in ("float32", "float64") and not is_plain:
        return None
    calls = [shrunk, found, *(call for call, _ in failed)]
    for precision in experiments.worker.request(_offers, shrunk):
        if all(_passes_under(experiments, call, precision) for call in calls):
            steady = _is_steady(experiments, shrunk, precision)
            return precision if not steady or _is_absorbed(experiments, space, shrunk) else None
    return None
