"""libFuzzer inside a worker, turned inside out: it proposes a recipe, and waits while the worker runs it.

`atheris.Fuzz` never returns, so it has a thread of its own. The case runs on the worker's main thread like any
other, so crashes, hangs and call history are handled as they always are.
"""

import importlib
import queue
import random
import threading
from collections.abc import Sequence

import attrs

from kernfuzz.checks.beacon import Phase
from kernfuzz.checks.runner import Runner
from kernfuzz.explore.inputs import decode, encode, mutant
from kernfuzz.explore.instrument import Instrumentation
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.recipe import Recipe
from kernfuzz.generate.space import Space

# One recipe in this many is drawn afresh, since mutation stays near the few inputs that found a branch.
FRESH_EVERY = 6
_FLAGS = (
    "-max_len=1000000",
    "-mutate_depth=1",  # so that the mutator is only ever given an input that libFuzzer has kept
    "-cross_over=0",
    "-reduce_inputs=0",
    "-verbosity=0",
    # Time, memory and signals are for the main process to judge.
    *(f"-{name}=0" for name in ("timeout", "rss_limit_mb", "malloc_limit_mb", "detect_leaks")),
    "-report_slow_units=1000000",
    *(f"-handle_{name}=0" for name in ("segv", "bus", "abrt", "ill", "fpe", "int", "term", "xfsz")),
)


@attrs.frozen
class Proposal:
    recipe: Recipe
    stored: bool  # one of the inputs that the session began with
    kept: str | None  # an input that is now known to have reached new coverage


class _Session:
    def __init__(self, code: Instrumentation, space: Space, seed: int, inputs: Sequence[str]) -> None:
        self._code, self._space, self._random = code, space, random.Random(seed)
        self._waiting = [text.encode() for text in reversed(inputs)]
        self._parents: dict[bytes, Recipe | None] = {}
        self._spurned: set[int] = set()  # hashes of inputs that did not pass; their mutants would fail too
        self._next: Proposal | None = None
        self._proposals: queue.SimpleQueue[Proposal] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._proposed = False
        code.extend()
        threading.Thread(target=self._fuzz, args=(seed,), daemon=True).start()

    def _fuzz(self, seed: int) -> None:
        import atheris

        flags = ["kernfuzz", f"-seed={seed % 2**31 + 1}", *_FLAGS]
        atheris.Setup(flags, self._test, custom_mutator=self._mutate)
        atheris.Fuzz()

    def _mutate(self, data: bytes, max_size: int, seed: int) -> bytes:
        choose, kept = self._random.randrange, None
        if data not in self._parents:
            self._parents[data] = None if hash(data) in self._spurned else decode(self._space, data)
            kept = data.decode() if self._parents[data] else None
        parent = self._parents[data]
        recipe = decode(self._space, self._waiting.pop()) if self._waiting else None
        stored = recipe is not None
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
        self._code.extend()
        if self._proposed:
            self._outcomes.put(passed)
        self._proposed = True
        return self._proposals.get()


# A process can hold only one libFuzzer.
_session: _Session | None = None


def obstacle(runner: Runner) -> str:
    """Why Atheris cannot run here, if it cannot."""
    try:
        importlib.import_module("atheris")
    except ModuleNotFoundError:
        return "Atheris is not installed: pip install 'kernfuzz[atheris]' (Linux on x86-64)"
    except Exception as error:
        return f"Atheris does not load: {error}"
    return ""


def begin(runner: Runner, name: str, space: Space, seed: int, inputs: Sequence[str]) -> Proposal:
    global _session
    assert _session is None
    target = runner.targets[name]
    runner.backend_of(target)
    with runner.beacon.during(Phase.IMPORT):
        _session = _Session(Instrumentation(target), space, seed, inputs)
    return _session.propose(True)


def propose(runner: Runner, passed: bool) -> Proposal | None:
    """The next recipe, given how the last one did. None in a process that has replaced the session's."""
    return None if _session is None else _session.propose(passed)
