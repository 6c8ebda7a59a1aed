"""`kernfuzz repro`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.corpus.store import Corpus
from kernfuzz.errors import HarnessError
from kernfuzz.reports.terminal import say
from kernfuzz.triage.fitting import fitted_alone
from kernfuzz.workers.routing import RoutingWorker


def repro(
    case: flags.CaseId,
    targets: flags.Targets = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: repro_ID.py. - is standard output."),
    ] = None,
    device: flags.Device = None,
    timeout: flags.Timeout = None,
    corpus: flags.CorpusFolder = None,
) -> None:
    """Write a script that shows a saved failure, without kernfuzz where it can."""
    from kernfuzz.repro.verify import failing_script

    options = flags.with_installed(
        config.resolve(targets=targets, device=device, timeout=timeout, corpus=corpus)
    )
    store = Corpus(options.corpus)
    saved = store.load(store.find(case))
    path = output or Path(f"repro_{saved.id}.py")
    if output is None and path.exists():  # its copy of the kernel may have been worked on
        raise HarnessError(f"{path} exists, and is left as it is: remove it, or name a file with --output")
    if str(path) != "-":
        flags.require_writable(path, script=True)
    with (
        flags.stopping_on_signals() as stopping,
        RoutingWorker(options.worker_settings(), stopping) as worker,
    ):
        finding = fitted_alone(saved, worker.catalog(), "repro", flags.repeated_flags(corpus, device))
        try:
            draft = failing_script(worker, finding, path.resolve().parent, stopping)
        except HarnessError as error:
            raise HarnessError(f"no script was written for {saved.id}: {error}") from None
    if str(path) == "-":
        sys.stdout.buffer.write(draft.text.encode())
    else:
        flags.write_report(path, draft.text)
        how = f"under `{' '.join(draft.command)}`" if draft.command else "without kernfuzz"
        say(f"wrote {path} ({len(draft.text.splitlines()):,} lines); it was run {how}, and fails")
    if draft.whole_modules:
        say("note: it holds whole modules, as the kernel cannot be cut out of them", error=True)
