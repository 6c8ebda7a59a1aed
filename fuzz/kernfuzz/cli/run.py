"""`kernfuzz run`."""

from pathlib import Path
from typing import Annotated

import attrs
import typer

from kernfuzz import config
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.cli import flags
from kernfuzz.data.events import Summary
from kernfuzz.options import (
    DEFAULT_CASES,
    DEFAULT_MAX_FINDINGS,
    DEFAULT_SECONDS,
    DEFAULT_STATE,
    ENGINES,
)
from kernfuzz.reports.json_summary import summary_json

_CASES_HELP = (
    f"For each target. With neither this nor --time: {DEFAULT_CASES} cases or {DEFAULT_SECONDS:.0f}s each."
)


def run(
    targets: flags.Targets = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="For the whole run: 90s, 10m, 12h.")
    ] = None,
    cases: Annotated[int | None, typer.Option(metavar="N", help=_CASES_HELP)] = None,
    seed: flags.Seed = None,
    max_findings: Annotated[
        int | None, typer.Option(metavar="N", help=f"For each target. Default: {DEFAULT_MAX_FINDINGS}.")
    ] = None,
    timeout: flags.Timeout = None,
    device: flags.Device = None,
    workers: flags.Workers = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(ENGINES)}. Default: auto.")
    ] = None,
    memory_limit: flags.MemoryLimit = None,
    corpus: flags.CorpusFolder = None,
    json: flags.JsonFile = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Where campaigns are kept. Default: {DEFAULT_STATE}.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the latest campaign of these targets.")
    ] = False,
    campaign: Annotated[str | None, typer.Option(metavar="ID", help="Resume this campaign instead.")] = None,
    scheduler: flags.Scheduler = None,
    strict: flags.Strict = None,
) -> None:
    """Fuzz targets; shrink, explain and save what fails."""

    def work() -> Summary:
        options = config.resolve(
            targets=targets,
            time=time,
            cases=cases,
            seed=seed,
            max_findings=max_findings,
            timeout=timeout,
            device=device,
            workers=workers,
            engine=engine,
            memory_limit=memory_limit,
            corpus=corpus,
            state=state,
            scheduler=scheduler,
            strict=strict,
        )
        options = attrs.evolve(options, resume=resume or campaign is not None, campaign=campaign)
        with flags.at_the_terminal(corpus, device) as (terminal, stopping):
            return fuzz(flags.needing_targets(options), terminal, stopping)

    flags.conclude(work, (json, summary_json))
