"""libFuzzer inside a worker, turned inside out: it proposes a recipe, and waits while the worker runs it.

`atheris.Fuzz` never returns, so it has a thread of its own. The case runs on the worker's main thread like
any other, so crashes, hangs and call history are handled as they always are.
"""

import importlib.util
import os
import queue
import random
import signal
import threading
from collections.abc import Sequence

import attrs

from kernfuzz.atheris.inputs import decode, encode, mutant
from kernfuzz.atheris.instrument import Instrumentation
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Recipe
from kernfuzz.errors import HarnessError, describe
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.space import Space

# One recipe in this many is drawn afresh, since mutation stays near the few inputs that found a branch.
FRESH_EVERY = 6
# Looking out for functions that are not yet instrumented slows Python down, so after the first cases only
# one in a few does. The mutants of an input that took a new branch soon take it again.
WATCHED_FIRST, WATCH_EVERY = 16, 4
# One case in this many runs twice, to show a kernel whose results vary.
REPEAT_EVERY = 10
MISSING = "Atheris is not installed: pip install 'kernfuzz[atheris]' (Linux on x86-64)"
_FLAGS = (
    "-max_len=1000000",
    "-mutate_depth=1",  # so that the mutator is only ever given an input that libFuzzer has kept
    "-cross_over=0",
    "-reduce_inputs=0",
    "-verbosity=0",
    f"-exact_artifact_path={os.devnull}",
    # Time, memory and signals are for the main process to judge.
    *(f"-{name}=0" for name in ("timeout", "rss_limit_mb", "malloc_limit_mb", "detect_leaks")),
    "-report_slow_units=1000000",
    *(f"-handle_{name}=0" for name in ("segv", "bus", "abrt", "ill", "fpe", "int", "term", "xfsz")),
)


@attrs.frozen
class Proposal:
    recipe: Recipe
    stored: str | None  # the input, if it is one of those that the session began with
    kept: str | None  # an input that is now known to have reached new coverage
    again: bool = False  # the same as the one before


class _Session:
    def __init__(self, code: Instrumentation, space: Space, seed: int, inputs: Sequence[str]) -> None:
        self._code, self._space, self._random = code, space, random.Random(seed)
        self._waiting = list(reversed(inputs))
        self._parents: dict[bytes, Recipe | None] = {}
        self._spurned: set[int] = set()  # hashes of inputs that did not pass; their mutants would fail too
        self._next: Proposal | None = None
        self._proposals: queue.SimpleQueue[Proposal | BaseException] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._latest: Proposal | None = None
        self._count = 0
        # Where nobody handles this signal, Atheris tries to, which Python allows only the main thread.
        if not callable(signal.getsignal(signal.SIGALRM)):
            signal.signal(signal.SIGALRM, lambda number, frame: None)
        threading.Thread(target=self._fuzz, args=(seed,), daemon=True).start()

    def _fuzz(self, seed: int) -> None:
        try:
            import atheris

            flags = ["kernfuzz", f"-seed={seed % 2**31 + 1}", *_FLAGS]
            atheris.Setup(flags, self._test, custom_mutator=self._mutate)
            atheris.Fuzz()
        except BaseException as error:
            self._proposals.put(error)

    def _mutate(self, data: bytes, max_size: int, seed: int) -> bytes:
        choose, kept = self._random.randrange, None
        if data not in self._parents:
            self._parents[data] = None if hash(data) in self._spurned else decode(self._space, data)
            kept = data.decode() if self._parents[data] else None
        parent = self._parents[data]
        text = self._waiting.pop() if self._waiting else ""
        recipe = decode(self._space, text) if text else None
        stored = text if recipe else None
        if recipe is None and parent is not None and choose(FRESH_EVERY):
            recipe = mutant(choose, self._space, parent, self._code.numbers)
        self._next = Proposal(recipe or draw_recipe(choose, self._space), stored, kept)
        return encode(self._next.recipe).encode()

    def _test(self, data: bytes) -> None:
        proposal, self._next = self._next, None
        if proposal is not None:  # libFuzzer starts with inputs of its own, which are no recipes
            self._proposals.put(proposal)
            if not self._outcomes.get():
                self._spurned.add(hash(data))

    def propose(self, passed: bool) -> Proposal:
        latest = self._latest
        # A function that was not instrumented when it ran has left no coverage.
        extended = latest is not None and self._code.extend()
        if latest and passed and (extended or (not latest.again and self._count % REPEAT_EVERY == 0)):
            self._latest = attrs.evolve(latest, kept=None, again=True)
            return self._latest
        if latest:
            self._outcomes.put(passed)
        if isinstance(proposal := self._proposals.get(), BaseException):
            raise HarnessError(describe(proposal))
        self._latest, self._count = proposal, self._count + 1
        watched = self._count <= WATCHED_FIRST or self._count % WATCH_EVERY == 0
        self._code.watching = watched or proposal.stored is not None
        return proposal


# A process can hold only one libFuzzer.
_session: _Session | None = None


def is_installed(runner: Runner) -> bool:
    return importlib.util.find_spec("atheris") is not None


def begin(runner: Runner, name: str, space: Space, seed: int, inputs: Sequence[str]) -> Proposal:
    global _session
    assert _session is None
    target = runner.targets[name]
    runner.backend_of(target)
    runner.clock = code = Instrumentation(target, runner.clock)
    _session = _Session(code, space, seed, inputs)
    return _session.propose(True)


def propose(runner: Runner, passed: bool) -> Proposal | None:
    """The next recipe, given how the last one did. None in a process that has replaced the session's."""
    return None if _session is None else _session.propose(passed)
