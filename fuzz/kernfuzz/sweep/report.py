"""A sweep's result as lines of text, and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kernfuzz.data.events import FAILED, PASSED, SKIPPED
from kernfuzz.declare.criteria import KERNEL, Finite
from kernfuzz.generate.space import Space
from kernfuzz.reports.json_summary import sighting_json
from kernfuzz.sweep.plan import Configuration
from kernfuzz.sweep.result import STATISTICS, SweepResult, Tally
from kernfuzz.wording import counted, duration

WITHIN_BUDGET = f"{KERNEL} must pass the checks of kernfuzz run"
# A criterion that is not required cannot pass or fail.
_ADVISORY = {PASSED: "holds", FAILED: "does not hold"}


def _status(tally: Tally) -> str:
    return tally.status if tally.required else _ADVISORY.get(tally.status, tally.status)


def _axes(space: Space, configuration: Configuration) -> dict[str, Any]:
    return space.active(configuration.dims) | configuration.options


def _values(space: Space, configurations: Sequence[Configuration]) -> dict[str, list[str]]:
    """What each axis takes."""
    values: dict[str, dict[str, None]] = {}
    for configuration in configurations:
        for axis, value in _axes(space, configuration).items():
            values.setdefault(axis, {})[str(value)] = None
    return {axis: list(taken) for axis, taken in values.items()}


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def headline(result: SweepResult) -> str:
    start, plan = f"{result.target}  {result.plan.name}  {result.status}", result.plan
    if not result.where:
        return f"{start}  {result.reason}".rstrip()
    count = counted(len(plan.configurations), "configuration")
    if result.error:  # the one in hand did not finish
        count = f"{(result.runs - 1) // len(plan.criteria):,} of {count}"
    if plan.reduced:
        count += f" (reduced for a CPU; --full runs all {plan.declared:,})"
    parts = [count, f"on {result.where[KERNEL]} in {duration(result.seconds)}"]
    if skipped := sum(tally.status == SKIPPED for tally in result.tallies):
        parts.append(f"with {skipped} of {len(result.tallies)} criteria skipped")
    return f"{start}  {' '.join(parts)}"


def body(result: SweepResult, space: Space) -> Iterator[str]:
    configurations = result.plan.configurations
    values = _values(space, configurations)
    scales = list(dict.fromkeys(configuration.scale for configuration in configurations))

    def place(configuration: Configuration) -> str:
        axes = [f"{k}={v}" for k, v in _axes(space, configuration).items() if len(values[k]) > 1]
        return ", ".join(
            [*axes, *[f"× {configuration.scale:g}"] * (len(scales) > 1), f"seed {configuration.seed}"]
        )

    def criterion_row(tally: Tally) -> list[str]:
        text, worst = tally.criterion.text if tally.criterion else WITHIN_BUDGET, tally.worst
        if worst is None:
            detail = ""
        elif tally.failures:
            detail = (
                f"fails in {tally.failures:,} of {tally.measured:,}; worst at {place(worst.configuration)}"
            )
        elif isinstance(tally.criterion, Finite):
            detail = f"in all {tally.measured:,}"
        else:
            detail = f"in all {tally.measured:,}; at most {worst.share:.2g} of the limit"
        return [tally.dtype, _status(tally), text, detail]

    if result.where:
        seeds = counted(len({configuration.seed for configuration in configurations}), "seed")
        yield "  ".join([*(f"{axis}={','.join(taken)}" for axis, taken in values.items()), seeds])
        rows = [
            [
                e.dtype,
                " against ".join(e.pairing),
                *(f"{x:.2e}" for x in e.statistics().values()),
                place(e.worst),
            ]
            for e in result.errors
            if e.values
        ]
        yield from _table([["rel_max", "", *STATISTICS, "worst"], *rows] if rows else [])
        yield from _table([criterion_row(tally) for tally in result.tallies])
    for (dtype, scale), largest in result.largest.items() if scales != [1] else ():
        sizes = ", ".join(f"{path} {size:.3g}" for path, size in largest.items())
        yield f"largest output in {dtype} at × {scale:g}: {sizes}"
    if result.where or not result.reason:
        yield from (f"{counted(count, 'run')} {label}" for label, count in result.left_out.items())


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def as_json(result: SweepResult, space: Space) -> dict[str, Any]:
    def place(configuration: Configuration) -> dict[str, Any]:
        dims = space.active(configuration.dims)
        return {
            "dims": dims,
            "options": configuration.options,
            "seed": configuration.seed,
            "scale": configuration.scale,
        }

    return {
        "target": result.target,
        "name": result.plan.name,
        "status": result.status,
        "reason": result.reason,
        "error": result.error,
        "configurations": len(result.plan.configurations),
        "declared": result.plan.declared,
        "where": result.where,
        "seconds": round(result.seconds, 3),
        "pairings": [
            {"dtype": e.dtype, "path": e.pairing[0], "reference": e.pairing[1], "count": len(e.values)}
            | {name: _number(figure) for name, figure in e.statistics().items()}
            | {"worst": place(e.worst)}
            for e in result.errors
            if e.values
        ],
        "criteria": [
            {
                "dtype": tally.dtype,
                "text": tally.criterion.text if tally.criterion else WITHIN_BUDGET,
                "required": tally.required,
                "status": _status(tally),
                "count": tally.measured,
                "failures": tally.failures,
                "worst": tally.worst
                and place(tally.worst.configuration)
                | {"value": _number(tally.worst.value), "limit": _number(tally.worst.limit)},
            }
            for tally in result.tallies
        ],
        "largest": [
            {"dtype": dtype, "scale": scale, "path": path, "value": _number(size)}
            for (dtype, scale), largest in result.largest.items()
            for path, size in largest.items()
        ],
        "left_out": dict(result.left_out),
        "findings": [sighting_json(s) for s in result.sightings if s.finding.known is None],
        "known": [sighting_json(s) for s in result.sightings if s.finding.known is not None],
    }
