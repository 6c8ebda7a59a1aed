"""Findings and results as lines of text."""

import itertools
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from kernfuzz.data.events import (
    INCONCLUSIVE,
    PASSED,
    SKIPPED,
    CandidateVerdict,
    Replayed,
    Summary,
    TargetResult,
    Unexamined,
)
from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import BY_VALUE
from kernfuzz.data.rates import interval
from kernfuzz.data.recipe import DENSE, Call
from kernfuzz.data.trace import Covered
from kernfuzz.data.verdict import GRADIENTS, VALUES, Kind, Outcome
from kernfuzz.wording import counted, duration, percent
from kernfuzz_oracles import is_float

SHOWN_CALLS, SHOWN_VALUES = 4, 6
# With more gaps than the first figure, one line sums them up, and names as many as the second.
SPELLED_GAPS, NAMED_GAPS = 3, 5
# About what never ran: the lines on a terminal, and the places that one of them names.
COVERAGE_LINES, NAMED_PLACES = 6, 8
ONLY_WITH = "needs, among other things"
_UNSAFE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """A kernel's text with its control characters spelled out, so that it cannot steer a terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _UNSAFE else c for c in text)


def rate(finding: Finding) -> str:
    low, high = interval(finding.failures, finding.runs)
    bounds = f"{low:.0%} to {high:.0%}" if low >= 0.1 else f"{low * 100:.2g}% to {high * 100:.2g}%"
    return f"{finding.failures:,} of {counted(finding.runs, 'run')} (95% interval {bounds})"


def inputs_line(finding: Finding) -> str:
    recipe = finding.victim.case.recipe
    parts = []
    for name, array in recipe.arrays.items():
        layout = "" if array.layout == DENSE else f" {array.layout}"
        if name in finding.shapes or layout:
            parts.append(f"{name}{f' {finding.shapes[name]}' if name in finding.shapes else ''}{layout}")
    # A dim above 1 goes unnamed only where the shapes have an axis for every dim of its size.
    dims = {name: size for name, size in finding.dims.items() if "." not in name}
    axes = [size for shape in finding.shapes.values() for size in shape]
    sizes = [1, *(size for size in dims.values() if size != 1)]
    parts += [f"{name}={size}" for name, size in dims.items() if sizes.count(size) > axes.count(size)]
    return "   ".join(parts + [f"{name}={value!r}" for name, value in recipe.options.items()])


def values_line(finding: Finding) -> str:
    """Of the inputs that are small enough to read, the integers; all, if the failure needs some values."""
    by_value = any(trigger.of(*BY_VALUE) for trigger in finding.triggers[:1])
    by_value |= finding.kind is Kind.NONFINITE
    return "   ".join(
        f"{name} = [{', '.join(map(str, array.flat))}]"
        for name, array in finding.victim.case.literals.items()
        if 0 < array.size <= SHOWN_VALUES and (by_value or array.dtype.kind in "iu")
    )


def ranges_line(finding: Finding) -> str:
    """Of the larger float inputs whose values the failure needs."""
    needed = {need.name for trigger in finding.triggers[:1] for need in trigger.of(*BY_VALUE)}
    ends = {
        name: (f"{array.astype(float).min():.3g}", f"{array.astype(float).max():.3g}")
        for name, array in finding.victim.case.literals.items()
        if name in needed and array.size > SHOWN_VALUES and is_float(array.dtype)
    }
    return "   ".join(
        f"{name} all {low}" if low == high else f"{name} from {low} to {high}"
        for name, (low, high) in ends.items()
    )


def call_line(number: int, call: Call) -> str:
    recipe = call.case.recipe
    sizes = ", ".join(f"{name}={size}" for name, size in (recipe.dims | recipe.options).items())
    parts = (call.target, recipe.dtype, sizes, "into the same buffers" * recipe.reuse)
    return f"call {number}: {', '.join(filter(None, parts))}"


def replay_command(finding: Finding, flags: str = "") -> str:
    *reference, own = [*finding.sources[:-1], "::".join([*finding.sources[-1:], finding.target])]
    return f"kernfuzz replay {shlex.join([*reference, finding.source if reference else own])}{flags}"


def triage_command(finding: Finding, flags: str = "") -> str:
    return f"kernfuzz triage {shlex.join([finding.id, *finding.sources])}{flags}"


def shrinking_left(finding: Finding) -> str:
    return "shrinking was cut short" if finding.cut_short else "not shrunk yet"


def headline(finding: Finding) -> str:
    dtype = finding.victim.case.recipe.dtype
    return f"{finding.target}  {finding.kind}  {finding.id}   {finding.where}, {dtype}, {rate(finding)}"


def finding_body(finding: Finding, flags: str = "", *, replayable: bool = True) -> list[str]:
    """What follows the headline. `flags` are those that the replay command needs."""
    explanation = finding.explanation
    lines = [inputs_line(finding), values_line(finding), ranges_line(finding), *finding.message.splitlines()]
    earlier = [call_line(number, call) for number, call in enumerate(finding.calls[:-1], 1)]
    if len(earlier) > SHOWN_CALLS:
        earlier[SHOWN_CALLS - 1 : -1] = ["..."]
    lines += [f"after {line}" if line != "..." else line for line in earlier]
    if earlier and finding.unfinished:
        lines.append("the failure may not need those calls")
    lines += explanation.lines + explanation.map[:1] + [f"  {row}" for row in explanation.map[1:]]
    if explanation.precision:
        advice = f"only if the kernel rounds so by design, add precision={explanation.precision}"
        lines.append(f"rounding could explain it; {advice}")
    for trigger in finding.triggers[:1]:
        parts = {"needs": trigger.stated, ONLY_WITH: trigger.only_with, "does not need": trigger.needless}
        lines.append("      ".join(f"{label}: {', '.join(words)}" for label, words in parts.items() if words))
    if finding.unfinished:
        lines.append(f"{shrinking_left(finding)}: {triage_command(finding, flags)}")
    lines += [f"| {line}" for line in finding.log.splitlines()]
    if finding.known is not None:
        lines.append(f"known: {finding.known}")
    if replayable:
        lines.append(f"replay: {replay_command(finding, flags)}")
    return [line for line in lines if line]


def result_line(result: TargetResult) -> str:
    """What follows the name and the status."""
    if result.verdict and result.verdict is not CandidateVerdict.RIGHT:
        return result.reason.partition("\n")[0]
    if result.status == SKIPPED or not (result.cases or result.findings):
        return result.reason
    place = f" on {' and '.join(result.where)}" if result.where else ""
    parts = [f"{counted(result.cases, 'case')}{place} in {duration(result.seconds)}"]
    if result.findings:
        parts.append(counted(len(result.findings), "finding"))
    if result.known:
        parts.append(f"{len(result.known)} known")
    if result.judged_share is not None:
        sample = f" in a sample of {result.sampled:,}" if 0 < result.sampled < result.cases else ""
        parts.append(f"{result.judged_share:.0%} of elements judged{sample}")
    if result.unjudged:
        parts.append(f"{result.unjudged:,} cases unjudged" if result.unjudged > 1 else "1 case unjudged")
    return "; ".join([", ".join(parts), *filter(None, [result.reason])])


def result_details(result: TargetResult) -> list[str]:
    if result.status == SKIPPED:
        return []
    lines = result.reason.splitlines()[1:] if result.verdict else []
    if any(result.slack.values()) and not result.findings:
        slacks = ", ".join(f"{percent(slack)} in {dtype}" for dtype, slack in sorted(result.slack.items()))
        loosest = f" (the loosest is most often {result.loosest})" if result.loosest else ""
        lines.append(f"a typical element could have been off by {slacks}, and passed{loosest}")
    if result.allowances:
        used = ", ".join(f"{name} ({counted(count, 'case')})" for name, count in result.allowances.items())
        lines.append(f"allowances used: {used}")
    for why, count in result.left_out.items():
        label = f"discarded by kf.assume: {why.reason}" if why.outcome is Outcome.DISCARDED else why
        lines.append(f"{counted(count, 'case')} {label}")
    if result.refused:
        layouts = ", ".join(f"{layout} ({count:,})" for layout, count in result.refused.items())
        lines.append(f"refused layouts, judged dense instead: {layouts}")
    for sighting in (*result.findings, *result.known):
        finding = sighting.finding
        if finding.known is not None:
            hidden = "gradients" if finding.symptom == VALUES else "results"
            wrong = f", whose {hidden} may be wrong" if finding.hides in (VALUES, GRADIENTS) else ""
            cases = counted(sighting.duplicates + 1, "case")
            lines.append(f"known {finding.id} ({cases}{wrong}): {finding.known}")
        elif sighting.duplicates:
            lines.append(f"{finding.id} accounts for {counted(sighting.duplicates, 'more failing call')}")
    return lines + remarks(result)


def unexamined_lines(gaps: Sequence[Unexamined], *, in_full: bool = False) -> list[str]:
    """`in_full` sums up only those that no longer run could lift."""
    spelled = [gap for gap in gaps if len(gaps) <= SPELLED_GAPS or (in_full and not gap.lasting)]
    lines, rest = [f"not examined: {gap.text}" for gap in spelled], [g for g in gaps if g not in spelled]
    if rest:
        named = "; ".join(gap.text.partition(": ")[0] for gap in rest[:NAMED_GAPS])
        more = f"; and {len(rest) - NAMED_GAPS} more" if len(rest) > NAMED_GAPS else ""
        lines.append(f"not examined: {named}{more} (--json gives the reasons)")
    return lines


def _places(file: str, lines: Sequence[int], passable: Iterable[int] = ()) -> str:
    """Such as `kernels.py:7, 12-15`. A range goes on over the `passable` lines."""
    named, parts = set(lines), []
    every = sorted(named.union(passable))
    for _, run in itertools.groupby(enumerate(every), lambda pair: pair[1] - pair[0]):
        if inside := [line for _, line in run if line in named]:
            parts.append(f"{inside[0]}-{inside[-1]}" if len(inside) > 1 else str(inside[0]))
    more = f" and {len(parts) - NAMED_PLACES} more" if len(parts) > NAMED_PLACES else ""
    installed = file.rpartition("site-packages/")[2]  # a library's file, named as it is imported
    return f"{installed}:{', '.join(parts[:NAMED_PLACES])}{more}"


def _missed(covered: Covered) -> Iterator[str]:
    outline = covered.outline
    if never_ran := covered.never_ran:
        busy = {line for first, last in outline.statements for line in range(first, last + 1)}
        empty = set(range(never_ran[0], never_ran[-1])) - busy
        yield f"no passing case ran {_places(outline.file, never_ran, empty)} in {outline.name}"
    for condition in (True, False):
        if lines := [way.line for way in covered.never_taken if way.condition is condition]:
            what = "a condition" if len(lines) == 1 else "conditions"
            place = f"{_places(outline.file, lines)} in {outline.name}"
            yield f"no passing case made {what} {str(condition).lower()} at {place}"
    if lines := covered.never_repeated:
        what = "a loop" if len(lines) == 1 else "loops"
        yield f"no passing case went round {what} twice at {_places(outline.file, lines)} in {outline.name}"


def coverage_lines(coverage: Sequence[Covered]) -> list[str]:
    lines = [line for covered in coverage for line in _missed(covered)]
    if len(lines) > COVERAGE_LINES:
        lines[COVERAGE_LINES - 1 :] = [
            "and more that no passing case ran (--json and the report give it all)"
        ]
    return lines


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [f"warning: {each}" for each in warnings]


def strict_warnings(case: Replayed) -> str:
    return "\n".join([*warning_lines(case.warnings), "a warning fails the case, as --strict is set"])


def remarks(result: TargetResult) -> list[str]:
    """What a target's verdict leaves open."""
    lines = []
    if result.cases and result.status in (PASSED, INCONCLUSIVE) and not result.error:
        lines += unexamined_lines(result.unexamined, in_full=result.status == INCONCLUSIVE)
        lines += coverage_lines(result.coverage)
    said = [*warning_lines(result.warnings), *(f"note: {each}" for each in result.notes)]
    return lines + [line for remark in said for line in remark.splitlines()]


def unguarded_lines(cases: Sequence[Replayed], flags: str = "") -> list[str]:
    """Saved failures that could come back unseen, and the ways to settle them."""
    if not (cases := [case for case in cases if case.unguarded]):
        return []
    verb = "guards" if len(cases) == 1 else "guard"
    lines = [f"warning: {counted(len(cases), 'saved failure')} no longer {verb} anything"]
    lines += [f"  {case.id}  {case.target}: {case.detail}" for case in cases]
    return [
        *lines,
        f"  if a target was renamed or moved:  kernfuzz corpus rename OLD_NAME FILE::NEW_NAME{flags}",
        f"  if they no longer apply:           kernfuzz corpus remove {' '.join(c.id for c in cases)}{flags}",
    ]


def replayed_line(case: Replayed) -> str:
    kind = f"  {case.finding.kind}" if case.finding else ""
    return f"{case.id}{kind}{f'  on {case.where}' * bool(case.where)}{f'  {case.detail}' * bool(case.detail)}"


def summary_line(summary: Summary) -> str:
    statuses = [each.verdict or each.status for each in summary.targets]
    if summary.replayed is not None:
        statuses = [each.status for each in summary.replayed]
    counts = ", ".join(f"{statuses.count(status):,} {status}" for status in dict.fromkeys(sorted(statuses)))
    if summary.replayed is not None:
        saved = counted(len(statuses), "saved case")
        return f"{saved}{': ' * bool(counts)}{counts}, in {duration(summary.seconds)}"
    if summary.seed is None:
        return f"{counted(len(statuses), 'sweep')}: {counts}"
    cases = counted(sum(target.cases for target in summary.targets), "case")
    ending = (
        f"{cases} in {duration(summary.seconds)}, seed {summary.seed}{' (interrupted)' * summary.interrupted}"
    )
    noun = "candidate" if any(target.verdict for target in summary.targets) else "target"
    return f"{counted(len(statuses), noun)}: {counts}; {ending}"
