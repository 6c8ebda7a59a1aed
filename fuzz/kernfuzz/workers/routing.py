"""A worker with a second process, for the targets that require CUDA on a machine that has no GPU.

The illusion of a CUDA device cannot be taken back, since modules keep what they saw on import. So those
targets are imported and run under `--device sim` in a process of their own, and the others never meet it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from kernfuzz.backends import SIMULATED
from kernfuzz.backends.simulated import illusion
from kernfuzz.checks.runner import Runner
from kernfuzz.checks.support import needs_simulator
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

T = TypeVar("T")
_HINT = 'it loads only where there is a CUDA device: declare requires="cuda", or pass --device sim'


@attrs.frozen
class _Survey:
    """What a process has loaded."""

    plain: frozenset[str]
    wanting: frozenset[str]  # the targets that require CUDA
    offered: bool  # whether the simulated GPU can stand in for a missing one
    used_torch: bool  # if not, no declaration can have depended on the device


def _survey(runner: Runner) -> _Survey:
    wanting = frozenset(name for name, target in runner.targets.items() if needs_simulator(target))
    return _Survey(
        frozenset(runner.targets) - wanting, wanting, illusion.is_offered(), "torch" in sys.modules
    )


def _named(value: Any) -> Iterator[str]:
    """The targets that a name, a call, a finding, a profile or a list of them is about."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _named(each)
    elif isinstance(name := getattr(value, "target", getattr(value, "name", value)), str):
        yield name


def _merged(plain: Catalog, simulated: Catalog, wanting: frozenset[str]) -> Catalog:
    """The targets in `wanting` as they are with the simulated device, and the others as they are without."""
    profiles = plain.profiles | {name: each for name, each in simulated.profiles.items() if name in wanting}
    broken = plain.broken | {name: why for name, why in simulated.broken.items() if name in wanting}
    selected = list(dict.fromkeys([*plain.selected, *simulated.selected]))
    unloaded = [name for name in selected if name not in profiles and name not in broken]
    return attrs.evolve(
        plain,
        profiles=profiles,
        selected=selected,
        broken=broken | dict.fromkeys(unloaded, _HINT),
        # What fails to load in both ways is told as it fails where it got further.
        problems=simulated.problems if plain.problems else [],
        whole_files=list(dict.fromkeys([*plain.whole_files, *simulated.whole_files])),
    )


class RoutingWorker(Worker):
    """It overrides every public method, and has no process of its own."""

    def __init__(self, settings: WorkerSettings, stopping: threading.Event | None = None) -> None:
        self.settings, self._stopping = settings, stopping or threading.Event()
        self._plain = self._latest = Worker(settings, self._stopping)
        self._second: Worker | None = None
        self._surveyed: _Survey | None = None

    @property
    def log(self) -> list[Call]:  # type: ignore[override]
        return self._latest.log

    @property
    def is_simulating(self) -> bool:
        """Whether the latest call or request went to the second process."""
        return self._latest is self._second

    def close(self) -> None:
        for worker in filter(None, (self._plain, self._second)):
            worker.close()

    def restart(self) -> None:
        for worker in filter(None, (self._plain, self._second)):
            worker.restart()

    def recycle_if_due(self) -> None:
        self._latest.recycle_if_due()

    def catalog(self) -> Catalog:
        catalog = self._plain.catalog()
        if (survey := self._routes()) is None:
            return catalog
        wanting = survey.wanting
        if survey.used_torch and (wanting or catalog.problems):
            # If the second process cannot even start, that shows again when a target needs it.
            with contextlib.suppress(HarnessError):
                wanting = self._simulating().request(_survey).wanting - survey.plain
                catalog = _merged(catalog, self._simulating().catalog(), wanting)
        return attrs.evolve(catalog, apart=wanting)

    def request(self, function: Callable[..., T], *arguments: Any) -> T:
        """It goes where the targets of its first argument run; or, if that names none, where the last did."""
        return self._for(arguments[:1]).request(function, *arguments)

    def run(self, calls: Sequence[Call], **keywords: Any) -> list[Verdict]:
        return self._for(list(calls)).run(calls, **keywords)

    def _routes(self) -> _Survey | None:
        """None where one process serves every target."""
        if self.settings.device is not None:
            return None
        self._surveyed = self._surveyed or self._plain.request(_survey)
        return self._surveyed if self._surveyed.offered else None

    def _simulating(self) -> Worker:
        self._second = self._second or Worker(attrs.evolve(self.settings, device=SIMULATED), self._stopping)
        return self._second

    def _for(self, subjects: Sequence[Any]) -> Worker:
        if (names := set(_named(subjects))) and (survey := self._routes()):
            self._latest = self._plain if names <= survey.plain else self._simulating()
        return self._latest
