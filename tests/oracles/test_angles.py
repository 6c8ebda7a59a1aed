"""An angle made from integers and float32 inputs is not rounded to 16 bits."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles import round_to

RANDOM = np.random.default_rng(0)
POSITIONS = RANDOM.integers(0, 4096, 32)
FREQUENCIES = (10_000 ** -np.linspace(0, 1, 16)).astype(np.float32)
X = round_to(RANDOM.normal(size=(32, 16)), "bfloat16")
ANGLES = POSITIONS.astype(np.float32)[:, None] * FREQUENCIES
SPELLINGS = {
    "broadcast": lambda x, p, f: x * np.cos(p[:, None] * f),
    "outer": lambda x, p, f: x * np.cos(np.outer(p, f)),
    "product of one term": lambda x, p, f: x * np.cos(p[:, None].astype(np.float32) @ f[None]),
    "joined": lambda x, p, f: x * np.cos(np.concatenate([np.outer(p, f)] * 2, -1))[:, 16:],
    "complex": lambda x, p, f: x * np.exp(1j * np.outer(p, f)).real,
}
PRECISIONS = [{}, {"compute": "float32", "matmul": "bfloat16"}]


def narrow(array):
    return round_to(array, "bfloat16").astype(np.float32)


def turned(angles):
    return X.astype(np.float32) * np.cos(angles)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rounded_positions_or_angles_fail_and_float32_ones_pass(expect, passes, spelling, precision):
    expected = expect(SPELLINGS[spelling], X, POSITIONS, FREQUENCIES, dtype="bfloat16", **precision)
    assert passes(turned(ANGLES), expected, "bfloat16")
    assert not passes(turned(narrow(ANGLES)), expected, "bfloat16")
    assert not passes(turned(narrow(POSITIONS)[:, None] * FREQUENCIES), expected, "bfloat16")


def test_an_input_of_angles_may_be_rounded_once_it_is_reduced(expect, passes):
    expected = expect(lambda x, angles: x * np.cos(angles), X, ANGLES, dtype="bfloat16")
    reduced = (ANGLES.astype(np.float64) + np.pi) % (2 * np.pi) - np.pi
    assert passes(turned(narrow(reduced)), expected, "bfloat16")
    assert not passes(turned(narrow(ANGLES)), expected, "bfloat16")


@pytest.mark.parametrize(
    ("truth", "frequencies", "precision"),
    [
        (lambda x, p, f: x * np.cos(np.outer(p, f).astype("bfloat16")), FREQUENCIES, {}),
        (SPELLINGS["outer"], round_to(FREQUENCIES, "bfloat16"), {}),
        (SPELLINGS["outer"], FREQUENCIES, {"compute": "bfloat16"}),
    ],
    ids=["the truth casts it", "from a 16-bit input", "declared"],
)
def test_an_angle_that_may_be_in_16_bits_may_be_rounded(expect, passes, truth, frequencies, precision):
    expected = expect(truth, X, POSITIONS, frequencies, dtype="bfloat16", **precision)
    angles = narrow(POSITIONS)[:, None] * frequencies.astype(np.float32)
    assert passes(
        turned(narrow(narrow(ANGLES) if frequencies is FREQUENCIES else angles)), expected, "bfloat16"
    )


def test_random_features_may_come_from_a_matrix_unit(expect, passes):
    x, w = (RANDOM.normal(size=shape).astype(np.float32) * 8 for shape in ((8, 16), (16, 8)))
    expected = expect(lambda x, w: np.cos(x @ w), x, w, matmul="bfloat16")
    assert passes(np.cos(narrow(x) @ narrow(w)), expected)


def test_a_frequency_keeps_its_gradient(passes):
    inputs = {"x": X, "p": POSITIONS, "f": FREQUENCIES}
    evaluation = oracles.evaluate(SPELLINGS["outer"], inputs, dtype="bfloat16", wrt=["f"])
    expected = evaluation.gradients({"out": np.ones(X.shape, X.dtype)})["f"]

    def gradient(angles):
        return -(X.astype(np.float32) * np.sin(angles) * POSITIONS[:, None]).sum(0)

    assert passes(gradient(ANGLES), expected)
    assert not passes(gradient(narrow(ANGLES)), expected)


@pytest.mark.parametrize("scale", [1e8, 1e12])
def test_an_angle_whose_float32_error_is_many_turns_may_have_any_sine(expect, passes, scale):
    """One element at a time, so that no neighbour's spread stands in for its own."""
    for position in POSITIONS:
        frequency = FREQUENCIES[1:2] * np.float32(scale)
        expected = expect(SPELLINGS["outer"], [[1.0]], position[None], frequency, dtype="bfloat16")
        assert passes(np.cos(np.float32(position) * frequency), expected, "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_computed_angle_may_be_counted_in_turns(expect, passes, dtype):
    positions, frequencies = np.arange(4096), np.float32([1129.8925, 443.23386, 820.3688, 1024.887])
    expected = expect(lambda p, f: np.cos(np.outer(p, f)), positions, frequencies, dtype=dtype)

    def in_turns(per_turn):
        turns = np.float32(positions)[:, None] * (frequencies / np.float32(per_turn))
        return np.cos((turns - np.round(turns)) * np.float32(2 * np.pi))

    assert passes(in_turns(2 * np.pi), expected, dtype)
    assert not passes(in_turns(6.2832), expected, dtype)


def blended(frequencies):
    """Llama 3's scaling, which triples a frequency's relative error in its middle band."""
    share = np.clip((frequencies * frequencies.dtype.type(4096 / np.pi) - 1) / 3, 0, 1)
    return frequencies * (0.125 + 0.875 * share)


@pytest.mark.parametrize("scaled", [np.asarray, blended])
@pytest.mark.parametrize("held", ["made", "made with the positions", "ready in float32"])
def test_a_kernel_may_make_its_frequencies_by_exp(expect, passes, held, scaled):
    positions, base = np.arange(0, 131_072, 2571), np.float32(500_000)
    for width in range(4, 260, 18):
        table = scaled(float(base) ** (-np.arange(0, width, 2) / width))
        table = np.float32(table) if held == "ready in float32" else table

        def truth(p, table=table):
            return np.sin((positions if held == "made with the positions" else p)[:, None] * table)

        exponents = -np.log(base) * np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        made = scaled(np.exp2(exponents * np.float32(np.log2(np.e))))
        expected, column = expect(truth, positions), np.float32(positions)[:, None]
        assert passes(np.sin(column * made), expected)
        assert not passes(np.sin(column * made * np.float32(1 + 2e-5)), expected)


def test_a_table_of_powers_may_be_made_by_exp(expect, passes):
    exponents = -np.arange(200) / 7
    expected = expect(lambda x: x * 10.0**exponents, np.ones(200))
    made = np.exp2(np.float32(exponents) * np.log(np.float32(10)) * np.float32(np.log2(np.e)))
    assert passes(made, expected)
    assert not passes(made * (1 + 2e-5), expected)
