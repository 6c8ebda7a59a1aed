"""`kernfuzz sweep`."""

import math
from collections.abc import Sequence
from typing import Annotated

import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.data.events import Summary
from kernfuzz.declare.arguments import unknown
from kernfuzz.errors import HarnessError
from kernfuzz.reports.json_summary import sweeps_json
from kernfuzz.sweep import sweeping
from kernfuzz.sweep.plan import Overrides
from kernfuzz_oracles import FLOAT_DTYPES


def _grid(texts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    grid = {}
    for text in texts:
        axis, _, listed = (part.strip() for part in text.partition("="))
        grid[axis] = tuple(value.strip() for value in listed.split(","))
        if not axis or not all(grid[axis]) or "=" in listed:
            raise HarnessError(f"each --grid takes one axis and its values, such as rows=1,8, not {text!r}")
    return grid


def _scales(text: str | None) -> tuple[float, ...]:
    try:
        scales = () if text is None else tuple(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        scales = (math.nan,)
    if not all(map(math.isfinite, scales)):
        raise HarnessError(f"--scales takes finite numbers such as 100,1e-3,0, not {text!r}")
    return scales


def sweep(
    targets: flags.Targets = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="SWEEP", help="Only this sweep. May be repeated.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=A,B,...", help="Replace a dim's or a Choice's values. May be repeated."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", min=1, help="For each point of the grid.")] = None,
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", metavar="NAME", help="Only this dtype. May be repeated.")
    ] = None,
    scales: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Multiply the inputs by each of these in turn.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="The whole grid, even on a CPU.")] = False,
    timeout: flags.Timeout = None,
    device: flags.Device = None,
    memory_limit: flags.MemoryLimit = None,
    corpus: flags.CorpusFolder = None,
    json: flags.JsonFile = None,
    strict: flags.Strict = None,
) -> None:
    """Measure errors over a grid of sizes and seeds, check criteria between paths, and save what fails."""

    def work() -> Summary:
        for dtype in (dtype for dtype in dtypes or () if dtype not in FLOAT_DTYPES):
            raise HarnessError(f"--dtype has an {unknown('dtype', dtype, FLOAT_DTYPES)}")
        given = Overrides(
            grid=_grid(grid or ()), seeds=seeds, dtypes=tuple(dtypes or ()), scales=_scales(scales), full=full
        )
        options = flags.needing_targets(
            config.resolve(
                targets=targets,
                timeout=timeout,
                device=device,
                memory_limit=memory_limit,
                corpus=corpus,
                strict=strict,
            )
        )
        with flags.at_the_terminal(corpus, device) as (terminal, stopping):
            return sweeping.sweep(options, names or (), given, terminal, stopping)

    flags.conclude(work, (json, sweeps_json))
