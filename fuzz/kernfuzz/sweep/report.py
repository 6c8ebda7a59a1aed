"""A sweep's result as lines of text, and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kernfuzz.data.events import FAILED, PASSED, SKIPPED, SweepReport, TargetResult
from kernfuzz.declare.criteria import KERNEL, Finite
from kernfuzz.generate.space import Space
from kernfuzz.sweep.measures import STATISTICS, Measures, Standing
from kernfuzz.sweep.plan import Configuration
from kernfuzz.wording import counted, duration

# A criterion that is not required cannot pass or fail.
_ADVISORY = {PASSED: "holds", FAILED: "does not hold"}


def _status(standing: Standing) -> str:
    return standing.status if standing.required else _ADVISORY.get(standing.status, standing.status)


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


def _line(measures: Measures, result: TargetResult) -> str:
    if not measures.where:
        return result.reason
    plan = measures.plan
    count = counted(len(plan.configurations), "configuration")
    if result.error:  # the one in hand did not finish
        count = f"{(measures.runs - 1) // len(plan.criteria):,} of {count}"
    if plan.reduced:
        count += f" (reduced for a CPU; --full runs all {plan.declared:,})"
    line = f"{count} on {measures.where[KERNEL]} in {duration(result.seconds)}"
    if skipped := sum(standing.status == SKIPPED for standing in measures.standings):
        line += f" with {skipped} of {len(measures.standings)} criteria skipped"
    return f"{line}; {result.reason}" if result.reason else line


def _body(measures: Measures, space: Space) -> Iterator[str]:
    configurations = measures.plan.configurations
    values = _values(space, configurations)
    scales = list(dict.fromkeys(configuration.scale for configuration in configurations))

    def place(configuration: Configuration) -> str:
        axes = [f"{k}={v}" for k, v in _axes(space, configuration).items() if len(values[k]) > 1]
        return ", ".join(
            [*axes, *[f"× {configuration.scale:g}"] * (len(scales) > 1), f"seed {configuration.seed}"]
        )

    def criterion_row(standing: Standing) -> list[str]:
        worst = standing.worst
        if worst is None:
            detail = ""
        elif standing.breaches:
            count = f"{len(standing.breaches):,} of {standing.measured:,}"
            detail = f"fails in {count}; worst at {place(worst.configuration)}"
        elif isinstance(standing.criterion, Finite):
            detail = f"in all {standing.measured:,}"
        else:
            detail = f"in all {standing.measured:,}; at most {worst.share:.2g} of the limit"
        return [standing.dtype, _status(standing), standing.text, detail]

    if measures.where:
        seeds = counted(len({configuration.seed for configuration in configurations}), "seed")
        yield "  ".join([*(f"{axis}={','.join(taken)}" for axis, taken in values.items()), seeds])
        rows = [
            [
                e.dtype,
                " against ".join(e.pairing),
                *(f"{x:.2e}" for x in e.statistics().values()),
                place(e.worst),
            ]
            for e in measures.errors
            if e.values
        ]
        yield from _table([["rel_max", "", *STATISTICS, "worst"], *rows] if rows else [])
        yield from _table([criterion_row(standing) for standing in measures.standings])
    for (dtype, scale), largest in measures.largest.items() if scales != [1] else ():
        sizes = ", ".join(f"{path} {size:.3g}" for path, size in largest.items())
        yield f"largest output in {dtype} at × {scale:g}: {sizes}"


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def _figures(measures: Measures, space: Space) -> dict[str, Any]:
    def place(configuration: Configuration) -> dict[str, Any]:
        dims = space.active(configuration.dims)
        return {
            "dims": dims,
            "options": configuration.options,
            "seed": configuration.seed,
            "scale": configuration.scale,
        }

    return {
        "configurations": len(measures.plan.configurations),
        "declared": measures.plan.declared,
        "where": measures.where,
        "pairings": [
            {"dtype": e.dtype, "path": e.pairing[0], "reference": e.pairing[1], "count": len(e.values)}
            | {name: _number(figure) for name, figure in e.statistics().items()}
            | {"worst": place(e.worst)}
            for e in measures.errors
            if e.values
        ],
        "criteria": [
            {
                "dtype": standing.dtype,
                "text": standing.text,
                "required": standing.required,
                "status": _status(standing),
                "count": standing.measured,
                "failures": len(standing.breaches),
                "worst": standing.worst
                and place(standing.worst.configuration)
                | {"value": _number(standing.worst.value), "limit": _number(standing.worst.limit)},
            }
            for standing in measures.standings
        ],
        "largest": [
            {"dtype": dtype, "scale": scale, "path": path, "value": _number(size)}
            for (dtype, scale), largest in measures.largest.items()
            for path, size in largest.items()
        ],
    }


def report_of(measures: Measures, space: Space, result: TargetResult) -> SweepReport:
    left_out = {str(why): count for why, count in result.left_out.items()} | measures.absent_paths
    table = list(_body(measures, space))
    if measures.where or not result.reason:
        table += [f"{counted(count, 'run')} {label}" for label, count in left_out.items()]
    figures = _figures(measures, space) | {"left_out": left_out}
    return SweepReport(measures.plan.name, _line(measures, result), table, figures)
