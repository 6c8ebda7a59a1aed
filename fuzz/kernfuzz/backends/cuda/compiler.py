"""From CUDA C++ to PTX and a cubin through NVRTC, which needs no GPU."""

import functools
import os
import re
from typing import Any

import attrs

from kernfuzz.backends.cuda import kept
from kernfuzz.declare.options import skip

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.([busf])(\d+)\s[^,\[]*(?:\[(\d+)\])?")

# From here on, instructions such as wgmma need the architecture's own variant, such as sm_90a. Its cubin
# runs on that architecture alone, which is the one that it is compiled for.
FIRST_WITH_VARIANT = 90
# What messages call the source.
FILE = "kernel.cu"


class CudaCompileError(Exception):
    """NVRTC rejected a source. The message is the compiler's."""


@attrs.frozen
class Parameter:
    kind: str  # PTX's letter: u or s for an integer or a pointer, f for a float, b for untyped bits
    size: int  # in bytes


@attrs.frozen
class Compiled:
    ptx: str
    cubin: bytes  # empty for a virtual architecture
    symbol: str
    parameters: tuple[Parameter, ...]


@functools.cache
def has_nvrtc() -> bool:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):  # the bindings load the library at their first call
        return False
    return True


def unwrap(result: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings return a status, and then the value if there is one."""
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"CUDA error: {status.name}")
    return values[0] if values else None


def _include_options() -> list[str]:
    """Where cuda_fp16.h and its kin are. A source that includes nothing compiles without them."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError:
        return []
    folders = [find_nvidia_header_directory(library) for library in ("cudart", "cccl")]
    # Last, a toolkit: the wheels that torch brings have mma.h, but not the crt/mma.h that it includes.
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    folders.append(os.path.join(toolkit, "include"))
    return [f"--include-path={folder}" for folder in folders if folder and os.path.isdir(folder)]


def _variant(architecture: str) -> str:
    number = architecture.removeprefix("sm_")
    return f"{architecture}a" if number.isdecimal() and int(number) >= FIRST_WITH_VARIANT else architecture


def _fetch(program: Any, size_of: Any, read: Any) -> bytes:
    content = bytes(unwrap(size_of(program)))  # the bindings fill it in place
    if len(content) > 1:  # shorter bytes objects are shared by the whole interpreter
        unwrap(read(program, content))
    return content


def _parameters(ptx: str, symbol: str) -> tuple[Parameter, ...]:
    entry = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)", ptx)
    if entry is None:
        raise CudaCompileError(f"{symbol} is not a __global__ function")
    return tuple(
        Parameter(kind, int(bits) // 8 * int(count or 1))
        for kind, bits, count in _PARAMETER.findall(entry[1])
    )


def _compiled(source: str, name: str, architecture: str, options: list[str]) -> list[bytes]:
    """The PTX, the cubin and the symbol."""
    from cuda.bindings import nvrtc

    program = unwrap(nvrtc.nvrtcCreateProgram(source.encode(), FILE.encode(), 0, [], []))
    try:
        unwrap(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            skip(f"the installed NVRTC does not compile for {architecture}")
        if int(status) != 0:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CudaCompileError(log.decode(errors="replace").strip("\0\n ") or status.name)
        symbol = unwrap(nvrtc.nvrtcGetLoweredName(program, name.encode()))
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return [ptx, cubin, symbol]


@functools.cache
def compile_source(source: str, name: str, architecture: str) -> Compiled:
    """Compile the `__global__` function `name` for an architecture such as "sm_90" or "compute_89"."""
    if not has_nvrtc():
        skip("NVRTC is not installed: pip install 'kernfuzz[cuda]'")
    from cuda.bindings import nvrtc

    options = [
        f"--gpu-architecture={_variant(architecture)}",
        "--std=c++17",
        "-lineinfo",
        *_include_options(),
    ]
    folders = [option.partition("=")[2] for option in _include_options()]
    path = kept.path_of(source, folders, (name, options, nvrtc.nvrtcVersion()[1:]))
    if not (parts := path and kept.read(path)):
        parts = _compiled(source, name, architecture, options)
        if path:
            kept.write(path, parts)
    ptx, symbol = parts[0].decode(errors="replace").rstrip("\0"), parts[2].decode()
    return Compiled(ptx, parts[1], symbol, _parameters(ptx, symbol))
