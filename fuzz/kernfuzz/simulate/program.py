"""Starting the program, and adding up what its processes wrote."""

import collections
import contextlib
import importlib.machinery
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs
import psutil

from kernfuzz.backends import JOURNAL_VARIABLE
from kernfuzz.errors import HarnessError
from kernfuzz.simulate import journal
from kernfuzz.simulate.journal import Entry, Topic
from kernfuzz.wording import counted

# A helper that ends with its parent, as multiprocessing's do, is gone well within this time.
LINGER_SECONDS = 3
_USAGE = "name a script, or a module after -m: `kernfuzz simulate train.py`, `kernfuzz simulate -m pytest`"


@attrs.frozen
class Seen:
    """One distinct fault, warning or reason."""

    first: Entry
    times: int
    tests: int


@attrs.frozen
class Simulation:
    code: int  # the program's exit code, or minus its signal
    launches: int
    seen: list[Seen]
    interrupted: bool = False

    @property
    def tuned(self) -> list[Entry]:
        return [seen.first for seen in self.about(Topic.TUNED)]

    def about(self, *topics: Topic) -> list[Seen]:
        return [each for topic in topics for each in self.seen if each.first.topic is topic]

    def exit_code(self, *, strict: bool) -> int:
        if self.about(Topic.FAULT) or (self.code and not self.about(Topic.ENDED)):
            return 1
        incomplete = not self.launches or self.about(Topic.WARNING, Topic.SKIPPED)
        return 2 if self.about(Topic.ENDED, Topic.BROKEN) or (strict and incomplete) else 0


def _is_module(name: str) -> bool:
    """Only its package is looked for, as finding the rest would run the user's code here."""
    package = name.partition(".")[0]
    return package.isidentifier() and bool(
        importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)
    )


def _require_runnable(arguments: Sequence[str]) -> None:
    if not arguments or list(arguments) == ["-m"]:
        raise HarnessError(_USAGE)
    first = arguments[0]
    if first == "-m":
        if not _is_module(arguments[1]):
            raise HarnessError(f"no module is named {arguments[1]!r}")
    elif first.startswith("-"):
        raise HarnessError(f"simulate has no option {first}; {_USAGE}")
    elif not os.path.exists(first):
        is_module = not first.endswith(".py") and _is_module(first)
        hint = f"; for the module, write -m {first}" if is_module else ""
        raise HarnessError(f"no such file: {first}{hint}")
    elif os.path.isdir(first) and not Path(first, "__main__.py").exists():
        raise HarnessError(f"{first} is a folder; for the tests in it, write -m pytest {first}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise HarnessError("TRITON_INTERPRET=1 selects Triton's interpreter, so nothing would be simulated")


def _added_up(code: int, entries: Iterable[Entry]) -> Simulation:
    firsts: dict[tuple[Topic, str], Entry] = {}
    times: collections.Counter[tuple[Topic, str]] = collections.Counter()
    tests = collections.defaultdict(set)
    for entry in entries:
        firsts.setdefault(key := (entry.topic, entry.identity), entry)
        times[key] += 1
        tests[key].add(entry.test)
    seen = [
        Seen(first, times[key], len(tests[key] - {""}))
        for key, first in firsts.items()
        if first.topic is not Topic.SKIPPED or (Topic.ENDED, first.identity) not in firsts
    ]
    return Simulation(code, times[Topic.LAUNCH, ""], seen)


def _listing(variable: str, ours: str, separator: str) -> dict[str, str]:
    return {variable: separator.join(filter(None, [ours, os.environ.get(variable)]))}


def _run(command: Sequence[str], environment: dict[str, str]) -> tuple[int, bool]:
    """The exit code, and whether it was interrupted. What was seen until then is still told."""
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        signals.append(number)
        if number == signal.SIGTERM:  # the terminal sends Ctrl-C to the program itself
            process.terminate()

    with subprocess.Popen(command, env=environment) as process:
        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            return process.wait(), bool(signals)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _left_running(path: Path) -> list[Entry]:
    """The program's processes are known by their journal, as orphans have lost their parent."""
    ours, since = [], psutil.Process().create_time()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.create_time() >= since and process.environ().get(JOURNAL_VARIABLE) == str(path):
                ours.append(process)
    alive = psutil.wait_procs(ours, LINGER_SECONDS)[1]
    text = f"the later launches of {counted(len(alive), 'background job')} that the program left running"
    return [Entry(Topic.LIMIT, text, identity=text)] if alive else []


def simulate(
    arguments: Sequence[str],
    seed: int,
    *,
    any_order: bool = False,
    threads: bool = False,
    configuration: int = 1,
) -> Simulation:
    """`arguments` are as `python` takes them: a script, or -m and a module; and then the program's own."""
    _require_runnable(arguments)
    with tempfile.TemporaryDirectory(prefix="kernfuzz-simulate-") as folder:
        path = Path(folder, "journal")
        path.touch()
        environment = {
            **os.environ,
            **_listing("PYTHONPATH", str(Path(__file__).with_name("startup")), os.pathsep),
            **_listing("PYTEST_PLUGINS", f"{__package__}.plugin", ","),
            JOURNAL_VARIABLE: str(path),
            journal.SEED_VARIABLE: str(seed),
            journal.ANY_ORDER_VARIABLE: str(int(any_order)),
            journal.THREADS_VARIABLE: str(int(threads)),
            journal.POSITION_VARIABLE: str(configuration - 1),
        }
        code, interrupted = _run([sys.executable, *arguments], environment)
        left = _left_running(path)
        return attrs.evolve(_added_up(code, [*journal.read(path), *left]), interrupted=interrupted)
