"""Which saved cases a replay is about."""

from collections.abc import Iterable
from pathlib import Path

import attrs

from kernfuzz.corpus.store import Corpus
from kernfuzz.data.finding import Finding
from kernfuzz.errors import HarnessError
from kernfuzz.workers.discover import Catalog


@attrs.frozen(kw_only=True)
class Selection:
    """Which cases to replay, and on what."""

    full: bool = False  # every case in the corpus, so that one without a target is an error
    ids: tuple[str, ...] = ()
    against: str | None = None
    skips_as_errors: bool = False


def _is_among(source: str, files: Iterable[str]) -> bool:
    return bool(source) and Path(source).resolve() in {Path(file).resolve() for file in files if file}


def is_orphan(finding: Finding, catalog: Catalog, corpus: Corpus) -> bool:
    """Whether nobody asked for its target, and nobody could: its file is gone, or has it no more."""
    if not finding.source or finding.target in catalog.profiles.keys() | catalog.broken.keys():
        return False
    if _is_among(finding.source, catalog.whole_files):  # it was asked for, and so is an error
        return False
    # The path starts wherever the run that found it was started.
    roots = (Path.cwd(), *Path.cwd().parents, *corpus.root.resolve().parents)
    gone = not any((root / finding.source).is_file() for root in roots)
    return gone or _is_among(finding.source, {profile.file for profile in catalog.profiles.values()})


def chosen_cases(corpus: Corpus, catalog: Catalog, selection: Selection) -> tuple[list[Path], int]:
    """The folders to replay, and how many others there are."""
    folders = corpus.folders()
    if selection.ids:
        return list(dict.fromkeys(map(corpus.find, selection.ids))), 0
    if selection.full and selection.against is None:
        return folders, 0

    def wanted(folder: Path) -> bool:
        name = corpus.target_of(folder)
        if selection.against is None and (name in catalog.selected or name in catalog.profiles):
            return name in catalog.selected
        try:
            finding = corpus.load(folder)
        except HarnessError:
            return name in catalog.selected
        if selection.against is not None:
            op = catalog.profiles[selection.against].op
            return (selection.full or name in catalog.selected) and finding.op == op
        return _is_among(finding.source, catalog.whole_files) or is_orphan(finding, catalog, corpus)

    chosen = [folder for folder in folders if wanted(folder)]
    return chosen, len(folders) - len(chosen)
