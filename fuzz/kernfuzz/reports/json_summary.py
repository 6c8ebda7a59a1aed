"""The summary as JSON. Keys may be added, but none changes or goes within a format."""

import json
from typing import Any

import attrs

from kernfuzz.data.events import Sighting, Summary, TargetResult
from kernfuzz.data.rates import interval
from kernfuzz.data.trace import Covered

FORMAT = 1


def sighting_json(sighting: Sighting) -> dict[str, Any]:
    finding = sighting.finding
    trigger = finding.triggers[0] if finding.triggers else None
    return {
        "id": finding.id,
        "kind": finding.kind,
        "found_at": sighting.found_at,
        "dims": finding.dims,
        "dtype": finding.victim.case.recipe.dtype,
        "options": finding.victim.case.recipe.options,
        "message": finding.message,
        "explanation": finding.explanation.lines,
        "needs": trigger.stated if trigger else [],
        "only_with": trigger.only_with if trigger else [],
        "does_not_need": trigger.needless if trigger else [],
        "cut_short": finding.unfinished,
        "history": [call.target for call in finding.calls[:-1]],
        "failures": finding.failures,
        "runs": finding.runs,
        "rate_interval": interval(finding.failures, finding.runs),
        "where": finding.where,
        "duplicates": sighting.duplicates,
        "seconds": round(sighting.seconds, 3),
        "folder": None if sighting.folder is None else str(sighting.folder),
        "known": finding.known,
    }


def _covered(covered: Covered) -> dict[str, Any]:
    return {
        "function": covered.outline.name,
        "file": covered.outline.file,
        "line": covered.outline.line,
        "never_ran": covered.never_ran,
        "never_taken": [way._asdict() for way in covered.never_taken],
        "never_repeated": covered.never_repeated,
    }


def _target(result: TargetResult) -> dict[str, Any]:
    unused = attrs.filters.exclude("sweep", *([] if result.verdict else ["verdict"]))
    return attrs.asdict(result, recurse=False, filter=unused) | {
        "left_out": {str(why): count for why, count in result.left_out.items()},
        "unexamined": [gap.text for gap in result.unexamined],
        "notes": [*result.warnings, *result.notes],
        "coverage": [_covered(each) for each in result.coverage],
        "findings": [sighting_json(sighting) for sighting in result.findings],
        "known": [sighting_json(sighting) for sighting in result.known],
    }


def summary_json(summary: Summary) -> str:
    document = {
        "format": FORMAT,
        "exit_code": summary.exit_code,
        "seed": summary.seed,
        "seconds": round(summary.seconds, 3),
        "interrupted": summary.interrupted,
        "errors": summary.problems,
        "targets": [_target(result) for result in summary.targets],
    }
    if summary.replayed is not None:
        keys = ("id", "target", "status", "detail", "runs", "where", "unguarded", "warnings")
        document["cases"] = [{key: getattr(case, key) for key in keys} for case in summary.replayed]
    return json.dumps(document, indent=1) + "\n"


def sweeps_json(summary: Summary) -> str:
    shared = {
        "status",
        "reason",
        "error",
        "left_out",
        "unexamined",
        "warnings",
        "coverage",
        "findings",
        "known",
    }
    sweeps = [
        {"target": result.name, "name": result.sweep.name, "seconds": round(result.seconds, 3)}
        | {key: value for key, value in _target(result).items() if key in shared}
        | result.sweep.figures
        for result in summary.targets
        if result.sweep
    ]
    errors = [*(result.error for result in summary.targets if result.error), *summary.problems]
    document = {"format": FORMAT, "exit_code": summary.exit_code, "errors": errors, "sweeps": sweeps}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
