"""Running accelerator kernels without their accelerator. Each interpreter is one module, listed here."""

import contextlib
import importlib
from collections.abc import Iterator

import attrs

from kernfuzz.backends.cuda.compiler import CudaCompileError

# Each has `prepare(device)`, `watching(watch, backend, device, stress)` and `kind_of(error)`.
_MODULES = ("triton_interpreter", "pallas_interpreter")
_INTERPRETERS = [importlib.import_module(f"kernfuzz.backends.interpreters.{name}") for name in _MODULES]


@attrs.define
class Watch:
    """What the interpreters saw during one case."""

    interpreter: str | None = None  # the one that ran a kernel, such as "Triton interpreter"
    race: str | None = None  # a race that it detected, in words


def prepare(device: str | None) -> None:
    """Set the environment of a new worker, before the user's code or any framework is imported."""
    for interpreter in _INTERPRETERS:
        interpreter.prepare(device)


@contextlib.contextmanager
def watching(backend: str, device: str, stress: bool) -> Iterator[Watch]:
    """Surrounds a case's calls. An interpreter calls `kf.skip` where its own defects would show."""
    watch = Watch()
    with contextlib.ExitStack() as stack:
        for interpreter in _INTERPRETERS:
            stack.enter_context(interpreter.watching(watch, backend, device, stress))
        yield watch


def kind_of(error: BaseException) -> str:
    """The kind of finding that an exception from a kernel is: "out-of-bounds", "lowering" or "exception"."""
    if isinstance(error, CudaCompileError):
        return "lowering"
    return next(filter(None, (interpreter.kind_of(error) for interpreter in _INTERPRETERS)), "exception")
