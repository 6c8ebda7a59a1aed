"""Whether a failure that a looser precision would excuse looks like the work of that precision.

Shrinking ends where a fault barely shows, and there a loose precision excuses almost any fault. An author who
then declares it hides the fault for good.
"""

import attrs

from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.space import Space
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import excusing_precision
from kernfuzz.triage.identity import TRIVIAL_SIZE

ORDINARY_DRAWS = 3
# A narrower format errs at least 8,192 times as much as float32, and budgets are seldom 500 times too wide.
LEAST_RATIO = 16


def _ordinary(call: Call, space: Space) -> list[Call]:
    recipe = call.case.recipe
    plain = (plain_recipe(space, recipe.dtype, recipe.dims, seed) for seed in range(ORDINARY_DRAWS))
    return [Call(call.target, Case(attrs.evolve(other, options=recipe.options))) for other in plain]


def is_rounding(experiments: Experiments, space: Space, found: Call, shrunk: Call) -> bool:
    """The shrunk call is the worker's latest."""
    is_tf32 = experiments.worker.request(excusing_precision, shrunk).get("matmul") == "tf32"
    ordinary_ratio = 0.0
    for call in (found, *_ordinary(found, space), *_ordinary(shrunk, space)):
        if experiments.shows(verdict := experiments.once(call)):
            if not experiments.worker.request(excusing_precision, call):
                return False
            ordinary_ratio = max(ordinary_ratio, 0.0 if call is found else verdict.ratio)
    if shrunk.case.recipe.dtype not in ("float32", "float64"):
        return True  # a sum in 16 bits may show only when it is long, or on data that cancels
    # A narrower format shows on ordinary values, and at any size. Only tf32 is often kept for large sizes.
    dims = space.active(shrunk.case.recipe.dims)
    small = all(size <= max(space.smallest[name], TRIVIAL_SIZE) for name, size in dims.items())
    return ordinary_ratio > LEAST_RATIO and (small or is_tf32)
