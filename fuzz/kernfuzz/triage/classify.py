"""The kind of a shrunk failure, and the sentences that explain it."""

from collections import Counter

import attrs

from kernfuzz.data.finding import Explanation
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import GRADIENTS, VALUES, Failure, Kind
from kernfuzz.errors import HarnessError
from kernfuzz.generate.space import Space
from kernfuzz.triage.defaults import cured_by_flags
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.explain import explain
from kernfuzz.triage.looser import source_of, what_it_permits
from kernfuzz.triage.precision import rounding_precision
from kernfuzz.triage.reproduce import LONG_SECONDS, LONG_SERIES, SHORT_SECONDS, SHORT_SERIES, Reproducer
from kernfuzz.triage.shared import shared_with_reference

# These say what went wrong already, whatever history or chance it takes.
_TELLING = (Kind.CRASH, Kind.HANG, Kind.RACE, Kind.OUT_OF_BOUNDS, Kind.INPUT_MUTATED, Kind.LOWERING)
POISONED = "the result changes with what fresh memory holds"


def swayed_by(experiments: Experiments, reproducer: Reproducer, field: str) -> bool:
    """Whether the damage of a call with no history follows what `poison` or `guard` puts in memory."""
    victim, damages = reproducer.victim, set()
    for fill in ("nan", "large", "zero"):
        call = Call(victim.target, victim.case.with_recipe(**{field: fill}))
        runs = experiments.series(call, 1 if reproducer.rate is None else 8, SHORT_SECONDS)
        if len({verdict.damage for verdict in runs}) == 1:
            damages.add(runs[0].damage)
    return len(damages) > 1


def _often_swayed(experiments: Experiments, victim: Call) -> bool:
    """Whether a failure that comes and goes has, under one poison, a usual damage that another never gives.

    Another process on the same GPU now and then wipes the poison from shared memory.
    """
    seen = []
    for fill in ("nan", "large"):
        runs = experiments.series(
            Call(victim.target, victim.case.with_recipe(poison=fill)), SHORT_SERIES, SHORT_SECONDS
        )
        seen.append(Counter(verdict.damage for verdict in runs))
    usual = [[damage for damage, count in each.items() if count > SHORT_SERIES / 2] for each in seen]
    return all(own and own[0] not in other for own, other in zip(usual, seen[::-1], strict=True))


def on_dirty_memory(experiments: Experiments, victim: Call) -> Reproducer | None:
    """The victim alone, if poison makes it fail every time, and in a way that follows the poison.

    Shared memory outlasts a launch, so any earlier call sways a kernel that reads it unwritten. Unless the
    result is computed from that call's inputs, the call is no culprit.
    """
    for fill in ("nan", "large"):
        call = Call(victim.target, victim.case.with_recipe(poison=fill))
        experiments.worker.restart()
        if not experiments.shows(first := experiments.once(call)):
            continue
        alone = Reproducer((call,), ratio=first.ratio)
        steady = all(v.damage == first.damage for v in experiments.series(call, SHORT_SERIES, SHORT_SECONDS))
        return alone if steady and swayed_by(experiments, alone, "poison") else None
    return None


def _other_causes(experiments: Experiments, reproducer: Reproducer) -> list[str]:
    """Lines that point away from the kernel's own code."""
    if len(reproducer.calls) > 1:
        return []
    try:
        lines: list[str] = experiments.worker.request(shared_with_reference, reproducer.victim)
        if reproducer.rate is None and not reproducer.fresh:  # or a pass may be luck
            lines += experiments.worker.request(cured_by_flags, reproducer.victim)
        return lines
    except HarnessError:  # the reference ended the worker, which the rest of the explanation outlives
        return []


def explained(
    experiments: Experiments, reproducer: Reproducer, as_found: Call, space: Space, *, poisoned: bool
) -> tuple[Failure | None, Explanation]:
    """Run it until it fails once more, and ask the worker about that very result."""
    if experiments.symptom not in (VALUES, GRADIENTS):
        return None, Explanation()
    if reproducer.fresh:
        verdict = experiments.fresh(reproducer.calls)
    else:
        verdict = experiments.series(reproducer.victim, LONG_SERIES, LONG_SECONDS, failures=1)[-1]
    if not experiments.shows(verdict):
        return None, Explanation()
    # A NaN that the kernel computed can have the poison's bits, but does not change with the poison.
    may_be_unwritten = poisoned or reproducer.fresh or reproducer.rate is not None
    try:
        explanation = experiments.worker.request(explain, reproducer.calls, may_be_unwritten)
        causes = _other_causes(experiments, reproducer)
        if explanation.precision:
            looser = rounding_precision(experiments, space, as_found, reproducer.victim)
            explanation = attrs.evolve(explanation, precision=source_of(looser) if looser else "")
            causes += (
                [experiments.worker.request(what_it_permits, reproducer.victim, looser)] if looser else []
            )
    except HarnessError:  # the finding stands without an explanation
        return verdict.failure, Explanation()
    if explanation.precision and explanation.updates and as_found.case.recipe.dtype != "float32":
        # A sum in 16 bits absorbs a small update, or rounds it up to two, with no race at work.
        explanation = attrs.evolve(explanation, lines=explanation.lines[:-1], updates=0)
    return verdict.failure, attrs.evolve(explanation, lines=explanation.lines + causes)


def kind_of(
    experiments: Experiments,
    reproducer: Reproducer,
    failure: Failure,
    explanation: Explanation,
    *,
    flaky: bool,
    poisoned: bool,
) -> tuple[Kind, list[str]]:
    """The kind, and any sentence that gives the reason for it."""
    if reproducer.culprits and not reproducer.fails_alone:
        return Kind.STALE_STATE, [f"it passes alone: the culprit is {' with '.join(reproducer.culprits)}"]
    if failure.kind in _TELLING:
        return failure.kind, []
    if reproducer.fresh and len(reproducer.calls) == 1:
        return Kind.STALE_STATE, ["only a first call fails: the same call passes when it is repeated"]
    if reproducer.fresh:
        return Kind.STALE_STATE, []
    if poisoned:
        return Kind.UNINITIALIZED, [POISONED]
    if failure.symptom in (VALUES, GRADIENTS) and not flaky and swayed_by(experiments, reproducer, "guard"):
        reason = "the result changes with the bytes outside an input, so the kernel reads them"
        return Kind.OUT_OF_BOUNDS, [reason]
    if explanation.updates and (flaky or reproducer.rate is not None):
        return Kind.RACE, []
    if not flaky or failure.kind is Kind.EXCEPTION:
        return failure.kind, []
    swayed = failure.symptom in (VALUES, GRADIENTS) and _often_swayed(experiments, reproducer.victim)
    return Kind.NONDETERMINISTIC, [POISONED] if swayed else []
