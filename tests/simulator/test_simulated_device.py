"""`--device sim`, and the targets that get it by `requires="cuda"`."""

import os

import pytest

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
SHARED = """
import torch
import triton
import triton.language as tl

SAW_CUDA = torch.cuda.is_available()

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 8)))
def double(x):
    return 2 * x

@triton.jit
def scale(x, out, factor):
    tl.store(out + tl.program_id(0), factor * tl.load(x + tl.program_id(0)))

def launch(x, factor=2.0):
    assert x.is_cuda and SAW_CUDA
    out = torch.empty(len(x), device="cuda")
    scale[(len(x),)](x.contiguous(), out, factor)
    return out

"""
TARGETS = """
from shared import *

class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: launch(x))
    backward = staticmethod(lambda context, gradient: launch(gradient))

def on_the_host(x):
    assert not (x.is_cuda or SAW_CUDA or torch.cuda.is_available())
    return 2 * x

def extension(x):
    raise RuntimeError("Expected x.is_cuda() to be true")

def cuda_kernel(x):
    source = "__global__ void f(float* x) { x[blockIdx.x] *= 2; }"
    kf.CudaKernel(source, "f").launch(len(x), 1, out := x.contiguous().clone())
    return out

def cuda(name, kernel, **options):
    kf.target(double, backend="torch", dtypes=["float32"], name=name, requires="cuda", **options)(kernel)

kf.target(double, backend="torch", dtypes=["float32"])(on_the_host)
cuda("right", lambda x: Double.apply(x), grads="x")
cuda("wrong", lambda x: launch(x, 3.0))
cuda("stock", lambda x: 2 * x)
cuda("wrong_stock", lambda x: 3 * x)
cuda("lacking", lambda x: launch(x) + torch.fft.rfft(x.half()).sum())
cuda("extension", extension)
cuda("cuda_kernel", cuda_kernel)
"""
ASKS_ON_IMPORT = """
from shared import *

assert torch.cuda.get_device_capability() >= (8, 0)
kf.target(double, backend="torch", dtypes=["float32"], name="asks", requires="cuda")(lambda x: launch(x))
kf.target(double, backend="torch", dtypes=["float32"], name="undeclared")(lambda x: launch(x))
"""


@pytest.fixture(scope="module")
def project(shared_kernfuzz):
    shared_kernfuzz.write(SHARED, "shared.py")
    shared_kernfuzz.write(TARGETS)
    shared_kernfuzz.write(ASKS_ON_IMPORT, "asks.py")
    return shared_kernfuzz


@pytest.fixture(scope="module")
def unasked(project):
    flags = ["--cases", 6, "--max-findings", 1, "--engine", "sampler"]
    return project("run", "kernels.py", "asks.py", *flags, env=NO_GPU)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("right", "simulated GPU"),
        ("asks", "simulated GPU"),
        ("cuda_kernel", "simulated GPU"),
        ("on_the_host", "cpu"),
    ],
)
def test_only_targets_that_require_cuda_see_it(unasked, name, where):
    target = unasked.target(name)
    assert (target["status"], list(target["where"])) == ("passed", [where]), unasked.output


def test_a_wrong_kernel_is_found_there(unasked):
    finding = unasked.finding("wrong")
    assert (finding["kind"], finding["where"]) == ("mismatch", "simulated GPU")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stock", "only torch's CPU code ran"),
        ("wrong_stock", "only torch's CPU code ran"),
        ("lacking", "fft_rfft on the CPU"),
        ("extension", "needs real CUDA"),
        ("extension", ".py:"),
    ],
)
def test_what_the_simulator_did_not_run_is_skipped(unasked, name, words):
    target = unasked.target(name)
    assert (target["status"], target["where"]) == ("skipped", {}) and words in target["reason"], (
        unasked.output
    )


def test_a_target_whose_module_needs_the_device_is_told_how_to_get_it(unasked):
    assert "--device sim" in unasked.target("undeclared")["error"]


def test_asking_for_it(project):
    project.write(
        "from shared import *\nkf.target(double, backend='torch', name='plain')(lambda x: 2 * x.cuda())\n"
        "kf.target(double, backend='numpy', name='host')(lambda x: 2 * x)",
        "plain.py",
    )
    result = project("run", "asks.py::undeclared", "plain.py", "--device", "sim", "--cases", 4)
    assert result.code == 0, result.output
    where = {target["name"]: list(target["where"]) for target in result.json["targets"]}
    assert where == {"undeclared": ["simulated GPU"], "plain": ["cpu"], "host": ["cpu"]}


def test_asking_for_cuda_never_falls_back(project):
    result = project("run", "kernels.py::right", "--device", "cuda", env=NO_GPU)
    assert result.code == 2 and "no cuda device" in result.target("right")["reason"]
