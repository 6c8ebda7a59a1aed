"""A kernel may add all terms of a weight's gradient in one chain, where the truth sums each sample first."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles


@pytest.mark.parametrize(("batch", "length"), [(3, 26), (8, 16), (16, 12)])
def test_equal_terms_added_in_turn_pass_and_a_lost_one_fails(batch, length):
    random = np.random.default_rng(batch)
    for _ in range(60):
        levels = random.normal(size=(batch, 1, 1)) * np.exp(-8 * random.random((batch, 1, 1)))
        x = np.float32(np.broadcast_to(abs(levels), (batch, length, 1)))
        evaluation = oracles.evaluate(
            lambda x, w: x @ w, {"x": x, "w": np.ones((1, 1), np.float32)}, dtype="float32", wrt=["w"]
        )
        expected = evaluation.gradients({"out": np.ones_like(x)})["w"]
        in_turn = np.cumsum(x.ravel())[-1].reshape(1, 1)
        assert not oracles.compare(in_turn, expected).failed
        assert oracles.compare(in_turn - x.max(), expected).failed


@pytest.mark.parametrize("length", [200, 460, 1000])
def test_a_long_samples_small_terms_may_all_round_one_way_on_a_large_sum(length):
    """The large sample sums to just over a power of two, and each small term is just under half an ulp."""
    x = np.float32([[2050 / length] * length, [0.49 * 2.0**-12] * length])[..., None]
    evaluation = oracles.evaluate(
        lambda x, w: x @ w, {"x": x, "w": np.ones((1, 1), np.float32)}, dtype="float32", wrt=["w"]
    )
    expected = evaluation.gradients({"out": np.ones_like(x)})["w"]
    in_turn = np.cumsum([x[0].sum(), *x[1, :, 0]])[-1].reshape(1, 1)
    assert not oracles.compare(in_turn, expected).failed
    assert oracles.compare(in_turn - x.max(), expected).failed


def scattered(x):
    total = x[:1].copy()
    np.add.at(total, np.zeros(len(x) - 1, int), x[1:])
    return total[0]


def looped(x):
    total = x[0]
    for term in x[1:]:
        total = total + term
    return total


@pytest.mark.parametrize("truth", [np.sum, scattered, looped, lambda x: np.cumsum(x)[-1]])
@pytest.mark.parametrize("count", [400, 1000])
def test_equal_terms_may_all_lose_half_an_ulp_of_a_large_first_one(truth, count, expect, passes):
    for first in 8192 + np.arange(20) * 1.37:
        x = np.float32([first] + [0.5 + 0.499 * 2.0**-10] * count)
        expected, in_turn = expect(truth, x), np.cumsum(x)[-1]
        assert passes(in_turn, expected) and not passes(in_turn - 3 * x[1], expected)
