"""Whether a failure that a looser precision would excuse looks like the work of that precision.

Shrinking ends where a fault barely shows, and there a loose precision excuses almost any fault. An author who
then declares it hides the fault for good.
"""

import attrs
import numpy as np

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.declare.inputs import Tensor
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import widened
from kernfuzz.generate.profile import tensor_of
from kernfuzz.generate.space import Space
from kernfuzz.patterns.values import representable_range
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import excusing_precision, wrong_elements
from kernfuzz.triage.identity import TRIVIAL_SIZE
from kernfuzz_oracles import Precision, format_of, is_float, round_to
from kernfuzz_oracles.precision import format_in

ORDINARY_DRAWS = 3
# A narrower format errs at least 8,192 times as much as float32, and budgets are seldom 500 times too wide.
LEAST_RATIO = 16
# Inputs are nudged by up to this share, a few steps of bfloat16. Rounding errors are then drawn anew, while
# a wrong formula's change by less than the last share.
NUDGES, NUDGE, STEADY = 3, 2.0**-6, 0.25
# From about this many terms on a 16-bit sum stalls, which loses as much whatever the low bits are.
STALLING_SIZE = 256


def _ordinary(call: Call, space: Space) -> list[Call]:
    recipe = call.case.recipe
    plain = (plain_recipe(space, recipe.dtype, recipe.dims, seed) for seed in range(ORDINARY_DRAWS))
    return [Call(call.target, Case(attrs.evolve(other, options=recipe.options))) for other in plain]


def _nudged(runner: Runner, call: Call, seed: int) -> Call:
    target, random, case = runner.targets[call.target], np.random.default_rng(seed), call.case
    for name, values in runner.inputs_of(target, case).items():
        if isinstance(target.inputs[name], Tensor) and is_float(values.dtype):
            spec, moved = (
                tensor_of(target, name),
                widened(values) * (1 + random.uniform(-NUDGE, NUDGE, values.shape)),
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


def _is_steady(experiments: Experiments, shrunk: Call) -> bool:
    """Whether the error of the worker's latest call stays as it is when the inputs' low bits change."""
    place = experiments.worker.request(wrong_elements, shrunk)
    if place is None or (error := experiments.worker.request(_error, shrunk, *place)) is None:
        return False
    for seed in range(NUDGES):
        verdict = experiments.once(experiments.worker.request(_nudged, shrunk, seed))
        other = (
            experiments.worker.request(_error, shrunk, *place) if verdict.outcome is Outcome.FAILED else None
        )
        if other is None or not np.abs(other - error).max() <= STEADY * np.abs(error).max():
            return False
    return True


def is_rounding(experiments: Experiments, space: Space, found: Call, shrunk: Call) -> bool:
    """The shrunk call is the worker's latest."""
    excusing = experiments.worker.request(excusing_precision, shrunk) or Precision()
    is_tf32 = format_in(shrunk.case.recipe.dtype, excusing.matmul) == format_of("tf32")
    dims = space.active(shrunk.case.recipe.dims)
    if max(dims.values(), default=0) < STALLING_SIZE and _is_steady(experiments, shrunk):
        return False
    ordinary_ratio = 0.0
    for call in (found, *_ordinary(found, space), *_ordinary(shrunk, space)):
        if experiments.shows(verdict := experiments.once(call)):
            if not experiments.worker.request(excusing_precision, call):
                return False
            ordinary_ratio = max(ordinary_ratio, 0.0 if call is found else verdict.ratio)
    if shrunk.case.recipe.dtype not in ("float32", "float64"):
        return True  # a sum in 16 bits may show only when it is long, or on data that cancels
    # A narrower format shows on ordinary values, and at any size. Only tf32 is often kept for large sizes.
    small = all(size <= max(space.smallest[name], TRIVIAL_SIZE) for name, size in dims.items())
    return ordinary_ratio > LEAST_RATIO and (small or is_tf32)
