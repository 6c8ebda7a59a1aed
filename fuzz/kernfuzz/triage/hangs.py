"""Telling a kernel that never returns from one that is only slow: once, at first, or at a large size."""

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import HANG, Verdict
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.space import Space
from kernfuzz.triage.experiments import Experiments
from kernfuzz.workers.worker import FIRST_CALL_TIMEOUTS

# While a hang is examined, a call counts as hung after this many times the slowest one that returned.
HANG_FACTOR, MIN_HANG_SECONDS = 10, 1.0
# If halving the sizes once more leaves this share of the timeout, the call was only slow.
SLOW_SHARE = 1 / 16
# Every true hang costs this wait once, so it is bounded.
MOST_PATIENCE_SECONDS = 120.0


class OnlySlow(Exception):
    """A call that timed out every time, but would have returned."""


class SlowOnce(Exception):
    """A call that timed out, and was quick when it ran again."""

    def __init__(self, verdict: Verdict, *, warmed: bool) -> None:
        self.verdict = verdict
        self.warmed = warmed  # it is slow in every new process, and quick once it has returned there


def patient_timeout(timeout: float) -> float:
    """For a call that may be building something where kernfuzz cannot see it."""
    return min(FIRST_CALL_TIMEOUTS * timeout, timeout + MOST_PATIENCE_SECONDS)


def short_timeout(timeout: float, slowest: float) -> float:
    return min(timeout, max(MIN_HANG_SECONDS, HANG_FACTOR * slowest))


def _rule_out_size(experiments: Experiments, victim: Call, space: Space) -> None:
    """Halve the largest dim until the call returns. Slow work then still takes long; a hang does not."""
    dims = victim.case.recipe.dims
    while loose := [
        name for name, size in space.active(dims).items() if size // 2 >= max(space.dims[name].lo, 1)
    ]:
        halved = max(loose, key=lambda name: dims[name])
        dim = space.dims[halved]
        dims = dims | {halved: dim.sizes[position_of(dim, dims[halved] // 2)]}
        half = Call(victim.target, Case(victim.case.recipe, pinned=True).with_recipe(dims=dims))
        if not space.possible(dims) or experiments.shows(experiments.once(half)):
            continue
        # A second call has nothing left to compile. It has less time than a first, and may not return.
        if not experiments.shows(second := experiments.once(half)):
            if second.seconds > SLOW_SHARE * (experiments.timeout or experiments.worker.settings.timeout):
                raise OnlySlow
            return


def rule_out_slowness(experiments: Experiments, victim: Call, space: Space) -> Verdict:
    """The verdict on the call alone, given time. Raises SlowOnce or OnlySlow where it is plainly no hang."""
    worker, timeout = experiments.worker, experiments.worker.settings.timeout
    worker.restart()
    verdict = worker.run([victim], timeout=patient_timeout(timeout))[0]
    # A build that is killed keeps nothing, and so would look like a hang every time.
    if verdict.seconds > timeout and not (verdict := worker.run([victim])[0]).shows(HANG):
        raise SlowOnce(verdict, warmed=True)
    if verdict.shows(HANG):
        _rule_out_size(experiments, victim, space)
    return verdict
