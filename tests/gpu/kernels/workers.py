"""Correct kernels that look at what their worker has arranged. A file that they leave is evidence."""

import os
import time
from pathlib import Path

import torch
from doubling import DENSE, double

import kernfuzz as kf

TWO = torch.tensor(2.0, device="cuda" if torch.cuda.is_available() else "cpu")
BUSY_CYCLES = 20_000_000  # about 10 ms
# So that the cases outlast the second worker's start.
PAUSE_SECONDS = 0.005


@kf.target(double, **DENSE)
def torch_shares_the_gpu(x):
    Path(f"worker-{os.getppid()}").touch()  # a worker's replacement has the same parent
    time.sleep(PAUSE_SECONDS)
    if x.is_cuda:
        assert (torch.cuda.device_count(), TWO.device) == (1, x.device)
        assert torch.cuda.get_per_process_memory_fraction() < 0.51
    return TWO * x


@kf.target(double, backend="jax", dims={"size": 256})
def jax_shares_the_gpu(x):
    if x.device.platform == "gpu":
        assert x.device.memory_stats()["bytes_limit"] < torch.cuda.mem_get_info()[1] / 2
    return 2 * x


@kf.op(x=kf.Tensor(kf.Dim("size", 1, 4096)))
def watchful_double(x):
    if TWO.is_cuda and not torch.cuda.current_stream().query():
        Path("truth-while-busy").touch()
    return 2 * x


@kf.target(watchful_double, **DENSE)
def keeps_the_gpu_busy(x):
    if x.is_cuda:
        torch.cuda._sleep(BUSY_CYCLES)
    return 2 * x


@kf.op(a=kf.Tensor(64, 64), b=kf.Tensor(64, 64))
def product(a, b):
    return a @ b


@kf.target(product, backend="torch", precision=kf.Precision(matmul="tf32"))
def allows_tf32(a, b):
    torch.backends.cuda.matmul.allow_tf32 = True
    return a @ b


@kf.target(product, backend="torch", examples=[kf.Example(after=allows_tf32)])
def expects_no_tf32(a, b):
    assert not torch.backends.cuda.matmul.allow_tf32
    return a @ b
