"""Triton kernels on the host: choosing the interpreter, and noticing its launches."""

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
from kernfuzz.declare.options import skip

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

NAME = "Triton interpreter"
VARIABLE = "TRITON_INTERPRET"
# What the drivers of NVIDIA, AMD, WSL and Ascend create. Asking torch would cost its import.
DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/davinci_manager")
_COMPILER_ERRORS = {"CompilationError", "PTXASError", "OutOfResources"}
_WANTS_A_GPU = ("0 active drivers", "cannot be accessed from Triton")
RACES = "races between programs or their threads: Triton's interpreter runs one program at a time"
MASKED_LANES = "the use of masked lanes that have no `other`: Triton's interpreter makes them zero"
TF32 = "the rounding of tl.dot to tf32: Triton's interpreter multiplies in float32"

_patched: set[int] = set()  # the modules whose functions the launch in flight has called


def _has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(os.path.exists(path) for path in DEVICE_FILES)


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


@functools.cache
def _install() -> None:
    when_imported("triton.runtime.interpreter", _adapt)
    if os.environ.get(VARIABLE) == "1":
        when_imported("triton.language.extra.libdevice", triton_libdevice.implement)
        when_imported("triton.runtime.autotuner", triton_defects.guard_autotuner)


def prepare(device: str | None) -> None:
    if (device.partition(":")[0] == "cpu") if device else not _has_gpu():
        os.environ.setdefault(VARIABLE, "1")
    _install()


def begin(watch: "Watch") -> None:
    _install()


def end(watch: "Watch") -> None:
    """Its launches have ended by the time they return."""


def kind_of(error: BaseException) -> str | None:
    # Libraries probe for the driver and catch this error, so it is a skip only once the kernel has raised it.
    if watches and watches[-1].device == "cpu" and any(text in str(error) for text in _WANTS_A_GPU):
        hint = "" if os.environ.get(VARIABLE) == "1" else "; --device cpu selects the interpreter"
        skip(f"this call needs Triton's GPU driver{hint}")
    names = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("triton.")}
    return "lowering" if names & _COMPILER_ERRORS else None
