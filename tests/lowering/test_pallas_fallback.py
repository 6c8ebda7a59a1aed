"""What jax's TPU interpreter cannot take is not the kernel's fault, and what it checks still is."""

import pytest

pytest.importorskip("jax")

KERNELS = """
import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

double = kf.op(x=kf.Tensor(5, 128))(lambda x: 2 * x)
BLOCK, ANY = pl.BlockSpec((8, 128), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)

def body(x, out):
    out[...] = 2 * x[...]

def call(body, x, given=BLOCK, taken=BLOCK):
    return pl.pallas_call(body, jax.typeof(x), grid=(1,), in_specs=[given], out_specs=taken)(x)

def reshaping(x, out):
    out[...] = 2 * x.reshape(1, 8, 128)[0]

def behind_a_halo(x, out):
    out[...] = 2 * x[8:]

def piping(x, out):
    pltpu.emit_pipeline(body, grid=(1,), in_specs=[BLOCK], out_specs=[BLOCK])(x, out)

HALO = pl.BlockSpec((pl.Element(16, (8, 3)), pl.Element(128)), lambda i: (0, 0))
for name, kernel in {
    "in_a_branch": lambda x: jax.vmap(lambda p: jax.lax.cond(p, lambda: call(body, x), lambda: x))(ONE)[0],
    "plain": lambda x: call(body, x),
    "reshaped": lambda x: call(reshaping, x),
    "halo": lambda x: call(behind_a_halo, x, HALO),
    "ragged_pipeline": lambda x: call(piping, x, ANY, ANY),
    "raises_once": lambda x: call(body, x) if SEEN else (call(body, x), SEEN.append(1), {}["first"]),
    "loads_from_hbm": lambda x: call(body, x, ANY, ANY),
}.items():
    kf.target(double, backend="jax", name=name)(jax.jit(kernel))
ONE, SEEN = np.array([True]), []
"""
TPU, GENERIC = "Pallas TPU interpreter", "Pallas generic interpreter"


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    flags = ("--cases", 3, "--workers", 1, "--max-findings", 1, "--engine", "sampler")
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), *flags)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *{
            "in_a_branch": GENERIC,
            "plain": TPU,
            "reshaped": GENERIC,
            "halo": GENERIC,
            "ragged_pipeline": TPU,
        }.items()
    ],
)
def test_a_correct_kernel_passes_in_the_interpreter_that_can_run_it(run, name, where):
    assert (run.target(name)["status"], list(run.target(name)["where"])) == ("passed", [where]), run.output


@pytest.mark.parametrize(("name", "words"), [("raises_once", "KeyError"), ("loads_from_hbm", "ANY")])
def test_the_kernels_own_error_is_still_a_finding(run, name, words):
    assert words in run.finding(name)["message"]
