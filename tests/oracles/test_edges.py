"""Steps at a bin's edge or past the range of exp stay judged, and scans in log space raise no alarm."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles


def by_bincount(slots):
    return np.bincount(slots, minlength=8)


def by_weights(slots):
    return np.bincount(slots, np.ones(3), minlength=8)


def by_add_at(slots):
    out = np.zeros(8)
    np.add.at(out, slots, 1.0)
    return out


@pytest.mark.parametrize("count", [by_bincount, by_weights, by_add_at])
def test_a_value_on_an_edge_may_fall_in_a_neighbouring_bin_and_no_other(expect, passes, count):
    expected = expect(lambda x: count(np.floor(x / 0.3).astype(int)), [0.6, 1.9, 1.9])
    for legal in ([0, 1, 0, 0, 0, 0, 2, 0], [0, 0, 1, 0, 0, 0, 2, 0]):
        assert passes(legal, expected)
    for wrong in ([0, 0, 1, 0, 0, 0, 1, 0], [0, 0, 3, 0, 0, 0, 2, 0], [0, 0, 0, 0, 1, 0, 2, 0]):
        assert not passes(wrong, expected)


def test_converting_a_rounded_and_clipped_value_adds_no_second_step(expect, passes):
    expected = expect(lambda x: np.clip(np.rint(x / 0.3), -127, 127).astype(np.int8), [0.75])
    assert [n for n in range(6) if passes(n, expected)] == [1, 2, 3]


def test_an_argmax_over_an_overflow_may_be_any_index(expect, passes):
    assert passes(0, expect(lambda x: np.argmax(x / 0.7), [0, 1, 3e38]))
    assert not passes(0, expect(lambda x: np.argmax(x / 0.7), [0, 1, 3e37]))


SHIFTS = [
    lambda s: s.max(-1, keepdims=True),
    lambda s: s.max(-1)[:, None],
    lambda s: np.where(np.isfinite(m := s.max(-1, keepdims=True)), m, 0),
]


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_softmax_of_large_scores_is_judged_where_one_of_them_clearly_wins(expect, passes, shift):
    def weights(q, k):
        e = np.exp((s := q @ k.T) - shift(s))
        return e / e.sum(-1, keepdims=True)

    q = np.full((1, 64), 100.1)
    assert passes([1, 0], clear := expect(weights, q, np.concatenate([-0.3 * q, -q])))
    assert not passes([0, 0], clear)
    assert passes([0.1, 0.9], expect(weights, q, np.concatenate([-0.3 * q, -0.3 * q])))


def test_a_loss_may_compute_its_labels_logit_apart(expect, passes):
    def loss(x, w):
        shifted = (s := x @ w.T) - s.max(-1, keepdims=True)
        return np.log(np.exp(shifted).sum(-1)) - shifted[:, 0]

    x = np.full((1, 64), 1.1)
    expected = expect(loss, x, np.concatenate([x, -x]))
    assert passes(2e-4, expected)
    assert not passes(2e-3, expected)


def test_a_step_that_leaves_a_case_unjudged_is_named_by_its_line():
    def truth(x):
        return x if x[0] / 0.3 > 2 else -x

    doubts = [oracles.evaluate(truth, {"x": np.float32([x])}, dtype="float32").doubt for x in (0.6, 0.7)]
    assert doubts == [f"test_edges.py:{truth.__code__.co_firstlineno + 1}", ""]


@pytest.mark.parametrize("x", [-100.0, -1000.0])
def test_a_sigmoid_is_zero_where_its_exp_overflows(expect, passes, x):
    expected = expect(lambda x: 1 - 1 / (1 + np.exp(-x)), [x])
    assert passes(1, expected)
    assert not passes(0.999, expected)
    assert not passes(np.nan, expected)


def test_autograd_may_make_nan_of_that_overflow(passes):
    evaluation = oracles.evaluate(
        lambda x: 1 / (1 + np.exp(-x)), {"x": np.float32([-100, -10])}, dtype="float32", wrt=["x"]
    )
    expected = evaluation.gradients({"out": np.float32([1, 1])})["x"]
    assert passes([np.nan, np.exp(-10)], expected)
    assert not passes([np.nan, np.nan], expected)


@pytest.mark.parametrize("length", [1, 2, 40])
@pytest.mark.parametrize(("scale", "upstream"), [(1, 14), (128, 2), (1, 2.0**60), (1, 2.0**-60)])
def test_torchs_logcumsumexp_passes_and_a_gradient_a_hundredth_off_does_not(passes, length, scale, upstream):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(length)
    x, grad_out = np.float32([random.normal(size=(50, length)) * factor for factor in (scale, upstream)])
    evaluation = oracles.evaluate(
        lambda x: np.logaddexp.accumulate(x, axis=-1), {"x": x}, dtype="float32", wrt=["x"]
    )
    leaf = torch.tensor(x, requires_grad=True)
    (out := leaf.logcumsumexp(-1)).backward(torch.tensor(grad_out))
    expected = evaluation.gradients({"out": grad_out})["x"]
    assert passes(out.detach().numpy(), evaluation.outputs["out"])
    assert passes(leaf.grad.numpy(), expected)
    assert not passes(leaf.grad.numpy() * 1.01, expected)
