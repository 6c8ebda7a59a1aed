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
from kernfuzz.generate.long_sums import SHORTEST
from kernfuzz.generate.profile import tensor_of
from kernfuzz.generate.space import Space
from kernfuzz.patterns.values import representable_range
from kernfuzz.shrink.resize import keeping
from kernfuzz.triage.capture import freeze
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import is_excused, wrong_elements
from kernfuzz.triage.looser import HALVES, looser_precisions
from kernfuzz_oracles import Precision, format_of, is_float, round_to
from kernfuzz_oracles.precision import format_in

ORDINARY_DRAWS = 3
# A narrower format errs at least 8,192 times as much as float32, and budgets are seldom 500 times too wide.
LEAST_RATIO = 16
# Inputs are nudged by a few steps of the narrowest format at work. Its rounding errors are then drawn anew,
# while a wrong formula's mostly change by less than the last share.
NUDGES, NUDGE_STEPS, STEADY = 5, 8, 1 / 3
# Shares of an error: what is about half of it, and by how much the same error may differ.
HALVED, SAME = (0.25, 0.8), 0.05
LARGE_FIRST = ("absorbed", "outlier_first")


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


def _turned(experiments: Experiments, space: Space, shrunk: Call) -> float:
    """The share of the largest error that is left when a long dim starts in its middle. 1 without one."""
    dims = space.active(shrunk.case.recipe.dims)
    name = max(dims, key=dims.__getitem__, default=None)
    ordered = any(getattr(slot.indexing, "sorted", False) for slot in space.slots.values())
    if name is None or dims[name] <= SHORTEST or ordered:  # sorted indices would be so no longer
        return 1.0
    experiments.once(shrunk)
    if (place := experiments.worker.request(wrong_elements, shrunk)) is None:
        return 1.0
    everywhere = (place[0], np.ones_like(place[1]))
    whole = experiments.worker.request(_error, shrunk, *everywhere)
    frozen, _ = experiments.worker.request(freeze, shrunk)
    turned = keeping(frozen, space, name, np.roll(np.arange(dims[name]), dims[name] // 2))
    experiments.once(Call(shrunk.target, turned))
    part = experiments.worker.request(_error, shrunk, *everywhere)
    if whole is None or part is None:
        return 1.0
    with np.errstate(all="ignore"):
        return float(abs(part).max() / abs(whole).max())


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
    offers, left = experiments.worker.request(_offers, shrunk), _turned(experiments, space, shrunk)
    if shrunk.case.recipe.dtype in HALVES and abs(left - 1) > SAME:
        # Operands and single steps are rounded alike in any order, and partial sums are not.
        offers = [offers[-1], *offers[:-1]]
    # A sum that drops the small terms after a large one is steady too. With that term in the middle it keeps
    # about half of its error, where a wrong formula keeps all, and a fault at one place none.
    large_first = any(array.pattern in LARGE_FIRST for array in shrunk.case.recipe.arrays.values())
    absorbed = large_first and HALVED[0] < left < HALVED[1]
    for precision in offers:
        if all(_passes_under(experiments, call, precision) for call in calls):
            return precision if absorbed or not _is_steady(experiments, shrunk, precision) else None
    return None
