"""`kernfuzz replay`."""

from typing import Annotated

import attrs
import typer

from kernfuzz import config
from kernfuzz.campaign import replay as engine
from kernfuzz.campaign.selection import Selection
from kernfuzz.cli import flags
from kernfuzz.data.events import Summary
from kernfuzz.reports.json_summary import summary_json
from kernfuzz.reports.junit import junit_xml


def replay(
    targets: flags.Targets = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case. May be repeated.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="Run the cases on this other target of the same op.")
    ] = None,
    device: flags.Device = None,
    timeout: flags.Timeout = None,
    memory_limit: flags.MemoryLimit = None,
    corpus: flags.CorpusFolder = None,
    json: flags.JsonFile = None,
    junit: flags.JunitFile = None,
    skips_as_errors: Annotated[
        bool, typer.Option("--skips-as-errors", help="Exit with 2 if a case cannot run here.")
    ] = False,
    strict: flags.Strict = None,
) -> None:
    """Run saved cases again. Without TARGETS, every case in the corpus must find its target."""

    def work() -> Summary:
        options = flags.with_installed(
            config.resolve(
                targets=targets,
                device=device,
                timeout=timeout,
                memory_limit=memory_limit,
                corpus=corpus,
                strict=strict,
            )
        )
        if against is not None:
            options = attrs.evolve(options, also=(against,))
        selection = Selection(
            full=not targets,
            ids=tuple(case or ()),
            against=against and against.rpartition("::")[2],
            skips_as_errors=skips_as_errors,
        )
        with flags.at_the_terminal(corpus, None) as (terminal, stopping):
            return engine.replay(options, selection, terminal, stopping)

    flags.conclude(work, (json, summary_json), (junit, junit_xml))
