"""What the processes of a simulated program tell the command: one line of JSON for each event, at once.

So nothing is lost when a process crashes or leaves by `os._exit`.
"""

import contextlib
import enum
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from kernfuzz.backends import JOURNAL_VARIABLE

SEED_VARIABLE, ANY_ORDER_VARIABLE = "KERNFUZZ_SCHEDULE", "KERNFUZZ_ANY_ORDER"
THREADS_VARIABLE, POSITION_VARIABLE = "KERNFUZZ_THREADS", "KERNFUZZ_CONFIGURATION"


class Topic(enum.StrEnum):
    LAUNCH = "launch"
    TUNED = "configuration"  # that gave a result
    FAULT = "fault"
    WARNING = "warning"
    LIMIT = "not examined"
    SKIPPED = "not modelled"  # a launch or a test, and the program went on
    ENDED = "stopped"  # a process, by what is not modelled
    BROKEN = "error"  # the simulator itself


@attrs.frozen
class Entry:
    topic: Topic = attrs.field(converter=Topic)
    text: str = ""
    kind: str = ""  # of a fault; or the kernel of a configuration
    identity: str = ""  # equal for the same fault at other elements, and in other launches
    test: str = ""
    choices: int = 0  # how many configurations the kernel has
    stands_in: bool = False  # for the configuration that was asked for


def write(topic: Topic, text: str = "", *, identity: str = "", test: str = "", **details: Any) -> None:
    test = test or os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    line = (
        json.dumps(attrs.asdict(Entry(topic, text, identity=identity or text, test=test, **details))) + "\n"
    )
    # One write to a file that is open for appending is not mixed with another process's.
    with contextlib.suppress(FileNotFoundError), open(_PATH, "ab", buffering=0) as file:
        file.write(line.encode())


def read(path: Path) -> Iterator[Entry]:
    with path.open(encoding="ascii") as file:
        for line in file:
            if line.endswith("\n"):  # a process that the program left behind may be writing
                yield Entry(**json.loads(line))


# Read once, since tests clear and patch their environment.
_PATH = os.environ.get(JOURNAL_VARIABLE) or os.devnull
