"""`kernfuzz check`."""

from pathlib import Path
from typing import Annotated

import typer

from kernfuzz import config
from kernfuzz.checking import check as engine
from kernfuzz.cli import flags
from kernfuzz.data.events import Summary
from kernfuzz.reports.json_summary import summary_json
from kernfuzz.reports.junit import junit_xml

_LENGTH = f"With neither: {engine.DEFAULT_CASES} cases or {engine.DEFAULT_SECONDS:.0f}s."


def check(
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE.py", help="With Model, get_inputs and get_init_inputs.")
    ],
    candidates: Annotated[list[Path], typer.Argument(metavar="CANDIDATE.py...", help="Each with ModelNew.")],
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="For fuzzing each candidate.")
    ] = None,
    cases: Annotated[int | None, typer.Option(metavar="N", help=f"For each candidate. {_LENGTH}")] = None,
    seed: flags.Seed = None,
    timeout: flags.Timeout = None,
    device: flags.Device = None,
    workers: flags.Workers = None,
    memory_limit: flags.MemoryLimit = None,
    corpus: flags.CorpusFolder = None,
    json: flags.JsonFile = None,
    junit: flags.JunitFile = None,
    scheduler: flags.Scheduler = None,
    strict: flags.Strict = None,
) -> None:
    """Judge generated kernels in KernelBench's form: right, fragile, wrong, no-kernel, broken or unknown.

    A candidate is code, and runs with your rights.
    """

    def work() -> Summary:
        options = config.resolve(
            time=time,
            cases=cases,
            seed=seed,
            timeout=timeout,
            device=device,
            workers=workers,
            memory_limit=memory_limit,
            corpus=corpus,
            scheduler=scheduler,
            strict=strict,
        )
        with flags.at_the_terminal(corpus, device) as (terminal, stopping):
            return engine.check(options, reference, candidates, terminal, stopping)

    flags.conclude(work, (json, summary_json), (junit, junit_xml))
