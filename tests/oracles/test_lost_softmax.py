"""Scores that 16 bits hardly resolve leave a softmax loosely judged, but never excuse NaN."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles import round_to
from kernfuzz_oracles.expected import budget_of
from kernfuzz_oracles.truths.attention import attention


def fails_as_nan(expected):
    return oracles.compare(round_to(np.full(expected.value.shape, np.nan), "bfloat16"), expected).failed


@pytest.mark.parametrize(("size", "found"), [(2, True), (4, True), (8, True), (64, False)])
def test_nan_is_found_until_the_scores_own_error_could_overflow(size, found):
    """The scores are −8·size². At −128, cuDNN gives NaN for the gradient of q."""
    q = round_to(np.full((1, 1, 24, 64), size), "bfloat16")
    v, upstream = round_to(np.random.default_rng(0).normal(size=(2, *q.shape)), "bfloat16")
    inputs = {"q": q, "k": -q, "v": v, "causal": False}
    evaluation = oracles.evaluate(attention, inputs, dtype="bfloat16", wrt=["q"])
    assert fails_as_nan(evaluation.outputs["out"]) is found
    assert fails_as_nan(evaluation.gradients({"out": upstream})["q"]) is found


@pytest.mark.parametrize(("axis", "bounded"), [(1, True), (0, False)])
def test_only_a_sum_along_the_axis_of_the_maximum_is_sure_to_hold_it(expect, axis, bounded):
    def weights(x):
        terms = np.exp(3 * x - (3 * x).max(1, keepdims=True))
        return terms / terms.sum(axis, keepdims=True)

    bound = budget_of(expect(weights, np.full((4, 4), 170.0), dtype="bfloat16")).bound
    assert np.isfinite(bound).all() == bounded
