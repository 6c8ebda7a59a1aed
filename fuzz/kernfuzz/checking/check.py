"""Many candidates, each in processes of its own, shared among the workers."""

import collections
import contextlib
import math
import threading
from collections.abc import Sequence
from pathlib import Path

import attrs

from kernfuzz.backends import SIMULATED
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.tasks.source import require_reference
from kernfuzz.campaign.pool import OwnPool, open_pool, serve_all
from kernfuzz.campaign.session import Session
from kernfuzz.checking.candidate import Checking, TaskAtFault, result_of
from kernfuzz.checking.own_inputs import Ruling
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import CandidateVerdict, Emit, Event, Notice, Problem, Started, Summary
from kernfuzz.declare.target import target_name
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.options import Options
from kernfuzz.workers.worker import POLL_SECONDS, Worker, WorkerLost
from kernfuzz_oracles import DeclarationError

# For fuzzing each candidate beyond the task's own inputs: whichever comes first.
DEFAULT_CASES, DEFAULT_SECONDS = 200, 15.0


def _require_files(reference: Path, candidates: Sequence[Path]) -> None:
    for path in (reference, *candidates):
        if path.suffix != ".py" or not path.is_file():
            raise HarnessError(f"{path} is not a Python file" if path.exists() else f"no such file: {path}")
    require_reference(reference)
    named: dict[str, Path] = {}
    for path in candidates:
        try:
            other = named.setdefault(target_name(path.stem), path)
        except DeclarationError as error:
            raise HarnessError(f"a candidate is named by its file, and {error}") from None
        if other is not path:
            raise HarnessError(
                f"{short_path(other)} and {short_path(path)} would both be named {path.stem!r}"
            )


class _Queue:
    deadline = math.inf

    def __init__(self, options: Options, candidates: Sequence[Path], pool: OwnPool, session: Session) -> None:
        self._options, self._pool, self._session = options, pool, session
        self._waiting, self.open = collections.deque(candidates), {path.stem for path in candidates}
        self._told: set[Notice] = set()
        self.fault = ""  # of the task

    @property
    def over(self) -> bool:
        return not self.open or bool(self.fault) or self._session.stopping.is_set()

    def _emit(self, event: Event) -> None:
        """What every candidate would say of the task is said once."""
        if isinstance(event, Notice):
            if event in self._told:
                return
            self._told.add(event)
        self._session(event)

    def serve(self, worker: Worker) -> None:
        while not self.over:
            try:
                path = self._waiting.popleft()
            except IndexError:  # a worker that is lost hands its candidate back
                self._session.stopping.wait(POLL_SECONDS)
                continue
            options = attrs.evolve(self._options, specs=(*self._options.specs, str(path)))
            worker = self._pool.replaced(worker, options)
            alone = attrs.evolve(options, workers=1, scheduler=None, strict=False)
            try:
                self._session(Checking(alone, worker, self._emit, self._session.stopping).result())
            except WorkerLost:
                self._waiting.appendleft(path)
                raise
            except TaskAtFault as fault:
                self.fault = str(fault)
            else:
                self.open.remove(path.stem)


def check(
    options: Options, reference: Path, candidates: Sequence[Path], emit: Emit, stopping: threading.Event
) -> Summary:
    session, candidates = Session(emit, stopping, strict=options.strict), list(dict.fromkeys(candidates))
    options = attrs.evolve(options, specs=(str(reference),), state=None, engine="sampler", max_findings=1)
    if not options.length_given:
        options = attrs.evolve(options, cases=DEFAULT_CASES, seconds=None, seconds_each=DEFAULT_SECONDS)
    if not options.devices and options.scheduler is None and illusion.is_offered():
        options = attrs.evolve(options, devices=(SIMULATED,))  # which saves each candidate a second process
    names = [path.stem for path in candidates]
    with session.running():
        _require_files(reference, candidates)
        Corpus(options.corpus).require_writable()
        with contextlib.closing(open_pool(options, stopping, session)) as pool:
            session(Started(names, options.seed, candidates=True))
            queue = _Queue(options, candidates, pool, session)
            try:
                serve_all(queue, pool, pool.wait(math.inf), stopping, lambda: None)
            finally:
                if queue.fault:
                    session(Problem(queue.fault))
                for name in (name for name in names if name in queue.open):
                    cause = queue.fault or "the run ended before it was judged"
                    session.keep(result_of(name, Ruling(CandidateVerdict.UNKNOWN, cause)))
    return session.finish(names, seed=options.seed)
