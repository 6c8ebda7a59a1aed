"""What an H100's tensor cores and fast sines lose passes, and little more does."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles import round_to

hopper = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "gpu/kernels/hopper.py")))
FP8, RANDOM = "float8_e4m3fn", np.random.default_rng(0)
LONG = [round_to(abs(RANDOM.normal(size=shape)), FP8) for shape in ((3, 4096), (4096, 3))]


def truncated(x):
    return (x.view(np.uint32) & 0xFFFFE000).view(np.float32)


def row_and_column(a, b, dtype):
    return round_to([a], dtype), round_to([b], dtype).T.copy()


# With the results of an H100.
MEASURED = {
    "subnormal operand": (row_and_column([1.144e-05, 7e-07], [-5.436e-05, 55], "float16"), 3.93385e-05),
    "fp8 sums": (row_and_column([320, 0.46875], [2, 3], FP8), 641.375),
    "split product": (row_and_column([2280.9705], [2100.6472], "float32"), 4791512.5),
}


def modelled(a, b):
    return hopper.split(a, b) if a.dtype == np.float32 else hopper.product(a, b, a.dtype.name)


@pytest.mark.parametrize("name", MEASURED)
def test_a_measured_loss_is_allowed_by_name_and_a_larger_one_is_not(expect, name):
    operands, measured = MEASURED[name]
    got, expected = modelled(*operands), expect(np.matmul, *operands)
    assert got.item() == pytest.approx(measured, rel=1e-6 if got < 1 else 0)
    comparison = oracles.compare(got, expected)
    assert (comparison.failed, comparison.allowances) == (False, (name,))
    assert oracles.compare((got + 40 * (got - expected.value)).astype(np.float32), expected).failed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", FP8, "float8_e5m2"])
@pytest.mark.parametrize("length", [2, 33, 700])
def test_products_over_a_wide_range_pass(expect, passes, dtype, length):
    random = np.random.default_rng(length)
    for least in (0, -9, -22):
        a, b = random.normal(size=(2, 8, length)) * np.exp2(random.integers(least, 5, (2, 8, length)))
        a, b = round_to(a if least else abs(a), dtype), round_to(b.T if least else abs(b.T), dtype)
        got = hopper.promoted(a, b, dtype, 128) if "float8" in dtype else modelled(a, b)
        assert passes(got, expect(np.matmul, a, b))


def test_fp8_sums_that_are_never_promoted_must_be_declared(expect, passes):
    got = hopper.product(*LONG, FP8)
    assert not passes(got, expect(np.matmul, *LONG))
    assert passes(got, expect(np.matmul, *LONG, accumulate=oracles.Format(8, 13)))


def test_fp8_operands_are_known_behind_their_scales_and_wide_ones_get_no_such_room(expect, passes):
    (a, b), scale = (LONG[0][:, :128], LONG[1][:128]), np.float32([[0.3], [7], [1e-3]])
    got = hopper.product(a, b, FP8) * scale
    assert passes(got, expect(lambda a, b, scale: (a * scale) @ b, a, b, scale))
    assert passes(got, expect(lambda a, b, scale: oracles.cast(a, FP8) @ b * scale, a.astype("f"), b, scale))
    assert not passes(got, expect(lambda a, b, scale: (a * scale) @ b, a.astype("f"), b, scale))


@pytest.mark.parametrize(
    ("function", "angle", "measured"), [(np.sin, 100, -0.506373), (np.cos, -96, -0.180424)]
)
def test_a_fast_sine_of_an_input_passes(expect, passes, function, angle, measured):
    expected = expect(function, [angle])
    assert passes([measured], expected)
    assert not passes([measured + 5 * (measured - function(angle))], expected)


def test_a_fast_sine_has_an_absolute_error_but_none_counts_turns_in_float64(expect, passes):
    assert passes([np.sin(0.01) + 5.5 * 2**-24], expect(np.sin, [0.01]))
    assert not passes([np.sin(0.01) + 8 * 2**-24], expect(np.sin, [0.01]))
    assert not passes([np.sin(1e6) + 1e-10], expect(np.sin, [1e6], dtype="float64"), "float64")


def test_truncation_may_part_keys_that_round_alike():
    def attention(q, k, v):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    def compare(offset, kernel):
        k = round_to(offset + np.array([[1, 1, 1, 1], [-1, 3, 1, 1]]) / 64, "float32")
        inputs = {"q": np.ones((8, 4), "float32"), "k": k, "v": np.float32([[8, 8], [0, 0]])}
        precision = oracles.Precision(matmul="tf32")
        expected = oracles.evaluate(attention, inputs, dtype="float32", precision=precision).outputs["out"]
        return oracles.compare(attention(inputs["q"], kernel(k), inputs["v"]), expected)

    assert not compare(26624, truncated).failed
    assert compare(2, lambda k: k * np.float32([[1], [1.1]])).failed


CAPS = {
    "tanh": np.tanh,
    "clip": lambda s: np.clip(s, -1, 1),
    "sigmoid": lambda s: 4 / (1 + np.exp(-s)),
    "softsign": lambda s: s / (1 + abs(s)),
}


@pytest.mark.parametrize("cap", CAPS.values(), ids=CAPS)
def test_scores_that_a_cap_saturates_in_every_rerun_may_differ_in_a_kernel(cap):
    """The queries' roundings cancel in a kernel. In the reruns they push both scores to one end."""

    def attention(q, k, v):
        scores = 50 * cap(q @ k.T / 50)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    def compare(offset, kernel, seed):
        random = np.random.default_rng(seed)
        q = np.repeat(random.uniform(0.1, 0.2, (2, 64)), 2, axis=1) * np.tile([1, -1], 64)
        k = offset + 1 / 8 - np.eye(2, 128) / 4
        inputs = {"q": np.float32(q), "k": np.float32(k), "v": np.float32([[2] * 4, [1] * 4])}
        precision = oracles.Precision(matmul="tf32")
        expected = oracles.evaluate(attention, inputs, dtype="float32", precision=precision).outputs["out"]
        return oracles.compare(attention(truncated(inputs["q"]), kernel(inputs["k"]), inputs["v"]), expected)

    for seed in range(20):
        assert not compare(3 * 2**19, truncated, seed).failed
        assert compare(0, lambda k: k + np.eye(2, 128) * [[0], [4]], seed).failed
