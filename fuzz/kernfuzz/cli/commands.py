"""Each subcommand is a function in its own module, listed here."""

import os
import sys
import tempfile
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from kernfuzz.cli import (
    check,
    corpus,
    init,
    listing,
    lower,
    replay,
    report,
    repro,
    run,
    simulate,
    sweep,
    triage,
)
from kernfuzz.errors import HarnessError
from kernfuzz.reports.terminal import complain
from kernfuzz.workers.worker import Interrupted

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("init")(init.init)
app.command("run")(run.run)
app.command("check")(check.check)
app.command("replay")(replay.replay)
app.command("list")(listing.list_targets)
app.command("sweep")(sweep.sweep)
app.command("lower")(lower.lower)
app.command("simulate", context_settings=simulate.PARSING)(simulate.simulate)
app.command("triage")(triage.triage)
app.command("repro")(repro.repro)
app.command("report")(report.report)
app.add_typer(corpus.app, name="corpus")


@app.callback(invoke_without_command=True)
def _root(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Differential fuzzing for accelerator kernels.

    Exit codes: 0 nothing new; 1 findings; 2 bad usage, a broken declaration, truth or corpus, an inconclusive
    target, or no target ran.
    """
    if show_version:
        print(f"kernfuzz {version('kernfuzz')}")
        raise typer.Exit


def run_command() -> None:
    for stream in (sys.stdout, sys.stderr):  # a log in ASCII must not lose a finding over a "±"
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    # Hypothesis keeps caches in the working directory unless it is told otherwise.
    cache = os.path.join(tempfile.gettempdir(), f"kernfuzz-hypothesis-{os.getuid()}")
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", cache)
    try:
        app(prog_name="kernfuzz")
    except HarnessError as error:
        complain(str(error))
        sys.exit(2)
    except Interrupted:
        complain("interrupted")
        sys.exit(2)
    except Exception:  # Python's own exit code, 1, would mean findings
        complain(f"kernfuzz itself failed:\n{traceback.format_exc()}")
        sys.exit(2)
