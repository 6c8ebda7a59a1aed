"""What runs on a Dask worker: it holds an ordinary worker for as long as the run holds the lease.

Arguments and answers are pickled here, so that Dask does not look for its own objects in them.
"""

import importlib.metadata
import pickle
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import attrs
import distributed

from kernfuzz.checks.raised import SENT_FILES
from kernfuzz.cluster.bundle import Bundle
from kernfuzz.errors import HarnessError
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.worker import Interrupted


@attrs.frozen
class Order:
    method: str  # of Worker
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    first: tuple[str, ...]  # methods to call before it, which were not worth a round trip of their own


@attrs.frozen
class Answer:
    value: Any
    error: str | None
    logged: int  # the length of the worker's log
    stopped: Interrupted | None = None
    simulating: bool = False  # which of the worker's two processes that log belongs to


class Lease:
    """Dask drops it when the run lets go of it, or dies."""


class _Host:
    def __init__(self, bundle: Bundle, index: int) -> None:
        self._stopping, self._busy = threading.Event(), threading.Lock()
        self._root = Path(
            tempfile.mkdtemp("", "kernfuzz-", distributed.get_worker().local_directory)
        ).resolve()
        directory, settings = bundle.unpack(self._root), bundle.options.worker_settings(index)
        import_path = tuple(str((directory / path).resolve()) for path in settings.import_path)
        environment = settings.environment | {SENT_FILES: str(self._root)}
        settings = attrs.evolve(
            settings, directory=str(directory), import_path=import_path, environment=environment
        )
        self._worker = RoutingWorker(settings, self._stopping)

    def _as_at_home(self, catalog: Catalog) -> Catalog:
        profiles = {
            name: attrs.evolve(profile, file=profile.file.removeprefix(str(self._root)))
            for name, profile in catalog.profiles.items()
        }
        return attrs.evolve(catalog, profiles=profiles)

    def obey(self, order: Order) -> Answer | None:
        with self._busy:
            if self._stopping.is_set():
                return None
            try:
                for method in order.first:
                    getattr(self._worker, method)()
                value = getattr(self._worker, order.method)(*order.arguments, **order.keywords)
            except Interrupted as stop:
                return Answer(None, None, len(self._worker.log), stop)
            except HarnessError as error:
                return self._answer(None, str(error).replace(str(self._root), ""))
            value = self._as_at_home(value) if isinstance(value, Catalog) else value
            return self._answer(value, None)

    def _answer(self, value: Any, error: str | None) -> Answer:
        return Answer(value, error, len(self._worker.log), simulating=self._worker.is_simulating)

    def stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        with self._busy:
            self._worker.close()
        shutil.rmtree(self._root, ignore_errors=True)


_hosts: dict[str, _Host] = {}


def _end(name: str) -> None:
    # The lease is dropped on Dask's event loop, which must not wait.
    if host := _hosts.pop(name, None):
        threading.Thread(target=host.close).start()


def begin(name: str, version: str, bundle: bytes, index: int) -> Lease:
    if (own := importlib.metadata.version("kernfuzz")) != version:
        raise HarnessError(f"it has kernfuzz {own}, and this is {version}")
    _hosts[name], lease = _Host(pickle.loads(bundle), index), Lease()
    weakref.finalize(lease, _end, name).atexit = False
    return lease


def stop(name: str) -> None:
    """Cut off the order in hand, which then answers with how far it got."""
    if host := _hosts.get(name):
        host.stop()


def obey(name: str, order: bytes) -> bytes:
    """An Answer; or None if the lease has ended."""
    host = _hosts.get(name)
    return pickle.dumps(host and host.obey(pickle.loads(order)))
