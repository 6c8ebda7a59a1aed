"""A torch extension that is built inside its first call, and launches through the CUDA runtime."""

import ctypes
import functools
from pathlib import Path

import torch
from doubling import DENSE, double

import kernfuzz as kf

ON_CUDA = DENSE | {"requires": "cuda"}
PAUSE_CYCLES = 20_000_000  # about 10 ms


@functools.cache
def library():
    from torch.utils import cpp_extension

    source = Path(__file__).resolve().with_suffix(".cu")
    built = ctypes.CDLL(cpp_extension.load("kernfuzz_twice", [str(source)], is_python_module=False))
    address, number = ctypes.c_void_p, ctypes.c_int
    built.launch.argtypes = [address, address, number, number, ctypes.c_longlong, address]
    return built


def launch(x, *, threads=128, pause=0, stream=None):
    out, stream = torch.empty_like(x), stream or torch.cuda.current_stream()
    library().launch(x.data_ptr(), out.data_ptr(), len(x), threads, pause, stream.cuda_stream)
    return out


def on_the_default_stream(x):
    return launch(x, pause=PAUSE_CYCLES, stream=torch.cuda.default_stream())


@kf.target(double, **ON_CUDA)
def on_the_current_stream(x):
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        Path("saw-a-side-stream").touch()
    return launch(x, pause=PAUSE_CYCLES)


@kf.target(double, **ON_CUDA)
def faulty_block_size(x):
    return launch(x, threads=len(x))


kf.target(double, name="faulty_default_stream", **ON_CUDA)(on_the_default_stream)
