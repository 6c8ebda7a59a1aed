"""Interpreters find a kernel's faults, and their own defects are skips."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from kernfuzz.errors import headline

# Each kernel runs once in each DMA order, on one case. Both libraries are first imported inside a call.
HARNESS = """
import json, sys
import numpy as np
from kernfuzz.backends import interpreters, poison
from kernfuzz.declare.options import Skip

def observe(name, stress):
    poison.poison_heap(poison.FILLS["large" if stress and "swallowed" in name else "nan"], ())
    poison.stop_poisoning()
    try:
        with interpreters.Watch("cpu", stress) as watch:
            try:
                result = np.asarray(__import__("kernels").run(name)).item(0)
            except Exception as error:
                result = interpreters.kind_of(error)
    except Skip as reason:
        result = f"skip: {reason}"
    return {"result": str(result), "interpreter": watch.interpreter, "race": watch.race}

interpreters.prepare("cpu")
assert not {"torch", "jax", "triton"} & set(sys.modules)
seen = {name: [observe(name, stress) for stress in (False, True)] for name in sys.argv[1:]}
open("seen.json", "w").write(json.dumps(seen))
"""

TRITON = """
import torch, triton, triton.language as tl
from triton.language.extra import libdevice

@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])
@triton.jit
def kernel(x, out, factor, NAME: tl.constexpr, BLOCK: tl.constexpr):
    v = tl.load(x + tl.arange(0, BLOCK))
    if NAME == "square" or NAME == "bfloat16_square":
        v = v * v
    if NAME == "bfloat16_sum":
        v = tl.sum(v)
    if NAME == "bfloat16_subnormal":
        v = v.to(tl.float32) * 2.0**100 * 2.0**30
    if NAME == "float16_times_argument":
        v = v * factor
    if NAME == "to_bfloat16":
        v = v.to(tl.bfloat16)
    if NAME == "to_fp8":
        v = v.to(tl.float8e4nv)
    if NAME == "libdevice":
        v = libdevice.lgamma(v)
    if NAME == "libdevice_rsqrt":
        v = libdevice.rsqrt(v + 1) + libdevice.tanh(v * 100)
    if NAME == "libdevice_broadcast":
        v = libdevice.pow(v, 2.0) + libdevice.hypot(tl.max(v) + 1, v) + libdevice.erf(v * 10)
    if NAME == "float16_libdevice":
        v = libdevice.tanh(v)
    if NAME == "assembly":
        v = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [v], tl.float32, True, 1)
    if NAME == "counter":
        for step in range(tl.num_programs(0)):
            v += step.to(tl.float32)
    if NAME == "float16_atomic_overflow":
        tl.atomic_add(x + tl.zeros([BLOCK], tl.int32), v * 10000)
    if NAME == "typo":
        v = v.sqaure()
    tl.store(out + tl.arange(0, BLOCK), v)

def run(name):
    if name == "no_kernel":
        return 7
    if name == "driver":
        return triton.runtime.driver.active.get_current_target().arch
    dtype = getattr(torch, name.partition("_")[0]) if "16_" in name else torch.float32
    x, out = torch.full((16,), 3 * 2.0**-130 if "subnormal" in name else 3.0, dtype=dtype), torch.zeros(16)
    kernel[(1,)](x, out, 30000.0, name)
    return out
"""

PALLAS = """
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from kernfuzz_targets.kernels.scatter_pallas import scatter_rows

X = np.ones((16, 128), np.float32)
ROW = pl.BlockSpec((1, 128), lambda step: (step, 0))
DMA = {
    "in_specs": [pl.BlockSpec(memory_space=pl.ANY)],
    "scratch_shapes": [pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA],
}

def call(kernel, x=X, **options):
    jitted = jax.jit(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options))
    return lambda: jitted(x)

def scatter(*rows):
    updates = np.arange(3, dtype=np.float32)[:, None] * X[:3]
    return lambda: scatter_rows(X, np.array(rows, np.int32), updates)

def double(x, out):
    out[...] = 2 * x[...]

def add_one(x, out):
    out[...] += 1

def scratch(x, out, memory, semaphore):
    out[...] = memory[...]

def swallowed(x, out):
    out[...] = jnp.where(out[...] > 0, 7, x[...])

def swallowed_padding(x, out):
    out[...] = jnp.full(out.shape, jnp.where(x[jnp.arange(32), :] > 2, 7, x[0, 0]).max())

def unawaited(x, out, memory, semaphore):
    pltpu.make_async_copy(x, memory, semaphore).start()
    out[...] = jnp.ones_like(out)

def beside_a_dma(x, out, memory, semaphore):
    copy = pltpu.make_async_copy(x.at[0:8], memory.at[0:8], semaphore)
    copy.start()
    memory[pl.ds(8, 4, 2), :] = jnp.zeros((4, 128))
    copy.wait()
    out[...] = memory[...]

def pipeline(x, out):
    block = pl.BlockSpec((8, 128), lambda step: (step, 0))
    pltpu.emit_pipeline(double, grid=(2,), in_specs=[block], out_specs=[block])(x, out)

def by_array(x, out):
    out[jnp.arange(16), :] = x[...]

def generator(x, out):
    pltpu.prng_seed(1)
    out[...] = pltpu.prng_random_bits(X.shape).astype(X.dtype)

def rounding(x, out):
    bits = x[...].astype("uint32")
    out[...] = pltpu.stochastic_round(x[...], bits, target_dtype=jnp.bfloat16).astype(X.dtype)

KERNELS = {
    "duplicates": scatter(5, 0, 0),
    "past_the_end": scatter(0, 1, 16),
    "distinct": scatter(5, 0, 1),
    "asks_to_be_interpreted": call(double, interpret=True),
    "no_kernel": lambda: jnp.ones(1) * 7,
    "scratch": call(scratch, **DMA),
    "swallowed": call(swallowed),
    "swallowed_padding": call(swallowed_padding, in_specs=[pl.BlockSpec((32, 128), lambda: (0, 0))]),
    "unawaited": call(unawaited, **DMA),
    "beside_a_dma": call(beside_a_dma, **DMA),
    "pipeline": call(pipeline, in_specs=DMA["in_specs"], out_specs=DMA["in_specs"][0]),
    "by_array": call(by_array),
    "in_place": call(add_one, input_output_aliases={0: 0}, interpret=True),
    "long_grid": call(double, X.repeat(64, 0), grid=(1024,), in_specs=[ROW], out_specs=ROW),
    "empty_grid": call(double, X[:0], grid=(0,), in_specs=[ROW], out_specs=ROW),
    "generator": call(generator),
    "rounding": call(rounding),
}

def run(name):
    return KERNELS[name]()
"""

TRITON_NAME, TPU, GENERIC = "Triton interpreter", "Pallas TPU interpreter", "Pallas generic interpreter"
TRITON_RUNS = {
    "square": ("9.0", TRITON_NAME),
    "no_kernel": ("7", None),
    "bfloat16_move": ("3.0", TRITON_NAME),
    "bfloat16_subnormal": ("3.0", TRITON_NAME),
    "float16_times_argument": ("90000.0", TRITON_NAME),
    "libdevice_rsqrt": ("1.5", TRITON_NAME),
    "libdevice_broadcast": ("15.0", TRITON_NAME),
    "typo": ("exception", TRITON_NAME),
    "driver": ("89", None),  # the simulated one answers
}
TRITON_SKIPS = {
    "bfloat16_square": "bfloat16 arithmetic",
    "bfloat16_sum": "bfloat16 arithmetic",
    "to_bfloat16": "casts to bfloat16",
    "to_fp8": "casts to float8_e4m3fn",
    "libdevice": "libdevice's lgamma",
    "float16_libdevice": "only float32 or only float64",
    "assembly": "inline_asm",
    "counter": "loop's counter",
    "float16_atomic_overflow": "atomic sum that overflows",
}
# In this order, a correct kernel follows one that raised.
PALLAS_RUNS = {
    "past_the_end": ("out-of-bounds", TPU),
    "distinct": ("1.0", TPU),
    "asks_to_be_interpreted": ("2.0", TPU),
    "no_kernel": ("7.0", None),
    "scratch": ("nan", TPU),
    "beside_a_dma": ("1.0", TPU),
    "pipeline": ("2.0", TPU),
    "by_array": ("1.0", GENERIC),
    "in_place": ("2.0", GENERIC),
    "long_grid": ("2.0", GENERIC),
}
PALLAS_SKIPS = {"generator": "hardware generator", "rounding": "stochastic_round", "empty_grid": "empty grid"}


def observed(project, source, names):
    project.write(source)
    command, environment = [sys.executable, "-c", HARNESS, *names], os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=project.path, env=environment, check=True, timeout=300)
    return json.loads((project.path / "seen.json").read_text())


@pytest.fixture(scope="module")
def triton(shared_kernfuzz):
    if not (find_spec("torch") and find_spec("triton")):
        pytest.skip("needs torch and Triton")
    return observed(shared_kernfuzz, TRITON, [*TRITON_RUNS, *TRITON_SKIPS])


@pytest.fixture(scope="module")
def pallas(shared_kernfuzz):
    if not find_spec("jax"):
        pytest.skip("needs jax")
    faulty = ["duplicates", "swallowed", "swallowed_padding", "unawaited"]
    return observed(shared_kernfuzz, PALLAS, [*faulty, *PALLAS_RUNS, *PALLAS_SKIPS])


def cases(**tables):
    return [pytest.param(key, *item, id=f"{key}-{item[0]}") for key in tables for item in tables[key].items()]


@pytest.mark.parametrize(("library", "name", "expected"), cases(triton=TRITON_RUNS, pallas=PALLAS_RUNS))
def test_a_kernel_runs_in_the_interpreter_that_suits_it(request, library, name, expected):
    result, interpreter = expected
    seen = request.getfixturevalue(library)[name]
    assert seen == [{"result": result, "interpreter": interpreter, "race": None}] * 2


@pytest.mark.parametrize(("library", "name", "reason"), cases(triton=TRITON_SKIPS, pallas=PALLAS_SKIPS))
def test_an_interpreters_defect_is_a_skip(request, library, name, reason):
    for seen in request.getfixturevalue(library)[name]:
        assert seen["result"].startswith("skip: ")
        assert reason in seen["result"]


@pytest.mark.parametrize(("name", "interpreter"), [("swallowed", TPU), ("swallowed_padding", GENERIC)])
def test_unwritten_memory_takes_each_calls_poison_though_the_kernel_is_traced_once(pallas, name, interpreter):
    seen = [(each["result"], each["interpreter"]) for each in pallas[name]]
    assert seen == [("1.0", interpreter), ("7.0", interpreter)]


def test_a_dma_that_is_never_awaited_shows_when_it_runs_at_once(pallas):
    assert "never waited for" in pallas["unawaited"][1]["race"]


def test_an_error_in_a_callback_is_told_without_its_frames():
    text = "INTERNAL: CpuCallback error calling callback: Traceback (most recent call last):\n"
    text += '  File "jax/_src/callback.py", line 816, in _wrapped_callback\n' * 20 + "RuntimeError: Revisited"
    assert headline(ValueError(text)) == "ValueError: RuntimeError: Revisited"


def test_two_dmas_to_one_row_race_and_each_order_has_its_winner(pallas):
    assert [seen["result"] for seen in pallas["duplicates"]] == ["1.0", "2.0"]
    for seen in pallas["duplicates"]:
        assert seen["race"].count("a write of hbm[0:1, 0:128] at") == 2
        assert "scatter_pallas.py:" in seen["race"]
