"""A running sum in 16 bits is found soon, and looking for it stays cheap."""

import hashlib
import itertools
import math
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.campaign.supply import Supply
from kernfuzz.data.recipe import Call
from kernfuzz.generate.long_sums import MOST_EFFORT, LongSums
from kernfuzz.generate.profile import space_of
from kernfuzz.generate.sampler import Step
from kernfuzz.patterns.values import make_values

KERNELS = """
ROWS, LONG = kf.Dim("rows", 1, 32), kf.Dim("long", 1, 2048)
DTYPES = ["float32", "bfloat16"]
OPERANDS = kf.Precision(compute="float32", matmul={"bfloat16": "bfloat16"})

def twins(op, kernel, **options):
    for name, kept in (("wide", np.float32), ("narrow", None)):
        def run(kept=kept, **inputs):
            dtype = next(iter(inputs.values())).dtype
            def total(part, length):
                sum = np.float32(0)
                for start in range(0, length, 32):
                    sum = (sum + part(slice(start, start + 32))).astype(kept or dtype).astype(np.float32)
                return sum
            return kernel(total, *(x.astype(np.float32) for x in inputs.values())).astype(dtype)
        kf.target(op, backend="numpy", name=f"{op.name}_{name}", dtypes=DTYPES, **options)(run)

def weights(q, k):
    scores = q @ k.T / 4
    return np.exp(scores - scores.max(-1, keepdims=True))

@kf.op(q=kf.Tensor(ROWS, 16), k=kf.Tensor(LONG, 16), v=kf.Tensor(LONG, 16))
def attention(q, k, v):
    return weights(q, k) / weights(q, k).sum(-1, keepdims=True) @ v

def tiled_attention(total, q, k, v):
    p = weights(q, k)
    return total(lambda at: p[:, at] @ v[at], len(v)) / p.sum(-1, keepdims=True)

@kf.op(x=kf.Tensor(ROWS, LONG))
def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

def tiled_norm(total, x):
    squares = total(lambda at: (x[:, at] ** 2).sum(-1, keepdims=True), x.shape[1])
    return x / np.sqrt(squares / x.shape[1] + np.float32(1e-5))

twins(attention, tiled_attention, precision=OPERANDS)
twins(normed, tiled_norm)

@kf.op(x=kf.Tensor(4, 2048))
def fixed(x):
    return x.sum(-1)

twins(fixed, lambda total, x: total(lambda at: x[:, at].sum(-1), 2048))

@kf.op(x=kf.Tensor(2, LONG), w=kf.Tensor(LONG, 2))
def projected(x, w):
    return np.tanh(x) @ w

@kf.target(projected, backend="numpy", dtypes=["bfloat16"], precision=kf.Precision(compute="float32"))
def rounds_long_operands(x, w):
    y = np.tanh(x.astype(np.float32))
    y = y.astype(x.dtype).astype(np.float32) if len(w) >= 256 else y
    return (y @ w.astype(np.float32)).astype(x.dtype)

@kf.op(x=kf.Tensor(LONG, low=1, high=2))
def copied(x):
    return x

TOLERANT, FIRST = {"out": kf.Output(rtol=0, atol=1e-3)}, [kf.Example(dims={"long": 17})]

@kf.target(copied, backend="numpy", outputs=TOLERANT, examples=FIRST)
def two_faults(x):
    return x + np.float32(1.5e-3 * (len(x) > 16) + (len(x) > 64))
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 300, "--max-findings", 1)


@pytest.mark.parametrize("op", ["attention", "normed"])
def test_a_sum_that_is_rounded_after_each_tile_is_found_and_named(run, op):
    shown = run.output.partition(run.finding(f"{op}_narrow")["id"])[2].partition("replay:")[0]
    assert "a kernel that rounds partial sums to bfloat16 can be this far off" in shown
    assert run.target(f"{op}_wide")["status"] == "passed"


@pytest.mark.parametrize("op", ["attention", "normed"])
def test_the_shrunk_case_is_not_at_the_edge_of_its_budget(run, op):
    message = run.finding(f"{op}_narrow")["message"]
    got, truth, budget = (
        float(message.split(mark)[1].split()[0].strip(",")) for mark in ("= ", "truth", "±")
    )
    assert abs(got - truth) > 1.5 * budget


def test_a_fixed_axis_is_long_too(run):
    assert (run.finding("fixed_narrow")["kind"], run.target("fixed_wide")["status"]) == ("mismatch", "passed")


def test_operands_that_are_rounded_only_in_long_cases_are_not_taken_for_a_sum(run):
    shown = run.output.partition(run.finding("rounds_long_operands")["id"])[2].partition("replay:")[0]
    assert "rounds a product's operands" in shown


def test_a_marginal_failure_does_not_grow_into_another_fault(run):
    assert "  x [17]\n" in run.output.partition(run.finding("two_faults")["id"])[2].partition("replay:")[0]


def sums_of(dtypes=("float32", "bfloat16"), **tensor):
    rows, long = kf.Dim("rows", 1, 20), kf.Dim("long", 1, 4000)
    op = kf.op(x=kf.Tensor(rows, long, **tensor), bias=kf.Tensor(rows))(lambda x, bias: x.sum(-1) + bias)
    target = kf.target(op, backend="numpy", name="kernel", dtypes=dtypes)(op.truth.function)
    return LongSums(space_of(target), random.Random(0))


def test_the_long_dim_is_dealt_in_the_narrow_dtype_to_the_input_that_has_it():
    dealt = sums_of().deal()
    assert {(each.dtype, each.dims["long"], each.arrays["x"].pattern) for each in dealt} == {
        ("bfloat16", 4000, "absorbed")
    }
    assert sums_of(["float32"]).deal() == sums_of(values=["normal"]).deal() == []


@pytest.mark.parametrize(
    ("long", "length"),
    [(kf.Dim("n", 64, 4096, multiple_of=64), 1024), (kf.Dim("n", 32, 4096), 1024), (512, 512)],
)
def test_other_dims_give_way_to_a_long_axis_of_any_kind(long, length):
    op = kf.op(x=kf.Tensor(kf.Dim("b", 0, 16), kf.Dim("h", 1, 16), long, 64))(lambda x: x.sum(2))
    target = kf.target(op, backend="numpy", name="kernel", dtypes=["bfloat16"])(op.truth.function)
    dealt = LongSums(space_of(target), random.Random(0)).deal()
    assert {(each.dims["b"], each.dims.get("n", long)) for each in dealt} == {(1, length)}


def test_a_dim_whose_truth_is_slow_is_dealt_shorter_until_it_is_too_short():
    sums, lengths = sums_of(), []
    for effort in (MOST_EFFORT, 4 * MOST_EFFORT, math.inf, math.inf):
        lengths.append((recipe := sums.deal()[0]).dims["long"])
        sums.learn(recipe, effort)
    assert (lengths, sums.deal()) == ([4000, 4000, 1000, 125], [])


def test_one_whose_truth_is_slow_does_not_wait_for_later():
    calls = SimpleNamespace(lock=threading.RLock(), tally=SimpleNamespace(cases=0), worth_running=bool)
    steps = (Step(Call("t", number), spare=number == 0) for number in itertools.count())
    supply = Supply(calls, steps, SimpleNamespace(applied=iter), list, math.inf, shared=False)
    supply.half_time = True
    supply.put_off(taken := supply.take())
    assert [step.call.can_wait for step in taken] == [True]
    assert [(step.call.case, step.call.can_wait) for step in supply.take()] == [(1, False)]


def test_the_pattern_expands_to_the_bytes_that_it_always_did():
    digest = hashlib.sha256()
    for seed, shape, dtype in itertools.product(range(12), [(7, 300), (70, 3), ()], ["float16", "bfloat16"]):
        digest.update(np.asarray(make_values(shape, dtype, "absorbed", seed)).tobytes())
    assert digest.hexdigest()[:16] == "5af490a1e16b37e7"
