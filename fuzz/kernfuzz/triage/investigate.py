"""From a failing call to a finding: reproduce, shrink, classify, explain, and find what it needs."""

import contextlib
import copy
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.data.finding import Explanation, Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.rates import interval, runs_to_see
from kernfuzz.data.recipe import GRAD_OUT, Call, Case
from kernfuzz.data.tuning import Tuned, as_it_ran, configurations_of
from kernfuzz.data.verdict import CRASH, GRADIENTS, HANG, VALUES, VARIES, Failure, Kind, Outcome, Verdict
from kernfuzz.errors import HarnessError, TruthAtFault
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.space import Space
from kernfuzz.shrink.reducer import reduce
from kernfuzz.shrink.search import Calls, Search
from kernfuzz.triage.capture import capture, freeze
from kernfuzz.triage.classify import explained, kind_of, on_dirty_memory, swayed_by
from kernfuzz.triage.confirm import confirmed
from kernfuzz.triage.culprits import DamagedBy, Unclaimed, rule_out_damage, rule_out_the_truth
from kernfuzz.triage.experiments import Experiments, OutOfTime
from kernfuzz.triage.explain import is_a_running_sum, traces_to_history
from kernfuzz.triage.hangs import OnlySlow, SlowOnce, rule_out_slowness, short_timeout
from kernfuzz.triage.hidden import with_its_gradients
from kernfuzz.triage.probe import Probe, find_trigger
from kernfuzz.triage.reproduce import SHORT_SECONDS, SHORT_SERIES, Reproducer, measure_rate, reproduce
from kernfuzz.triage.scatter import describe_winners, many_runs, tally_winners
from kernfuzz.triage.spared import spared_cases
from kernfuzz.triage.variations import with_plain_values
from kernfuzz.workers.worker import Worker

ACQUITTALS = (OnlySlow, SlowOnce, DamagedBy, Unclaimed, TruthAtFault)
FRESH_RUNS = 5
# The shares of an investigation's time after which shrinking, and then probing and confirming, stop.
SHRINK_SHARE, PROBE_SHARE = 0.7, 0.3
# A library's operator may launch a dozen autotuned kernels, whose lines would bury the finding.
NAMED_TUNINGS = 3
SIDE_STREAM = (
    "it fails only on a side stream under load: launch on the current stream, "
    "or declare default_stream=True if callers never use another"
)
BEHIND_A_KNOWN = "it shows behind a known fault, which may be its cause"
TRIALS = (
    "only a first call fails, whose trials run on the same buffers: reset_to_zero must name what the kernel "
    "adds to from zero, and restore_value whatever else it both reads and writes"
)


def _judged(runs: list[Verdict]) -> list[Verdict]:
    """A run that was cut short, by a lack of memory or time, is no sign that a failure comes and goes."""
    return [verdict for verdict in runs if verdict.outcome in (Outcome.PASSED, Outcome.FAILED)]


def describe_tuning(tuned: Iterable[Tuned], needed: Collection[str]) -> list[str]:
    """A line for each configuration that ran, or if they are many, for those of the `needed` kernels."""
    ran = sorted({(each.kernel, each.configuration) for each in tuned})
    named = [each for each in ran if len(ran) <= NAMED_TUNINGS or each[0] in needed]
    lines = [f"autotuning ran {kernel} with {configuration}" for kernel, configuration in named]
    if rest := len(ran) - len(named):
        lines.append(f"autotuning chose {rest} {'more' if named else 'configurations'}: see the saved case")
    return lines


@attrs.define(eq=False, kw_only=True)
class Investigation:
    """`run` may stop at a deadline. Called again, with any worker, it goes on from where it was."""

    profiles: Mapping[str, Profile]
    log: Sequence[Call]  # the calls before the failure, in its process
    victim: Call
    failure: Failure
    seconds: float  # after which it settles for the case that it has
    slowest: float = 0.0  # the target's slowest call that returned
    timeout: float | None = None  # in place of the worker's
    others: Sequence[Trigger] = ()  # of findings that the case must not slip into while it shrinks
    suspects: Mapping[str, Space] = attrs.field(factory=dict)  # other targets that it can be handed to
    shrinks: bool = True
    _experiments: Experiments = attrs.field(init=False)
    _screened: bool = attrs.field(init=False, default=False)
    _reproduced: bool = attrs.field(init=False, default=False)
    _original: Reproducer | None = attrs.field(init=False, default=None)
    _reproducing: Experiments = attrs.field(init=False)  # those that it took to reproduce it
    _traceable: bool = attrs.field(init=False, default=False)
    _search: Search | None = attrs.field(init=False, default=None)
    _shrunk: bool = attrs.field(init=False, default=False)

    @property
    def spaces(self) -> dict[str, Space]:
        return {name: profile.space for name, profile in self.profiles.items()}

    @property
    def _shared(self) -> bool:
        return any(call.target in self.suspects for call in self.log)

    def _fails_alone(self, worker: Worker) -> bool:
        worker.restart()
        return worker.run([self.victim], detail=True, timeout=self.timeout)[0].shows(self.failure.symptom)

    def screen(self, worker: Worker) -> None:
        """What comes before a failure is even saved, however long it takes. Raises as `establish` does."""
        if self.failure.symptom == HANG:
            self.establish(worker)
        elif self.failure.symptom == CRASH and self._shared and not self._fails_alone(worker):
            rule_out_damage(worker, self.log, self.suspects)
            self.establish(worker)

    def _screen_in_haste(self, worker: Worker) -> None:
        """With no time to reproduce it, the other causes are still ruled out."""
        if not self._screened and not self._fails_alone(worker):
            rule_out_damage(worker, self.log, self.suspects)
            if self.failure.symptom in (VALUES, GRADIENTS):
                rule_out_the_truth(worker, [*self.log, self.victim], self.profiles[self.victim.target].op)
        self._screened = True

    def establish(self, worker: Worker, deadline: float = math.inf) -> None:
        """Find out how the failure comes back. Raises one of ACQUITTALS if it is not the kernel's fault."""
        experiments = self._experiments = Experiments(worker, self.failure.symptom)
        experiments.deadline, space, patient = deadline, self.spaces[self.victim.target], None
        experiments.timeout, experiments.overlooked = self.timeout, self.victim.case.recipe.overlooked
        if experiments.symptom == HANG:
            experiments.timeout = short_timeout(worker.settings.timeout, self.slowest)
        if self._reproduced:
            return
        if experiments.symptom == HANG:
            patient = rule_out_slowness(experiments, self.victim, space)
        patience = time.monotonic() + SHRINK_SHARE * self.seconds
        original = reproduce(experiments, self.log, self.victim, space, patience)
        self._reproducing = copy.copy(experiments)
        if original is None or original.culprits:
            rule_out_damage(worker, self.log if original is None else original.calls, self.suspects)
        if original is None and experiments.symptom == CRASH and self._shared:
            raise Unclaimed
        if original is None and patient is not None:  # a busy machine, or a compilation that is now cached
            raise SlowOnce(patient, warmed=False)
        # Also for a steady failure: all the runs of a series share one truth.
        if experiments.symptom in (VALUES, GRADIENTS):
            calls = original.calls if original else (self.victim,)
            rule_out_the_truth(worker, calls, self.profiles[self.victim.target].op)
        traceable = original and self._traced(original)
        if original and original.fresh and experiments.symptom in (VALUES, GRADIENTS):
            # A sum into memory that was never cleared can be traced too, but needs no earlier call to fail.
            stale_operand = traceable and not worker.request(is_a_running_sum, traceable.calls)
            if not stale_operand and (alone := on_dirty_memory(experiments, original.victim)):
                original, traceable = alone, None
        self._original, self._traceable, self._reproduced = traceable or original, bool(traceable), True

    def run(self, worker: Worker, deadline: float = math.inf) -> Finding | None:
        """None if the deadline came first. Raises what `establish` raises."""
        with contextlib.suppress(OutOfTime):
            self.establish(worker, deadline)
            for reproducer in self._candidates():
                if any(map(self._experiments.shows, runs := self._measure(reproducer))):
                    return self._finding(reproducer, runs)
            return self._seen_once()
        if not self._reproduced:
            self._screen_in_haste(worker)
        return None

    def so_far(self, worker: Worker) -> Finding | None:
        """The smallest calls that have failed, unexplained. None if it has not come back yet."""
        if self._original is None:
            return None
        # A hang is shrunk under a short timeout, which a smaller case may pass only by being slow.
        search = None if self.failure.symptom == HANG else self._search
        calls, verdict = (search.calls, search.verdict) if search else (self._original.calls, None)
        failure, where = (verdict.failure, verdict.where) if verdict else (None, "")
        found = capture(worker, self.profiles[self.victim.target], calls, failure or self.failure, where)
        kind = Kind.STALE_STATE if self._original.culprits else found.kind
        return attrs.evolve(found, kind=kind, fresh=self._original.fresh, cut_short=True)

    def _traces(self, reproducer: Reproducer, calls: Calls) -> Verdict | None:
        """The verdict, if the calls fail with data that can be traced to an earlier one."""
        verdict = reproducer.attempt(self._experiments, calls)
        return verdict if verdict and self._experiments.worker.request(traces_to_history, calls) else None

    def _traced(self, original: Reproducer) -> Reproducer | None:
        """The same history, or the same at the victim's sizes, if stale data can be traced through it."""
        if len(original.calls) < 2 or self.failure.symptom not in (VALUES, GRADIENTS):
            return None
        sizes, aligned = original.victim.case.recipe.dims, []
        for number, call in enumerate(original.calls[:-1], 1):
            space, recipe = self.spaces[call.target], call.case.recipe
            dims = {name: sizes.get(name, size) for name, size in recipe.dims.items()}
            plain = attrs.evolve(plain_recipe(space, recipe.dtype, dims, number), options=recipe.options)
            aligned.append(call if space.objection(plain) else Call(call.target, Case(plain)))
        histories = [original.calls, (*aligned, original.victim)]
        if self.failure.hint:  # only at equal sizes can an uncleared sum be told from a stale operand
            histories.reverse()
        for calls in histories:
            if self._traces(original, calls):
                return attrs.evolve(original, calls=calls)
        return None

    def _new_search(self, original: Reproducer) -> Search:
        start = original.victim.case.recipe
        avoided = [
            t for t in self.others if all(n.visible_in_recipe for n in t.needs) and not t.met_by(start)
        ]
        avoided = [t for t in avoided if any(n.sizes and not n.sizes.is_threshold for n in t.needs)]

        def fails(calls: Calls) -> Verdict | None:
            if any(trigger.met_by(calls[-1].case.recipe) for trigger in avoided):
                return None
            if self._traceable:  # a culprit too small to recognise would be minimal, and explain nothing
                return self._traces(original, calls)
            return original.attempt(self._experiments, calls)

        seconds = max(SHRINK_SHARE * self.seconds, SHORT_SECONDS)
        return Search(original.calls, self.spaces, fails, seconds, original.ratio)

    def _candidates(self) -> list[Reproducer]:
        """The smallest calls, and larger ones to fall back on if those fail only in this worker."""
        if (original := self._original) is None:
            return []

        def frozen(call: Call) -> Case:
            with contextlib.suppress(HarnessError):
                return self._experiments.worker.request(freeze, call)[0]
            return call.case

        search = self._search = self._search or self._new_search(original)
        # A case that must raise is its own specification.
        if self.shrinks and not self._shrunk and not original.victim.case.raises:
            steady = not original.fresh and original.rate is None
            reduce(search, frozen if steady and self.failure.kind not in (Kind.HANG, Kind.RACE) else None)
        self._shrunk, accepted = True, search.accepted
        indices = sorted({0, len(accepted) // 2, len(accepted) - 1}, reverse=True)
        return [attrs.evolve(original, calls=accepted[index]) for index in indices]

    def _measure(self, reproducer: Reproducer) -> list[Verdict]:
        experiments = self._experiments
        if experiments.symptom == HANG:  # one run at the full timeout, which is what the finding claims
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

    def _finding(self, reproducer: Reproducer, runs: list[Verdict]) -> Finding:
        experiments, profile = self._experiments, self.profiles[self.victim.target]
        failing, space = [verdict for verdict in runs if experiments.shows(verdict)], profile.space
        flaky, case = len(failing) < len(runs), reproducer.victim.case
        if failing[0].tuned:  # shrinking may have led to other kernels, or to sizes that prune the choice
            case = case.with_recipe(tuning=as_it_ran(case.recipe.tuning, failing[0].tuned))
            reproducer = attrs.evolve(reproducer, calls=(*reproducer.calls[:-1], Call(profile.name, case)))
        if flaky and not reproducer.fresh:
            reproducer = attrs.evolve(reproducer, rate=len(failing) / len(runs))
        steady = experiments.symptom in (VALUES, GRADIENTS) and not (flaky or reproducer.fresh)
        poisoned = steady and swayed_by(experiments, reproducer, "poison")
        failure, explanation = explained(experiments, reproducer, self.victim, space, poisoned=poisoned)
        if explanation.updates > 1 and not explanation.precision:  # equal values cannot say which it was
            for name in (name for name, slot in space.slots.items() if slot.patterns and not slot.indexing):
                case = with_plain_values(case, space, name)
            if reproducer.attempt(experiments, calls := (Call(profile.name, case),)):
                reproducer = attrs.evolve(reproducer, calls=calls)
                failure, explanation = explained(
                    experiments, reproducer, self.victim, space, poisoned=poisoned
                )
        failure = failure or failing[0].failure
        assert failure is not None
        if steady and not poisoned:  # undefined values are made of the poison, so none reached the result
            failure = attrs.evolve(failure, message=failure.message.removesuffix(failure.hint), hint="")
        kind, reasons = kind_of(experiments, reproducer, failure, explanation, flaky=flaky, poisoned=poisoned)
        contested = any(verdict.winners for verdict in runs)
        winners = tally_winners(many_runs(experiments, reproducer.victim)) if contested else {}
        trigger, probe = self._trigger(reproducer, failing[0], explanation.precision)
        if any(need.aspect == "stream" for need in trigger.confirmed or ()):
            kind, reasons = Kind.RACE if experiments.symptom in (VALUES, GRADIENTS) else kind, [SIDE_STREAM]
        elif trigger.of("trials") and experiments.symptom in (VALUES, GRADIENTS):
            kind, reasons = Kind.STALE_STATE, [TRIALS]
        lines = [*explanation.lines, *reasons, *describe_winners(winners)]
        lines += [BEHIND_A_KNOWN] if case.recipe.overlooked else []
        lines += describe_tuning(failing[0].tuned, {need.name for need in trigger.of("configuration")})
        if 0 < (needed := len(reproducer.calls) - 1) < len(self.log) and not reproducer.fails_alone:
            reruns = self._reproducing.reruns
            lines.append(f"{len(self.log):,} earlier calls were reduced to {needed} in {reruns} reruns")
        repeats = runs_to_see(interval(len(failing), len(runs))[0]) + (failure.symptom == VARIES)
        finding = attrs.evolve(
            capture(experiments.worker, profile, reproducer.calls, failure, failing[0].where),
            kind=kind,
            fresh=reproducer.fresh,
            failures=len(failing),
            runs=len(runs),
            repeats=repeats if flaky or reproducer.rate is not None else 1,
            persistent=(not reproducer.fresh and not flaky) or self._fails_again(reproducer, failure),
            triggers=[trigger],
            spared=spared_cases(probe, trigger, kind),
            cut_short=self._search is not None and self._search.cut_short,
            explanation=attrs.evolve(explanation, lines=lines, winners=winners),
        )
        has_gradients = GRAD_OUT in space.slots
        return with_its_gradients(experiments.worker, finding, self.victim) if has_gradients else finding

    def _trigger(self, reproducer: Reproducer, verdict: Verdict, precision: str) -> tuple[Trigger, Probe]:
        assert verdict.failure is not None
        seconds, outputs = PROBE_SHARE * self.seconds, set(verdict.failure.outputs)
        probe = Probe(self._experiments, reproducer, self.spaces, time.monotonic() + seconds, outputs)
        probe.simulated, probe.configurations = verdict.where == SIMULATED, configurations_of(verdict.tuned)
        trigger = find_trigger(probe, precision, streams=not verdict.interpreted)
        probe.deadline = time.monotonic() + seconds
        return confirmed(trigger, probe), probe

    def _fails_again(self, reproducer: Reproducer, failure: Failure) -> bool:
        again = reproducer.victim
        if failure.hint:  # it may have left in shared memory just what it needs, which most cases poison
            again = Call(again.target, again.case.with_recipe(poison="nan"))
        calls = [*reproducer.calls, again]
        return reproducer.fresh and self._experiments.shows(self._experiments.fresh(calls))

    def _seen_once(self) -> Finding:
        experiments = self._experiments
        if experiments.symptom == HANG:
            raise SlowOnce(experiments.worker.run([self.victim])[0], warmed=False)
        profile = self.profiles[self.victim.target]
        found = capture(
            experiments.worker, profile, (self.victim,), self.failure, self._reproducing.last.where
        )
        runs = self._reproducing.runs + 1
        return attrs.evolve(
            found,
            kind=Kind.NONDETERMINISTIC if experiments.symptom in (VALUES, GRADIENTS) else found.kind,
            runs=runs,
            repeats=runs_to_see(interval(1, runs)[0]),
            triggers=[Trigger([], [], list(self.failure.outputs))],
            explanation=Explanation(["it did not come back, alone or after the same calls"]),
        )
