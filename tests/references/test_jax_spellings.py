"""jax spells a softmax and a sigmoid in its own way, which must not narrow what a kernel is allowed."""

import numpy as np
import pytest
import torch
from jax import nn, random
from jax.scipy import special

import kernfuzz as kf
from kernfuzz_oracles import compare, evaluate, round_to


def gradient(truth, x, upstream, dtype):
    evaluation = evaluate(truth, {"x": round_to(x, dtype)}, dtype=dtype, wrt=["x"])
    return evaluation.gradients({"out": round_to(upstream, dtype)})["x"]


def logsumexp(x):
    top = x.amax(-1, keepdim=True)
    return (top + (x - top).exp().sum(-1, keepdim=True).log())[..., 0]


def test_weights_may_come_from_a_rounded_log_sum_exp():
    x = np.full((1, 2), 8192, np.float32)
    expected = gradient(kf.from_jax(lambda x: nn.logsumexp(x, -1)), x, [1], "float32")
    got = np.exp(x - np.float32(8192 + np.log(2)))
    assert abs(got - 0.5).min() > 1e-4 and not compare(got, expected).failed
    assert compare(got + np.float32(0.05), expected).failed


def test_saturated_weights_may_be_computed_again():
    expected = gradient(kf.from_jax(lambda x: nn.softmax(x[0]) @ x[1]), [[534, 0], [3, 5]], 1, "float32")
    verdicts = [compare(np.float32([[0, 0], [1 + error, 0]]), expected).failed for error in (6e-5, 1e-2)]
    assert verdicts == [False, True]


@pytest.mark.parametrize(
    "reference",
    [
        kf.from_jax(lambda x: nn.logsumexp(x, -1)),
        kf.from_torch(
            lambda x: (x - (top := x.detach().amax(-1, keepdim=True))).exp().sum(-1).log() + top[:, 0]
        ),
    ],
)
def test_a_kernel_may_differentiate_through_a_maximum_that_the_truth_holds_fixed(reference):
    random = np.random.default_rng(0)
    x, upstream = (torch.tensor(random.normal(size=shape)).bfloat16() for shape in ((32, 200), 32))
    x = (x / 4).requires_grad_()
    logsumexp(x).backward(upstream)
    expected = gradient(reference, x.detach().double().numpy(), upstream.double().numpy(), "bfloat16")
    got = x.grad.double().numpy()
    assert not compare(round_to(got, "bfloat16"), expected).failed
    assert compare(round_to(got * 1.5, "bfloat16"), expected).failed


def test_a_maximum_that_is_held_fixed_still_passes_no_gradient():
    reference = kf.from_torch(lambda x: (x - x.amax(-1, keepdim=True).detach()).exp())
    expected = gradient(reference, [[0, 1]], [[1, 1]], "float32")
    assert np.allclose(expected.value, [[np.exp(-1), 1]], rtol=1e-12)
    assert compare(np.float32([[np.exp(-1), -np.exp(-1)]]), expected).failed


def test_a_sigmoid_is_a_gate_as_the_spelled_one_is():
    def recurrence(sigmoid):
        def truth(x):
            state = 0.0
            for gate, term in zip(sigmoid(x[0]), x[1], strict=True):
                state = gate * state + term
            return state

        return truth

    x = 4 * np.random.default_rng(0).normal(size=(2, 9, 8))
    spellings = kf.from_jax(recurrence(nn.sigmoid)), recurrence(lambda x: 1 / (1 + np.exp(-x)))
    in_jax, spelled = (gradient(truth, x, np.ones(8), "float32").radius for truth in spellings)
    assert np.allclose(in_jax, spelled, rtol=0.2, atol=0)


def test_a_special_function_has_the_slope_that_jax_declares_at_zero():
    expected = gradient(kf.from_jax(lambda x: special.xlogy(x[0], x[1])), [0, 3], 1, "float32")
    assert [compare(np.float32([slope, 0]), expected).failed for slope in (np.log(3), 0)] == [False, True]


def test_keys_may_be_split_and_unpacked_if_nothing_is_drawn():
    def reference(x):
        first, second = random.split(random.key(0))
        return x + nn.initializers.zeros(first, x.shape) + nn.initializers.ones(second, x.shape)

    np.testing.assert_array_equal(kf.from_jax(reference)(np.ones(3)), 2)
    assert gradient(kf.from_jax(reference), [0, 3], [1, 2], "float32").value.tolist() == [1, 2]
