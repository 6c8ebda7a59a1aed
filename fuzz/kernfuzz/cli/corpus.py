"""`kernfuzz corpus`: list, show, mark, rename and remove saved cases. No user code is imported."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.corpus.store import Corpus
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.target import target_name
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.expand import widened
from kernfuzz.reports.terminal import complain, say, show_finding
from kernfuzz.wording import counted
from kernfuzz_oracles import DeclarationError

app = typer.Typer(
    no_args_is_help=True, help="List, show, mark, rename and remove saved cases.", rich_markup_mode=None
)
SHOWN_ELEMENTS = 64


def _corpus(folder: Path | None) -> Corpus:
    return Corpus(config.resolve(corpus=folder).corpus)


@app.command("list")
def list_cases(corpus: flags.CorpusFolder = None) -> None:
    """One line for each saved case."""
    store, broken = _corpus(corpus), False
    folders = store.folders()
    for folder in folders:
        try:
            finding = store.load(folder)
        except HarnessError as error:
            complain(str(error))
            broken = True
            continue
        dims = " ".join(f"{name}={size}" for name, size in finding.dims.items())
        known = "" if finding.known is None else f"  known: {finding.known.splitlines()[0]}"
        dtype = finding.victim.case.recipe.dtype
        say(f"{finding.id}  {finding.target}  {finding.kind}  {dtype}  {dims}{known}")
    if not folders:
        say(f"no saved cases in {short_path(store.root)}")
    raise typer.Exit(2 if broken else 0)


@app.command()
def show(case: flags.CaseId, corpus: flags.CorpusFolder = None) -> None:
    """A case's finding, inputs and environment."""
    store = _corpus(corpus)
    folder = store.find(case)
    finding = store.load(folder)
    more = []
    for name in finding.digests[-1]:
        array = finding.victim.case.literals.get(name)
        values = (
            "(expanded from its recipe)"
            if array is None
            else np.array2string(widened(array), threshold=SHOWN_ELEMENTS, separator=", ")
        )
        if array is not None and array.shape[-1:] == (1,):  # a column would take a line for each value
            values = " ".join(values.split())
        more += f"{name} = {values}".splitlines()
    more += [
        ", ".join(f"{key} {value}" for key, value in finding.environment.items()),
        f"saved in {short_path(folder)}",
    ]
    show_finding(finding, flags.repeated_flags(corpus, None), more)


@app.command()
def known(
    case: flags.CaseId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the failure is accepted.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Make it an ordinary case again.")] = False,
    corpus: flags.CorpusFolder = None,
) -> None:
    """Mark a case as known: it then fails neither a run nor a replay."""
    if clear == bool(reason and reason.strip()):
        raise HarnessError("give either --reason TEXT or --clear")
    store = _corpus(corpus)
    finding = store.load(folder := store.find(case))
    store.mark_known(folder, None if clear else reason)
    say(f"{finding.id} of {finding.target} is {'no longer' if clear else 'now'} known")


@app.command()
def rename(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The name that the target had.")],
    new: Annotated[
        str, typer.Argument(metavar="[FILE::]NEW", help="Its name now, and its file if that moved.")
    ],
    corpus: flags.CorpusFolder = None,
) -> None:
    """Give a target's saved cases to its new name. They keep their ids."""
    store, old, (source, _, name) = _corpus(corpus), old.rpartition("::")[2], new.rpartition("::")
    try:
        target_name(name)
    except DeclarationError as error:
        raise HarnessError(str(error)) from None
    if source and not Path(source).is_file():
        raise HarnessError(f"no such file: {source}")
    if not (count := store.rename(old, name, source and short_path(Path(source).resolve()))):
        saved = dict.fromkeys(map(store.target_of, store.folders()))
        raise HarnessError(f"{short_path(store.root)} has no case of the {unknown('target', old, saved)}")
    say(f"renamed {old} to {name} in {counted(count, 'saved case')}")
    if source and name.encode() not in Path(source).read_bytes():
        say(f"warning: {source} does not mention {name}; if that is a slip, rename it again", "yellow")


@app.command()
def remove(
    cases: Annotated[list[str], typer.Argument(metavar="ID...", help="Saved cases' ids, or their starts.")],
    corpus: flags.CorpusFolder = None,
) -> None:
    """Delete cases, readable or not."""
    store = _corpus(corpus)
    for folder in dict.fromkeys([store.find(case) for case in cases]):
        store.remove(folder)
        say(f"removed {short_path(folder)}")
