"""Pallas kernels in an interpreter. Nothing happens until something imports Pallas."""

import functools
import re
import sys
import traceback
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from kernfuzz.backends.interpreters import pallas_kernels
from kernfuzz.backends.interpreters.imports import when_imported

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

TPU_NAME, GENERIC_NAME = "Pallas TPU interpreter", "Pallas generic interpreter"
_HOST = "kernfuzz.backends.interpreters.pallas_host"
_LOWERING_FILES = ("/jax/_src/pallas/mosaic/lowering.py", "/pallas_call_registration.py")
_COMPILER_MESSAGES = ("Mosaic failed to compile", "Ran out of memory in memory space")


@functools.cache
def _install() -> None:
    when_imported("jax.experimental.pallas", lambda _: pallas_kernels.intercept())


def prepare(device: str | None) -> None:
    _install()


def _on_host(parameters: pallas_kernels.Parameters) -> pallas_kernels.Parameters:
    from kernfuzz.backends.interpreters.pallas_host import interpreted

    return interpreted(parameters)


def _on_device(parameters: pallas_kernels.Parameters) -> pallas_kernels.Parameters:
    """jax interprets a kernel that asks for it on any device, and its pass is then not the device's."""
    if not parameters.get("interpret"):
        return parameters
    from kernfuzz.backends.interpreters.pallas_host import as_asked

    return as_asked(parameters)


def begin(watch: "Watch") -> None:
    _install()
    pallas_kernels.rewrites.append(_on_host if watch.device == "cpu" else _on_device)


def end(watch: "Watch") -> None:
    try:
        if host := sys.modules.get(_HOST):
            host.settle()
    finally:
        pallas_kernels.rewrites.pop()


def files_of(error: BaseException) -> list[str]:
    """jax strips its own frames from a traceback, and keeps them on a copy of the error that it chains."""
    chain = [link for link in (error, error.__cause__, error.__context__) if link is not None]
    return [frame.f_code.co_filename for link in chain for frame, _ in traceback.walk_tb(link.__traceback__)]


def another_way(error: BaseException) -> AbstractContextManager[None] | None:
    """Within it, a call that raised this may work, if the error is an interpreter's own."""
    host = sys.modules.get(_HOST)
    return host.generic_instead(error) if host and host.may_be_its_own(error) else None


def kind_of(error: BaseException) -> str | None:
    from_jax = type(error).__module__.startswith("jax")
    # An error in the interpreter's callbacks comes back through XLA as text.
    if from_jax and re.search(r"Error: Out-of-bounds (read|write|block|swap|masked)", str(error)):
        return "out-of-bounds"
    rejected = from_jax and any(text in str(error) for text in _COMPILER_MESSAGES)
    return "lowering" if rejected or any(file.endswith(_LOWERING_FILES) for file in files_of(error)) else None
