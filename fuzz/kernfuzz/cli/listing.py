"""`kernfuzz list`."""

import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.reports.terminal import complain, say
from kernfuzz.workers.discover import FAULTY
from kernfuzz.workers.routing import RoutingWorker


def list_targets(targets: flags.Targets = None) -> None:
    """Show targets. Without TARGETS: those of [tool.kernfuzz], or else the installed ones."""
    with RoutingWorker(flags.with_installed(config.resolve(targets=targets)).worker_settings()) as worker:
        catalog = worker.catalog()
    profiles = [catalog.profiles[name] for name in catalog.selected if name in catalog.profiles]
    rows = [(p.name, p.op, p.backend, ", ".join(p.space.dtypes)) for p in profiles]
    widths = [
        max(map(len, column)) for column in zip(("target", "op", "backend", "dtypes"), *rows, strict=True)
    ]
    for index, row in enumerate([("target", "op", "backend", "dtypes"), *rows] if rows else []):
        say(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(),
            "" if index else "bold",
        )
    if not targets and (
        hidden := sum(n.startswith(FAULTY) and n not in catalog.selected for n in catalog.profiles)
    ):
        say(f"{hidden} deliberately faulty targets run only when named: kernfuzz list '{FAULTY}*'", "dim")
    problems = catalog.problems + [
        f"{name}: {catalog.broken[name]}" for name in catalog.selected if name in catalog.broken
    ]
    for problem in problems:
        complain(problem)
    raise typer.Exit(2 if problems else 0)
