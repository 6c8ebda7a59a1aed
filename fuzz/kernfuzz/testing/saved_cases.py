"""The corpus as pytest items, replayed by the same code as `kernfuzz replay`."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import pytest

from kernfuzz import config
from kernfuzz.campaign.replay import replay_case
from kernfuzz.campaign.selection import Selection, chosen_cases
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import ERROR, FAILED, FIXED, KNOWN, SKIPPED, Replayed
from kernfuzz.errors import HarnessError
from kernfuzz.reports.junit import failure_text
from kernfuzz.reports.text import printable, strict_warnings, unguarded_lines
from kernfuzz.workers.routing import RoutingWorker


class SavedCases(pytest.Collector):
    """Holds one worker for the session. Under xdist, each of its processes has its own."""

    def collect(self) -> Iterator["SavedCase"]:
        option = self.config.option
        try:
            options = config.resolve(
                self.config.rootpath,
                targets=option.kernfuzz_targets,
                corpus=option.kernfuzz_corpus,
                device=option.kernfuzz_device,
            )
            options = attrs.evolve(
                options,
                specs=options.specs or ("*",),
                workers=1,
                import_path=(*options.import_path, *sys.path),  # with pytest's pythonpath setting
            )
            corpus = Corpus(options.corpus.absolute())  # a test may change the working directory
            corpus.require_present()
            worker = RoutingWorker(options.worker_settings())
            self.config.add_cleanup(worker.close)
            catalog = worker.catalog()
            if catalog.problems:
                raise HarnessError("\n".join(catalog.problems))
            strict = option.kernfuzz_strict or options.strict
            selection = Selection(
                full=not option.kernfuzz_targets, skips_as_errors=option.kernfuzz_skips_as_errors or strict
            )
            folders, _ = chosen_cases(corpus, catalog, selection)
        except HarnessError as error:
            raise self.CollectError(printable(str(error))) from None
        for folder in folders:
            yield SavedCase.from_parent(
                self,
                name=printable(f"{corpus.target_of(folder)}[{folder.name}]"),
                folder=folder,
                replay=functools.partial(replay_case, worker, catalog, corpus, folder, selection),
                strict=strict,
            )


class SavedCase(pytest.Item):
    def __init__(self, *, folder: Path, replay: Callable[[], Replayed], strict: bool, **node: Any) -> None:
        super().__init__(**node)
        self._folder, self._replay, self._strict = folder, replay, strict
        self.add_marker("kernfuzz")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self._folder, 0, self.name

    def runtest(self) -> None:
        case = self._replay()
        detail = printable(case.detail)
        if case.status in (FAILED, ERROR):
            pytest.fail(printable(failure_text(case)), pytrace=False)
        if case.warnings and self._strict:
            pytest.fail(printable(strict_warnings(case)), pytrace=False)
        for warning in case.warnings:
            self.warn(pytest.PytestWarning(printable(f"{case.target}: {warning}")))
        if case.status == SKIPPED:
            if case.unguarded:
                self.warn(pytest.PytestWarning(printable("\n".join(unguarded_lines([case])))))
            raise pytest.skip.Exception(detail, _use_item_location=True)
        if case.status == KNOWN:
            pytest.xfail(detail)
        if case.status == FIXED:
            self.add_marker(pytest.mark.xfail(reason=detail, strict=False))
