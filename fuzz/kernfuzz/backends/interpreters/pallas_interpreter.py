"""Pallas kernels on the host. Nothing happens until something imports Pallas."""

import functools
import re
import sys
import traceback
from typing import TYPE_CHECKING

from kernfuzz.backends.interpreters import pallas_kernels
from kernfuzz.backends.interpreters.imports import when_imported

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

_LOWERING_FILES = ("/jax/_src/pallas/mosaic/lowering.py", "/pallas_call_registration.py")
_COMPILER_MESSAGES = ("Mosaic failed to compile", "Ran out of memory in memory space")
# Of the case in flight, while its device is the host. The interpreter's callbacks read it from jax's threads.
watches: list["Watch"] = []


@functools.cache
def _install() -> None:
    when_imported("jax.experimental.pallas", lambda _: pallas_kernels.intercept())


def prepare(device: str | None) -> None:
    _install()


def _on_host(parameters: pallas_kernels.Parameters) -> pallas_kernels.Parameters:
    from kernfuzz.backends.interpreters.pallas_host import interpreted

    return interpreted(parameters)


def begin(watch: "Watch") -> None:
    if watch.device == "cpu":
        _install()
        watches.append(watch)
        pallas_kernels.rewrites.append(_on_host)


def end(watch: "Watch") -> None:
    if watch.device == "cpu":
        try:
            if host := sys.modules.get("kernfuzz.backends.interpreters.pallas_host"):
                host.settle()
        finally:
            pallas_kernels.rewrites.pop()
            watches.pop()


def kind_of(error: BaseException) -> str | None:
    from_jax = type(error).__module__.startswith("jax")
    # An error in the interpreter's callbacks comes back through XLA as text.
    if from_jax and re.search(r"Error: Out-of-bounds (read|write|block|swap|masked)", str(error)):
        return "out-of-bounds"
    # jax strips its own frames from a traceback, and keeps them on a copy of the error that it chains.
    chain = [link for link in (error, error.__cause__, error.__context__) if link is not None]
    files = [frame.f_code.co_filename for link in chain for frame, _ in traceback.walk_tb(link.__traceback__)]
    rejected = from_jax and any(text in str(error) for text in _COMPILER_MESSAGES)
    return "lowering" if rejected or any(file.endswith(_LOWERING_FILES) for file in files) else None
