"""Telling a kernel that never returns from one that is only slow at a large size."""

from kernfuzz.data.recipe import Call, Case
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.space import Space
from kernfuzz.triage.experiments import Experiments

# While a hang is examined, a call counts as hung after this many times the slowest one that returned.
HANG_FACTOR, MIN_HANG_SECONDS = 10, 1.0
# If halving the sizes once more leaves this share of the timeout, the call was only slow.
SLOW_SHARE = 1 / 16


class OnlySlow(Exception):
    """A call that timed out, but would have returned."""


def short_timeout(timeout: float, slowest: float) -> float:
    return min(timeout, max(MIN_HANG_SECONDS, HANG_FACTOR * slowest))


def rule_out_slowness(experiments: Experiments, victim: Call, space: Space) -> None:
    """Halve the largest dim until the call returns. Slow work then still takes long; a hang does not."""
    dims = victim.case.recipe.dims
    while loose := [
        name for name, size in space.active(dims).items() if size // 2 >= max(space.dims[name].lo, 1)
    ]:
        halved = max(loose, key=lambda name: dims[name])
        dim = space.dims[halved]
        dims = dims | {halved: dim.sizes[position_of(dim, dims[halved] // 2)]}
        half = Call(victim.target, Case(victim.case.recipe, pinned=True).with_recipe(dims=dims))
        if space.possible(dims) and not experiments.shows(experiments.once(half)):
            # This second call has nothing left to compile.
            if experiments.once(half).seconds > SLOW_SHARE * (
                experiments.timeout or experiments.worker.settings.timeout
            ):
                raise OnlySlow
            return
