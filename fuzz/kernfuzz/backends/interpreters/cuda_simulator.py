"""Putting the simulated GPU under `kf.CudaKernel` where there is no other."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernfuzz.backends.cuda import kernel
from kernfuzz.backends.cuda.compiler import CudaCompileError
from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.backends.interpreters.triton_simulator import simulates

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch


def _dispatch(on_a_gpu: Callable[..., None], *launch: Any) -> None:
    from kernfuzz.backends.simulated import cuda_kernel

    cuda_kernel.dispatch(*launch)


@functools.cache
def _install() -> None:
    wrap(kernel, "dispatch", _dispatch)


def prepare(device: str | None) -> None:
    if simulates(device):
        _install()


def begin(watch: "Watch") -> None:
    """Each launch finds the watch itself."""


def end(watch: "Watch") -> None:
    """Its launches have ended by the time they return."""


def kind_of(error: BaseException) -> str | None:
    return "lowering" if isinstance(error, CudaCompileError) else None
