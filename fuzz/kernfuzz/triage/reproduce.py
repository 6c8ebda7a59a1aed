"""How a failure can be made to happen again: always, by chance, only first, or after other calls."""

import time
from collections.abc import Sequence

import attrs

from kernfuzz.data.rates import runs_to_see
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import CRASH, GRADIENTS, VALUES, VARIES, Outcome, Verdict
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.space import Space
from kernfuzz.shrink.search import Calls
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.history import failing_suffix, fewest_calls

SHORT_SERIES, SHORT_SECONDS = 20, 2.0
# Enough to see a failure of one run in a thousand.
LONG_SERIES, LONG_SECONDS = 5000, 10.0
# A rate from this many failures is known to within about a third.
RATE_FAILURES = 30
# A smaller case must keep half the failure rate, or at least this: small launches hide races.
USEFUL_RATE = 0.1
# A race that a large case always loses may show only this often in the smallest.
SMALL_RACE_RATE = 0.3
RECENT_CALLS = 8
# Runs with and without a history, in turn. A race between two outcomes follows that pattern once in 256.
HISTORY_TRIALS = 4
# Failures after the first that must come at equal gaps, as when a ring buffer wraps.
LEAST_PERIODS = 4


@attrs.frozen
class Reproducer:
    calls: Calls  # the victim is last
    fresh: bool = False  # they must be a process's first calls
    rate: float | None = None  # given where the failure or its damage is left to chance
    fails_alone: bool = False  # the history changes how the victim fails, not whether
    ratio: float = 0.0

    @property
    def victim(self) -> Call:
        return self.calls[-1]

    @property
    def culprits(self) -> list[str]:
        """The other targets among the earlier calls."""
        return list(dict.fromkeys(call.target for call in self.calls if call.target != self.victim.target))

    def attempt(self, experiments: Experiments, calls: Calls) -> Verdict | None:
        """A failing verdict, if these calls fail in the way that the reproducer's do."""
        if self.fresh:
            alone = experiments.alone(calls[-1]) if self.fails_alone else None
            if (verdict := experiments.fresh(calls)).damage == alone:
                return None
        elif self.rate is not None:
            least = min(self.rate / 2, USEFUL_RATE)
            tries = runs_to_see(min(self.rate, SMALL_RACE_RATE)) + 3
            runs = experiments.series(calls[-1], tries, SHORT_SECONDS, failures=1)
            if experiments.shows(verdict := runs[-1]):
                runs = experiments.series(calls[-1], round(4 / least), SHORT_SECONDS, failures=4)
                if sum(map(experiments.shows, runs)) < max(min(least * len(runs), 4), 1):
                    return None
        else:
            verdict = experiments.once(calls[-1])
        return verdict if experiments.shows(verdict) else None


def _sibling(call: Call, space: Space) -> Call:
    """The same shape with other, ordinary values."""
    case = call.case.with_recipe(reuse=False)
    for name, slot in space.slots.items():
        seed = case.recipe.arrays[name].seed + 1
        case = case.with_array(name, pattern=slot.plain_pattern, seed=seed, scale=0, special="none")
    return Call(call.target, case)


def _clean(call: Call) -> Call:
    """Without poison, which would cover what an earlier call left."""
    return Call(call.target, call.case.with_recipe(poison="zero", guard="zero"))


def _swayed_by_history(
    experiments: Experiments, log: Sequence[Call], victim: Call, space: Space, deadline: float
) -> Reproducer | None:
    """A victim that fails alone may still read stale state: zeros in a new process, old data later."""
    victim, recent = _clean(victim), [_clean(call) for call in log[-RECENT_CALLS:]]
    alone = experiments.fresh([victim]).damage

    def differs(history: Sequence[Call]) -> bool:
        verdict = experiments.fresh([*history, victim])
        return experiments.shows(verdict) and verdict.damage != alone

    for history in filter(None, (recent, [_sibling(victim, space)])):
        if all(
            differs(history) and experiments.fresh([victim]).damage == alone for _ in range(HISTORY_TRIALS)
        ):
            # A kernel that reads far outside an input finds the heap there, which any history changes.
            if experiments.fresh([Call(victim.target, victim.case.with_recipe(guard="nan"))]).damage != alone:
                return None
            return Reproducer(
                (*fewest_calls(history, differs, deadline), victim), fresh=True, fails_alone=True
            )
    return None


def _after_itself(experiments: Experiments, victim: Call, shown: list[bool]) -> Reproducer | None:
    """Passes, and then failures in every call or in every so many: the call spoils its own state."""
    first, *later = [number for number, fails in enumerate(shown) if fails]
    calls, period = (victim,) * (first + 1), later[0] - first if len(later) >= LEAST_PERIODS else 1
    regular = later == list(range(first + period, len(shown), period))
    if first and regular and all(experiments.shows(experiments.fresh(calls)) for _ in range(3)):
        return Reproducer(calls, fresh=True)
    return None


def _crashes_only_first(experiments: Experiments, victim: Call, space: Space) -> bool:
    """Each repeat of a crash is a first call. Whether an ordinary call before it cures it."""
    own = victim.case.recipe
    plain = attrs.evolve(plain_recipe(space, own.dtype, own.dims), options=own.options, tuning=own.tuning)
    calls = (Call(victim.target, Case(plain)), victim)
    return not space.objection(plain) and all(
        experiments.fresh(calls).outcome is Outcome.PASSED and experiments.shows(experiments.fresh([victim]))
        for _ in range(HISTORY_TRIALS)
    )


def measure_rate(experiments: Experiments, victim: Call) -> list[Verdict]:
    return experiments.series(victim, LONG_SERIES, LONG_SECONDS, failures=RATE_FAILURES)


def reproduce(
    experiments: Experiments, log: Sequence[Call], victim: Call, space: Space, deadline: float
) -> Reproducer | None:
    """None if the failure never came back."""
    experiments.worker.restart()
    runs = experiments.series(victim, SHORT_SERIES, SHORT_SECONDS)
    shown = [experiments.shows(verdict) for verdict in runs]
    # A call that fails, passes and fails again does so by chance, and could follow a history by chance too.
    wrong_values = (
        shown[0] and shown == sorted(shown, reverse=True) and experiments.symptom in (VALUES, GRADIENTS)
    )
    if wrong_values and (swayed := _swayed_by_history(experiments, log, victim, space, deadline)):
        return swayed
    if all(shown) and experiments.symptom == CRASH and _crashes_only_first(experiments, victim, space):
        return Reproducer((victim,), fresh=True)
    if all(shown):
        steady = len({verdict.damage for verdict in runs}) == 1
        return Reproducer((victim,), rate=None if steady else 1.0, ratio=runs[0].ratio)
    if (
        shown[0]
        and not any(shown[1:])
        and all(experiments.shows(experiments.fresh([victim])) for _ in range(2))
    ):
        return Reproducer((victim,), fresh=True)
    if not any(shown):

        def fails(history: Sequence[Call]) -> bool:
            return experiments.shows(experiments.fresh([*history, victim]))

        if (history := failing_suffix(log, fails)) is not None:
            patience = max(deadline, time.monotonic() + LONG_SECONDS)
            return Reproducer((*fewest_calls(history, fails, patience), victim), fresh=True)
    experiments.worker.restart()
    shown = [experiments.shows(verdict) for verdict in measure_rate(experiments, victim)]
    if not any(shown):
        return None
    spoiling = _after_itself(experiments, victim, shown) if experiments.symptom != VARIES else None
    return spoiling or Reproducer((victim,), rate=sum(shown) / len(shown))
