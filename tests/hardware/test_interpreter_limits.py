"""An interpreter says that it ran, and what it cannot show."""

import pytest

TRITON = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def kernel(x, STEP: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    square = tl.load(x + i[:, None] + i[None, :])
    if STEP == "undefined lanes":
        tl.load(x + i, mask=i < 3)
    if STEP == "defined lanes":
        tl.load(x + i, mask=i < 3, other=0.0)
    if STEP == "tf32" or STEP == "ieee":
        tl.dot(square, square, input_precision=STEP)

for step in ("defined lanes", "undefined lanes", "tf32", "ieee", "no launch"):
    with kernel_call() as watch:
        if step != "no launch":
            kernel[(1,)](torch.ones(64), step)
    tuned = [[t.kernel, t.configuration.split(",")[0], t.choices] for t in watch.tuned]
    seen[step] = {"limits": sorted(limit.partition(":")[0] for limit in watch.limits), "tuned": tuned}
"""
PALLAS = """
import jax, numpy as np
from jax._src import compiler
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

def body(x, out):
    out[...] = x[...] + 1

def program(interpret):
    shape = jax.ShapeDtypeStruct((8, 128), np.float32)
    return jax.jit(pl.pallas_call(body, out_shape=shape, interpret=interpret))

def record(name, device, function):
    with kernel_call(device) as watch:
        function(np.ones((8, 128), np.float32))
    seen[name] = [watch.interpreter, *sorted(limit.partition(":")[0] for limit in watch.limits)]

generic = program(True)
record("generic", "cuda:0", generic)
record("generic again", "cuda:0", generic)
record("tpu", "tpu:0", program(pltpu.InterpretParams()))
record("compiled", "tpu:0", jax.export.export(program(False), platforms=["tpu"]))
record("host", "cpu", program(False))

phases = seen["phases"] = []
backend_compile = compiler.backend_compile_and_load
compiler.backend_compile_and_load = lambda *a, **k: phases.append(phase()) or backend_compile(*a, **k)
double = jax.jit(lambda x: phases.append(phase()) or 2 * x)
with kernel_call():
    double(1.0), double(2.0)
    phases.append(phase())
"""
RACES, COMPILED = "races between programs or their threads", "the kernel as compiled for a device"


@pytest.fixture(scope="module")
def triton(observe):
    pytest.importorskip("triton")
    return observe(TRITON)


@pytest.fixture(scope="module")
def pallas(observe):
    pytest.importorskip("jax")
    return observe(PALLAS)


def test_tritons_interpreter_names_only_the_limits_that_the_kernel_meets(triton):
    assert triton["no launch"] == {"limits": [], "tuned": []}
    assert triton["defined lanes"]["limits"] == triton["ieee"]["limits"] == [RACES]
    assert triton["undefined lanes"]["limits"] == [RACES, "the use of masked lanes that have no `other`"]
    assert triton["tf32"]["limits"] == [RACES, "the rounding of tl.dot to tf32"]


def test_tritons_interpreter_records_its_first_configuration(triton):
    assert triton["ieee"]["tuned"] == [["kernel", "BLOCK=16", 2]]


def test_pallas_interpreted_on_a_device_is_not_that_devices_pass(pallas):
    generic = ["Pallas generic interpreter", "races, and accesses out of bounds", COMPILED]
    assert pallas["generic"] == pallas["generic again"] == generic
    assert pallas["tpu"] == pallas["host"] == ["Pallas TPU interpreter", COMPILED]
    assert pallas["compiled"] == [None]


def test_jax_compiles_off_the_kernels_clock_and_traces_on_it(pallas):
    assert pallas["phases"] == ["KERNEL", "BUILD", "KERNEL"]
