"""Triton's own interpreter, for those who set TRITON_INTERPRET=1: noticing its launches."""

import dataclasses
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from kernfuzz.backends.interpreters import triton_defects, triton_libdevice
from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.watching import note_limits, watches

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

NAME = "Triton interpreter"
VARIABLE = "TRITON_INTERPRET"
RACES = "races between programs or their threads: Triton's interpreter runs one program at a time"
MASKED_LANES = "the use of masked lanes that have no `other`: Triton's interpreter makes them zero"
TF32 = "the rounding of tl.dot to tf32: Triton's interpreter multiplies in float32"

_patched: set[int] = set()  # the modules whose functions the launch in flight has called


def _launch(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("warmup"):  # which launches nothing
        for watch in watches:
            watch.interpreter = NAME
        note_limits(RACES)
    _patched.clear()
    try:
        with np.errstate(all="ignore"):  # a GPU overflows in silence, and masked lanes often do
            return run(*args, **kwargs)
    except Exception as error:
        triton_defects.skip_if_unimplemented(error)
        raise
    finally:
        _patched.clear()


def _patch_once(patch: Callable[..., Any], function: Any) -> Any:
    """The interpreter patches the whole language again at every `tl.sum`, which takes a millisecond."""
    if id(function.__globals__) in _patched:
        return None  # only a launch uses the result, and its own call is the first
    _patched.add(id(function.__globals__))
    return patch(function)


def _load(
    load: Callable[..., Any], builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **options: Any
) -> Any:
    if other is None and not mask.data.all():
        note_limits(MASKED_LANES)
    return load(builder, pointers, mask, other, *rest, **options)


def _dot(
    dot: Callable[..., Any], builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any
) -> Any:
    if a.data.dtype == np.float32 and precision.name == "TF32":
        note_limits(TF32)
    return dot(builder, a, b, total, precision, *rest)


def _adapt(interpreter: ModuleType) -> None:
    wrap(interpreter, "_patch_lang", _patch_once)
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # it would work out overflow assertions, and then drop them
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    wrap(interpreter.InterpretedFunction, "run", _launch)
    wrap(interpreter.InterpreterBuilder, "create_masked_load", _load)
    wrap(interpreter.InterpreterBuilder, "create_dot", _dot)
    triton_defects.guard(interpreter)


def _if_chosen(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    """A user's file may set the variable, just before it imports Triton."""
    if os.environ.get(VARIABLE) == "1":
        action(module)


@functools.cache
def _install() -> None:
    when_imported("triton.runtime.interpreter", _adapt)
    when_imported(
        "triton.language.extra.libdevice", functools.partial(_if_chosen, triton_libdevice.implement)
    )


def prepare(device: str | None) -> None:
    _install()


def begin(watch: "Watch") -> None:
    _install()


def end(watch: "Watch") -> None:
    """Its launches have ended by the time they return."""


def kind_of(error: BaseException) -> None:
    """It compiles nothing, and sees no bounds."""
