"""The case in flight, for hooks inside libraries, which are given no argument of ours."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

# Innermost last. jax's callbacks read it from their own threads.
watches: list["Watch"] = []


def note_limits(*sentences: str) -> None:
    """Each names what was not examined and why, and reads on from "not examined: "."""
    for watch in watches:
        watch.limits.update(sentences)
