"""From a failing call to a finding: reproduce, shrink, classify, explain, and find what it needs."""

import contextlib
import time
from collections.abc import Mapping, Sequence

import attrs

from kernfuzz.data.finding import Explanation, Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.rates import interval, runs_to_see
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import GRADIENTS, VALUES, VARIES, Failure, Outcome, Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.space import Space
from kernfuzz.shrink.reducer import reduce
from kernfuzz.shrink.search import Calls, Search
from kernfuzz.triage.capture import capture, freeze
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import explain, traces_to_history
from kernfuzz.triage.hangs import OnlySlow, rule_out_slowness, short_timeout
from kernfuzz.triage.precision import is_rounding
from kernfuzz.triage.probe import Probe, find_trigger
from kernfuzz.triage.reproduce import (
    LONG_SECONDS,
    LONG_SERIES,
    SHORT_SECONDS,
    SHORT_SERIES,
    Reproducer,
    measure_rate,
    reproduce,
)
from kernfuzz.triage.scatter import describe_winners, many_runs, tally_winners
from kernfuzz.triage.variations import with_plain_values
from kernfuzz.workers.worker import Worker

FRESH_RUNS = 5
# The shares of an investigation's time after which shrinking, and then probing, stop.
SHRINK_SHARE, PROBE_SHARE = 0.7, 0.3


def _judged(runs: list[Verdict]) -> list[Verdict]:
    """A run that was cut short, by a lack of memory or time, is no sign that a failure comes and goes."""
    return [verdict for verdict in runs if verdict.outcome in (Outcome.PASSED, Outcome.FAILED)]


@attrs.define
class Investigation:
    worker: Worker
    profiles: Mapping[str, Profile]
    failure: Failure
    seconds: float
    slowest: float = 0.0  # the target's slowest call that returned
    others: Sequence[Trigger] = ()  # of findings that the case must not slip into while it shrinks
    experiments: Experiments = attrs.field(
        init=False,
        default=attrs.Factory(lambda self: Experiments(self.worker, self.failure.symptom), takes_self=True),
    )
    _as_found: Call = attrs.field(init=False)

    @property
    def spaces(self) -> dict[str, Space]:
        return {name: profile.space for name, profile in self.profiles.items()}

    def run(self, log: Sequence[Call], victim: Call) -> Finding:
        experiments, space = self.experiments, self.profiles[victim.target].space
        deadline = time.monotonic() + SHRINK_SHARE * self.seconds
        if self.failure.kind == "hang":
            experiments.timeout = short_timeout(self.worker.settings.timeout, self.slowest)
            rule_out_slowness(experiments, victim, space)
        self._as_found = victim
        original = reproduce(experiments, log, victim, space, deadline)
        if original is None:
            return self._seen_once(victim)
        reruns = experiments.reruns
        traceable = self._traceable(original)
        original = traceable or original
        for calls in self._shrunk(original, max(deadline, time.monotonic() + SHORT_SECONDS), bool(traceable)):
            reproducer = attrs.evolve(original, calls=calls)
            if any(map(experiments.shows, runs := self._measure(reproducer))):
                lines = [f"{len(log):,} earlier calls were reduced to {len(calls) - 1} in {reruns} reruns"]
                return self._finding(
                    reproducer, runs, lines * (1 < len(calls) <= len(log) and not original.fails_alone)
                )
        return self._seen_once(victim)

    def _traces(self, reproducer: Reproducer, calls: Calls) -> bool:
        """Whether the calls fail, with data that can be traced to an earlier one."""
        failing = reproducer.attempt(self.experiments, calls) is not None
        return failing and self.worker.request(traces_to_history, calls)

    def _traceable(self, original: Reproducer) -> Reproducer | None:
        """The same history, or the same at the victim's sizes, if stale data can be traced through it."""
        if len(original.calls) < 2 or self.failure.symptom not in (VALUES, GRADIENTS):
            return None
        sizes, aligned = original.victim.case.recipe.dims, []
        for number, call in enumerate(original.calls[:-1], 1):
            space, recipe = self.spaces[call.target], call.case.recipe
            dims = {name: sizes.get(name, size) for name, size in recipe.dims.items()}
            plain = attrs.evolve(plain_recipe(space, recipe.dtype, dims, number), options=recipe.options)
            aligned.append(call if space.objection(plain) else Call(call.target, Case(plain)))
        for calls in (original.calls, (*aligned, original.victim)):
            if self._traces(original, calls):
                return attrs.evolve(original, calls=calls)
        return None

    def _shrunk(self, original: Reproducer, deadline: float, traceable: bool) -> list[Calls]:
        """The smallest calls, and larger ones to fall back on if those fail only in this worker."""
        start = original.victim.case.recipe
        avoided = [
            t for t in self.others if all(n.visible_in_recipe for n in t.needs) and not t.met_by(start)
        ]
        avoided = [t for t in avoided if any(n.sizes and not n.sizes.is_threshold for n in t.needs)]

        def fails(calls: Calls, clearly: bool) -> bool:
            if any(trigger.met_by(calls[-1].case.recipe) for trigger in avoided):
                return False
            if traceable:  # a culprit too small to recognise would be minimal, and explain nothing
                return self._traces(original, calls)
            return original.attempt(self.experiments, calls, clearly) is not None

        def frozen(call: Call) -> Case:
            with contextlib.suppress(HarnessError):
                return self.worker.request(freeze, call)[0]
            return call.case

        search = Search(original.calls, self.spaces, fails, deadline)
        if not original.victim.case.raises:  # such a case is its own specification
            steady = (
                not original.fresh and original.rate is None and self.failure.kind not in ("hang", "race")
            )
            reduce(search, frozen if steady else None)
        accepted = search.accepted
        return [accepted[index] for index in sorted({0, len(accepted) // 2, len(accepted) - 1}, reverse=True)]

    def _measure(self, reproducer: Reproducer) -> list[Verdict]:
        experiments = self.experiments
        if self.failure.kind == "hang":  # one run at the full timeout, which is what the finding claims
            short, experiments.timeout = experiments.timeout, None
            runs = [experiments.fresh(reproducer.calls)]
            experiments.timeout = short
            if reproducer.rate is None or experiments.shows(runs[0]):
                return runs
        if reproducer.fresh:
            return [experiments.fresh(reproducer.calls) for _ in range(FRESH_RUNS)]
        experiments.worker.restart()
        runs = experiments.series(reproducer.victim, SHORT_SERIES, SHORT_SECONDS)
        if not all(map(experiments.shows, _judged(runs))):
            runs += measure_rate(experiments, reproducer.victim)
        return _judged(runs)

    def _explained(self, reproducer: Reproducer) -> tuple[Failure | None, Explanation]:
        """Run it until it fails once more, and ask the worker about that very result."""
        experiments = self.experiments
        if self.failure.symptom not in (VALUES, GRADIENTS):
            return None, Explanation()
        # A NaN that the kernel computed can have the poison's bits, but does not change with the poison.
        unsteady = reproducer.fresh or reproducer.rate is not None
        may_be_unwritten = unsteady or self._swayed_by(reproducer, "poison")
        if reproducer.fresh:
            verdict = experiments.fresh(reproducer.calls)
        else:
            verdict = experiments.series(reproducer.victim, LONG_SERIES, LONG_SECONDS, failures=1)[-1]
        if not experiments.shows(verdict):
            return None, Explanation()
        try:
            return verdict.failure, self._with_precision_tested(
                self.worker.request(explain, reproducer.calls, may_be_unwritten), reproducer.victim
            )
        except HarnessError:  # the finding stands without an explanation
            return verdict.failure, Explanation()

    def _with_precision_tested(self, explanation: Explanation, shrunk: Call) -> Explanation:
        if not explanation.precision:
            return explanation
        space, recipe = self.profiles[shrunk.target].space, self._as_found.case.recipe
        if not is_rounding(self.experiments, space, self._as_found, shrunk, explanation.precision):
            return attrs.evolve(explanation, precision="")
        if explanation.updates and recipe.dtype != "float32":
            # A sum in 16 bits absorbs a small update, or rounds it up to two, with no race at work.
            return attrs.evolve(explanation, lines=explanation.lines[:-1], updates=0)
        return explanation

    def _swayed_by(self, reproducer: Reproducer, field: str) -> bool:
        """Whether the damage follows what `poison` or `guard` puts in memory."""
        victim, steady = reproducer.victim, reproducer.rate is None
        damages = []
        for fill in ("nan", "large", "zero"):
            calls = (*reproducer.calls[:-1], Call(victim.target, victim.case.with_recipe(**{field: fill})))
            runs = (
                [self.experiments.fresh(calls)]
                if reproducer.fresh
                else self.experiments.series(calls[-1], 1 if steady else 8, SHORT_SECONDS)
            )
            if len({verdict.damage for verdict in runs}) == 1:
                damages.append(runs[0].damage)
        return len(set(damages)) > 1

    def _kind(
        self, reproducer: Reproducer, failure: Failure, flaky: bool, explanation: Explanation
    ) -> tuple[str, list[str]]:
        wrong_values = failure.symptom in (VALUES, GRADIENTS)
        if failure.kind in ("crash", "hang", "race", "out-of-bounds", "input-mutated", "lowering"):
            return failure.kind, []
        if reproducer.fresh:
            first = ["only a first call fails: the same call passes when it is repeated"]
            return "stale-state", first * (len(reproducer.calls) == 1)
        if wrong_values and not flaky:
            if self._swayed_by(reproducer, "poison"):
                return "uninitialized", ["the result changes with what fresh memory holds"]
            if self._swayed_by(reproducer, "guard"):
                return "out-of-bounds", [
                    "the result changes with the bytes outside an input, so the kernel reads them"
                ]
        if explanation.updates and (flaky or reproducer.rate is not None):
            return "race", []
        return ("nondeterministic" if flaky and failure.kind != "exception" else failure.kind), []

    def _finding(self, reproducer: Reproducer, runs: list[Verdict], lines: list[str]) -> Finding:
        experiments, profile = self.experiments, self.profiles[reproducer.victim.target]
        failing = [verdict for verdict in runs if experiments.shows(verdict)]
        flaky = len(failing) < len(runs)
        if flaky and not reproducer.fresh:
            reproducer = attrs.evolve(reproducer, rate=len(failing) / len(runs))
        failure, explanation = self._explained(reproducer)
        if (
            explanation.updates > 1 and not explanation.precision
        ):  # equal values cannot say which update it was
            case = reproducer.victim.case
            for name in (n for n, slot in profile.space.slots.items() if slot.patterns and not slot.indexing):
                case = with_plain_values(case, profile.space, name)
            if reproducer.attempt(experiments, calls := (Call(profile.name, case),)):
                reproducer = attrs.evolve(reproducer, calls=calls)
                failure, explanation = self._explained(reproducer)
        failure = failure or failing[0].failure
        assert failure is not None
        kind, reasons = self._kind(reproducer, failure, flaky, explanation)
        winners = (
            tally_winners(many_runs(experiments, reproducer.victim)) if any(v.winners for v in runs) else {}
        )
        lines = [*explanation.lines, *reasons, *describe_winners(winners), *lines]
        probe = Probe(
            experiments,
            reproducer,
            self.spaces,
            time.monotonic() + PROBE_SHARE * self.seconds,
            set(failure.outputs),
        )
        certain = not flaky and reproducer.rate is None
        return attrs.evolve(
            capture(self.worker, profile, reproducer.calls, failure, failing[0].where),
            kind=kind,
            fresh=reproducer.fresh,
            failures=len(failing),
            runs=len(runs),
            repeats=1
            if certain
            else runs_to_see(interval(len(failing), len(runs))[0]) + (failure.symptom == VARIES),
            persistent=(not reproducer.fresh and not flaky) or self._fails_again(reproducer),
            triggers=[find_trigger(probe, explanation.precision)],
            explanation=attrs.evolve(explanation, lines=lines, winners=winners),
        )

    def _fails_again(self, reproducer: Reproducer) -> bool:
        return reproducer.fresh and self.experiments.shows(
            self.experiments.fresh([*reproducer.calls, reproducer.victim])
        )

    def _seen_once(self, victim: Call) -> Finding:
        if self.failure.kind == "hang":  # a busy machine, or a compilation that is now cached
            raise OnlySlow
        found = capture(
            self.worker, self.profiles[victim.target], (victim,), self.failure, self.experiments.last.where
        )
        runs = self.experiments.runs + 1
        line = "it did not come back, alone or after the same calls"
        return attrs.evolve(
            found,
            kind="nondeterministic" if self.failure.symptom in (VALUES, GRADIENTS) else found.kind,
            runs=runs,
            repeats=runs_to_see(interval(1, runs)[0]),
            triggers=[Trigger([], [], list(self.failure.outputs))],
            explanation=Explanation([line]),
        )
