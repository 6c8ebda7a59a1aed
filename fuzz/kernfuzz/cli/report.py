"""`kernfuzz report`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.finding import Finding
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.options import DEFAULT_STATE
from kernfuzz.reports import text
from kernfuzz.reports.terminal import say
from kernfuzz.state.folder import StateFolder
from kernfuzz.state.record import CampaignRecord


def _corpus_of(record: CampaignRecord, folder: StateFolder) -> Path:
    return (folder.root.resolve() / record.corpus).resolve()


def _latest(folder: StateFolder, corpus: Path | None, problems: list[str]) -> CampaignRecord | None:
    for campaign in folder.ids():
        try:
            record = folder.load(campaign)
        except HarnessError as error:
            problems.append(str(error))
            continue
        if corpus is None or _corpus_of(record, folder) == corpus.resolve():
            return record
    return None


def _findings(corpus: Corpus, problems: list[str]) -> Iterator[Finding]:
    for folder in corpus.folders():
        try:
            yield corpus.load(folder).without_arrays()
        except HarnessError as error:
            if folder.exists():  # a running campaign replaces a case once it has shrunk it
                problems.append(str(error))


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path(
        "kernfuzz-report.html"
    ),
    campaign: Annotated[str | None, typer.Option(metavar="ID", help="Default: the latest.")] = None,
    corpus: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the campaign's.")] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Where campaigns are kept. Default: {DEFAULT_STATE}.")
    ] = None,
) -> None:
    """Write the findings and the latest campaign as one HTML file. The campaign may still be running."""
    from kernfuzz.reports.html import html_report

    options, problems = config.resolve(corpus=corpus, state=state), list[str]()
    assert options.state is not None
    if state is not None and not options.state.is_dir():
        raise HarnessError(f"there is no state folder at {short_path(options.state)}")
    flags.require_writable(output)
    folder, given = StateFolder(options.state), corpus and options.corpus
    record = _latest(folder, given, problems) if campaign is None else folder.load(folder.find(campaign))
    store = Corpus(given or (_corpus_of(record, folder) if record else options.corpus))
    if record is None:  # a campaign that has found nothing has no corpus yet
        store.require_present()
    findings, place = list(_findings(store, problems)), short_path(store.root)
    saved = {finding.id for finding in findings}
    if gone := [
        m.id for target in (record.targets if record else ()) for m in target.findings if m.id not in saved
    ]:
        problems.append(f"found by the campaign, but no longer in {place}: {', '.join(gone)}")
    usual = store.root.resolve() == config.resolve().corpus.resolve()
    page = html_report(
        findings,
        record,
        running=record is not None and folder.is_running(record.id),
        corpus=place,
        flags=flags.repeated_flags(None if usual else Path(place), None),
        problems=problems,
    )
    flags.write_report(output, page)
    for problem in problems:
        say(f"warning: {problem}", "yellow", error=True)
    scope = f"campaign {record.id}" if record else "no campaign"
    say(f"wrote {output}: {text.counted(len(findings), 'finding')}, {scope}")
