"""Losses over alignments, whose log-sum-exps feed one another."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles

STATES = 6
GAP = np.arange(STATES)[:, None] - np.arange(STATES)
IN_REGISTERS = oracles.Precision(compute="float32")


def paths(x, mask):
    """Each step stays in its state or goes to the next. A state that is out of reach holds the mask."""
    scores = np.where(np.arange(STATES) < 1, x[0], mask)
    for row in x[1:]:
        scores = np.logaddexp.reduce(np.where((GAP == 0) | (GAP == 1), scores, mask), axis=1) + row
    return scores[-1]


def results(mask, dtype, steps=12, offset=0):
    x = oracles.round_to(np.random.default_rng(0).normal(size=(steps, STATES)) + offset, dtype)
    evaluation = oracles.evaluate(
        lambda x: paths(x, mask), {"x": x}, dtype=dtype, wrt=["x"], precision=IN_REGISTERS
    )
    return evaluation.outputs["out"], evaluation.gradients({"out": np.float32(1)})["x"]


def refuses(expected, values):
    return oracles.compare(np.asarray(values, np.float32), expected).failed


@pytest.mark.parametrize("mask", [-1e9, -1e30, float(np.finfo(np.float32).min)])
def test_a_vast_finite_mask_is_judged_as_a_modest_one(mask):
    for expected, modest in zip(results(mask, "float32"), results(-1e4, "float32"), strict=True):
        assert not refuses(expected, modest.value) and refuses(expected, modest.value * 1.01)


def test_a_loss_with_no_path_is_its_mask():
    loss, _ = results(-1e30, "float32", steps=3)
    assert not refuses(loss, -1e30) and refuses(loss, 0)


def test_vast_scores_that_are_no_mask_may_give_nan():
    """A kernel that fuses x·c − max·c keeps a rounding of them in its exponent."""
    x = np.full((1, 4), -1e12, np.float32)
    expected = oracles.evaluate(lambda x: np.logaddexp.reduce(x, axis=1), {"x": x}, dtype="float32")
    assert not refuses(expected.outputs["out"], [np.nan])


def test_the_table_is_not_rounded_as_a_16_bit_output_is():
    _, gradient = results(-1e4, "bfloat16", offset=-20)
    assert not refuses(gradient, gradient.value * 1.005) and refuses(gradient, gradient.value * 1.2)
