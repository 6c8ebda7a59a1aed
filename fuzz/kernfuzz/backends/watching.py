"""The case in flight, for hooks inside libraries, which are given no argument of ours."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kernfuzz.data.trace import Trace

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

# Innermost last. jax's callbacks read it from their own threads.
watches: list["Watch"] = []


def note_limits(*sentences: str) -> None:
    """Each names what was not examined and why, and reads on from "not examined: "."""
    for watch in watches:
        watch.limits.update(sentences)


def note_warnings(*sentences: str) -> None:
    for watch in watches:
        watch.warnings.update(sentences)


@contextlib.contextmanager
def disregarding() -> Iterator[None]:
    """Surrounds a call of something other than the kernel, whose warnings and lines are not the kernel's."""
    kept = [(watch, watch.warnings, watch.trace) for watch in watches]
    for watch in watches:
        watch.warnings, watch.trace = set(), Trace()
    try:
        yield
    finally:
        for watch, warnings, trace in kept:
            watch.warnings, watch.trace = warnings, trace
