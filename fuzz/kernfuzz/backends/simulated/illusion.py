"""The CUDA device that host code sees under `--device sim`, and the failures that are its own doing.

This module does not import torch.
"""

import importlib
import importlib.util
import os
import re
import sys
from typing import TypeVar

from kernfuzz.backends import SIMULATED
from kernfuzz.backends.interpreters.imports import when_imported
from kernfuzz.backends.interpreters.triton_simulator import has_gpu
from kernfuzz.declare.options import skip
from kernfuzz.errors import user_line
from kernfuzz.simulator.report import Stopped

_Error = TypeVar("_Error", bound=BaseException)
_GENUINE = "kernfuzz_as_on_a_gpu"
# How torch says that its code for the CPU lacks a dtype, an option or a whole op.
_CPU_LACKS = re.compile(
    r"not implemented for|unsupported (d|data |scalar )?type|\b(cpu|cuda|mkldnn|onednn)\b|_cpu\b",
    re.IGNORECASE,
)
# How an extension, a build or a library says that it found no real CUDA.
_WANTS_CUDA = re.compile(r"cuda(?!:\d)|nvcc|nvml|nvidia|nccl|cublas|cudnn|cusparse", re.IGNORECASE)
# These name CUDA too: as what a result was compared with, or in a slip.
_COMPARES = re.compile(
    r"^(?!.*(nvcc|\bversion.*mismatch)).*\b(differs?\b|mismatch|not match|not close|incorrect|wrong)",
    re.IGNORECASE,
)
_MISSPELT = re.compile(r"module 'torch.cuda' has no|'Tensor' object has no|at start of device string")
_LACKS_DRIVER = re.compile(r"libcuda|not compiled with CUDA")
_MOST_CHARACTERS = 160


def prepare(device: str | None) -> None:
    """Before the user's code is imported. The illusion lasts as long as the process."""
    if device == SIMULATED:
        when_imported("torch", lambda _: importlib.import_module(f"{__package__}.torch_illusion").install())


def is_active() -> bool:
    return f"{__package__}.torch_illusion" in sys.modules


def is_offered() -> bool:
    """Whether, with no device named, kernels run in the simulator."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return not interpreted and not has_gpu() and importlib.util.find_spec("torch") is not None


def as_on_a_gpu(error: _Error) -> _Error:
    """Mark an error that the illusion raises because a real GPU would: that one is the program's fault."""
    setattr(error, _GENUINE, True)
    return error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _gist(error: BaseException) -> str:
    return _first_line(error)[:_MOST_CHARACTERS]


def _is_genuine(error: BaseException) -> bool:
    # Triton's messages quote the kernel's source, which may hold any word.
    from_triton = type(error).__module__.startswith("triton.")
    is_marked = isinstance(error, Stopped) or hasattr(error, _GENUINE)
    return from_triton or is_marked or bool(_MISSPELT.search(_first_line(error)))


def skip_if_the_cpu_lacks_it(error: BaseException, op: str) -> None:
    """For an error out of one of torch's ops, on tensors that claim the GPU."""
    if not _is_genuine(error) and _CPU_LACKS.search(_first_line(error)):
        skip(f"the simulated GPU runs torch's {op} on the CPU, which refuses it: {_gist(error)}")


def excuse(error: BaseException) -> str | None:
    """Why an error that ended a program is no fault of the program, if it only needed a real GPU."""
    # A check in Python sees the device that it asks for, so where one fails, it would on a GPU too.
    is_check = isinstance(error, AssertionError | ValueError | TypeError | LookupError)
    pattern = _LACKS_DRIVER if is_check else _WANTS_CUDA
    # Our streams, events, properties and driver have only the common attributes, and torch._C the host's.
    owners = (f"{__package__}.torch", f"{__package__}.triton")
    ours = isinstance(error, AttributeError) and (
        error.obj is sys.modules.get("torch._C", ...) or type(error.obj).__module__.startswith(owners)
    )
    if _is_genuine(error) or _COMPARES.search(_gist(error)) or not (ours or pattern.search(_gist(error))):
        return None
    place = f" (at {line})" if (line := user_line(error)) else ""
    return f"this needs real CUDA, and the GPU is simulated: {type(error).__name__}: {_gist(error)}{place}"
