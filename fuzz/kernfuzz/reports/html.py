"""A corpus, and the campaign that feeds it, as one HTML file that loads nothing and runs no script."""

import itertools
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import attrs
import jinja2
import markupsafe

from kernfuzz.data.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED
from kernfuzz.data.finding import Finding
from kernfuzz.data.trace import Covered
from kernfuzz.reports import charts, text
from kernfuzz.state.record import CampaignRecord, TargetRecord
from kernfuzz.triage.scatter import describe_winners

# A browser stays quick with this many findings in full; the others get a row each.
DETAILED_FINDINGS = 200
SHOWN_ROWS, SHOWN_CALLS = 12, 12
_STATUS_ORDER = {FAILED: 0, INCONCLUSIVE: 1, PASSED: 2, SKIPPED: 4}


def _classes(target: TargetRecord) -> dict[str, tuple[list[str], list[str]]]:
    """For each thing that varies, the classes that were met and those that were missed."""
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((target.classes, target.missed)):
        for thing, _, label in (name.partition(": ") for name in names):
            groups.setdefault(thing, ([], []))[side].append(label)
    return dict(sorted(groups.items()))


def _targets(campaign: CampaignRecord, findings: Sequence[Finding], running: bool) -> list[TargetRecord]:
    """The record of an unfinished campaign lags: it lacks a failure that is still being shrunk."""
    unshrunk = {finding.target for finding in findings if finding.unfinished and finding.known is None}

    def current(target: TargetRecord) -> TargetRecord:
        if not campaign.finished and target.name in unshrunk:
            return attrs.evolve(target, status=FAILED, reason="A failure is saved, but not shrunk yet.")
        waiting = running and target.status == INCONCLUSIVE and not target.seconds and not target.cases
        return attrs.evolve(target, status="waiting") if waiting else target

    return sorted(map(current, campaign.targets), key=lambda t: (_STATUS_ORDER.get(t.status, 3), t.name))


def _contested(finding: Finding) -> list[tuple[int, dict[str, int]]]:
    """The rows whose winner varies most come first."""
    tallies = finding.explanation.winners.items()
    return sorted(tallies, key=lambda tally: ("mixed" not in tally[1], -len(tally[1])))


def _listing(covered: Covered) -> list[tuple[int, str, str, str]]:
    """For each line of the source: its number, its text, the class that marks it, and the mark in words."""
    marks = dict.fromkeys(covered.never_ran, ("unrun", "never ran"))
    for line, ways in itertools.groupby(covered.never_taken, lambda way: way.line):
        marks[line] = ("untaken", ", ".join(f"never {str(way.condition).lower()}" for way in ways))
    marks |= dict.fromkeys(covered.never_repeated, ("untaken", "never a second round"))
    lines = enumerate(covered.outline.source.rstrip().expandtabs().split("\n"), covered.outline.line)
    return [(number, line, *marks.get(number, ("", ""))) for number, line in lines]


def _legible(value: Any) -> Any:
    plain = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
    return text.printable(value) if plain else value


def _moment(stamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(stamp))


def html_report(
    findings: Iterable[Finding],
    campaign: CampaignRecord | None,
    *,
    running: bool,
    corpus: str,
    flags: str,
    problems: Sequence[str],
) -> str:
    """`flags` are those that the commands shown must repeat."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernfuzz.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_legible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "text": text, "classes": _classes, "contested": _contested}
    environment.globals |= {"flags": flags, "SHOWN_ROWS": SHOWN_ROWS, "SHOWN_CALLS": SHOWN_CALLS}
    environment.globals |= {"describe_winners": describe_winners, "listing": _listing}
    environment.filters |= {"count": "{:,}".format, "percent": "{:.0%}".format, "moment": _moment}
    fresh = {each.id for target in (campaign.targets if campaign else ()) for each in target.findings}
    ordered = sorted(findings, key=lambda each: (each.known is not None, each.id not in fresh, each.target))
    targets = _targets(campaign, ordered, running) if campaign else []
    return environment.get_template("report.html").render(
        findings=ordered,
        detailed={finding.id: finding for finding in ordered[:DETAILED_FINDINGS]},
        fresh=fresh,
        campaign=campaign,
        targets=targets,
        running=running,
        corpus=corpus,
        problems=problems,
        now=time.time(),
        version=version("kernfuzz"),
    )
