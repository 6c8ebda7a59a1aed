"""A target's verdict, from all its calls."""

from collections.abc import Sequence

from kernfuzz.campaign import unexamined
from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.tally import Tally
from kernfuzz.data.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED, TargetResult, Unexamined
from kernfuzz.data.verdict import Outcome
from kernfuzz.wording import counted

# Fewer cases than this may all be tiny or degenerate, as a softmax over one key is.
TELLING_CASES = 20


def _blindness(tally: Tally, outputs: list[str], computes_narrow: Sequence[str]) -> str:
    shares = tally.reach.shares()
    dtypes = sorted({dtype for name in outputs for dtype in shares[name]})
    advice = "add a check or a tolerance, or leave it out of the truth or of grads="
    if set(computes_narrow).issuperset(dtypes):
        advice = f'declare kf.Precision(compute="float32") if the kernel widens its inputs, or else {advice}'
    if tally.cases < TELLING_CASES:
        advice = f"{counted(tally.cases, 'case')} may be too few to judge it"
    named = outputs[0] if len(outputs) == 1 else f"each of {', '.join(outputs[:-1])} and {outputs[-1]}"
    return (
        f"under a tenth of {named} is judged in {' and in '.join(dtypes)}, and no check covers it: {advice}"
    )


def _status(calls: TargetCalls, skipped: str, error: str) -> tuple[str, str]:
    tally = calls.tally
    if calls.findings.new:
        return FAILED, ""
    if error or calls.unsettled:
        return INCONCLUSIVE, "" if error else next(iter(calls.unsettled.values()))
    if skipped or (tally.skipped and tally.skipped + tally.discarded == tally.attempts):
        return SKIPPED, skipped or "; ".join(each.reason for each in tally.reasons(Outcome.SKIPPED)[:3])
    if tally.cases == 0:
        left_out = "; ".join(map(str, tally.reasons(*Outcome)[:3]))
        return INCONCLUSIVE, f"no case ran ({left_out})" if left_out else "no case ran"
    if tally.cases == tally.unjudged:
        return INCONCLUSIVE, "no element was judged: in every case, zeros would have passed too"
    if not tally.reach.dtypes:
        return INCONCLUSIVE, "only zeros were judged, on inputs that may make any output zero: run more cases"
    # The cases that the op or the kernel does not take could never have counted.
    if tally.lost > (drawn := tally.cases + tally.lost) / 2:
        return INCONCLUSIVE, f"{tally.lost:,} of {drawn:,} cases were lost to time or memory"
    if blind := tally.reach.blind_outputs():
        return INCONCLUSIVE, _blindness(tally, list(blind), calls.profile.computes_narrow)
    return PASSED, ""


def result_of(
    calls: TargetCalls, seconds: float, *, skipped: str = "", error: str = "", gaps: Sequence[Unexamined] = ()
) -> TargetResult:
    """`skipped` and `error` are why it could not run, or not to its end. `gaps` are beside its calls' own."""
    tally, (status, reason) = calls.tally, _status(calls, skipped, error)
    stopped = [Unexamined(calls.stopped_inside)] if calls.stopped_inside else []
    every_gap = [*gaps, *stopped, *unexamined.of_the_calls(tally)]
    return TargetResult(
        name=calls.profile.name,
        status=status,
        reason=reason,
        error=error,
        cases=tally.cases,
        unjudged=tally.unjudged,
        findings=calls.findings.new,
        known=calls.findings.known,
        seconds=seconds,
        where=dict(tally.where.most_common()),
        judged_share=tally.judged_share,
        sampled=tally.cases - tally.unsampled,
        allowances=dict(tally.allowances.most_common()),
        slack=tally.median_slack(),
        loosest=tally.loosest,
        left_out=dict(tally.left_out.most_common()),
        refused=dict(tally.refused.most_common()),
        unexamined=[Unexamined(f"everything: {reason}")] if status == SKIPPED else every_gap,
        warnings=[*sorted(calls.warned), *dict.fromkeys(calls.warnings)],
        notes=list(dict.fromkeys([*calls.notes, *tally.hints()])),
        ratios=dict(sorted(tally.ratios.items())),
        coverage=calls.lines.covered(),
    )
