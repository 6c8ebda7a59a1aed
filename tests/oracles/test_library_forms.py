"""A kernel that takes a truth's formula in the form that libraries give it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kernfuzz as kf
from kernfuzz_oracles import compare, evaluate, round_to
from kernfuzz_oracles.expected import ask, budget_of


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "truth", [lambda x: np.exp(x) - 1, lambda x: -(1 - np.exp(x)), lambda x: np.expm1(x)]
)
def test_the_slope_of_expm1_may_cancel_however_the_truth_spells_it(truth, dtype):
    x = torch.linspace(-30, 2, 129).to(getattr(torch, dtype)).requires_grad_()
    x.expm1().sum().backward()
    evaluation = evaluate(truth, {"x": round_to(x.detach().double().numpy(), dtype)}, dtype=dtype, wrt=["x"])
    expected = evaluation.gradients({"out": round_to(np.ones(129), dtype)})["x"]
    got = x.grad.double().numpy()
    assert got[0] == 0 and not compare(round_to(got, dtype), expected).failed
    assert compare(round_to(np.where(got < 0.25, 0, got), dtype), expected).failed


@pytest.mark.parametrize("low", [-100, -1000])
@pytest.mark.parametrize(
    ("truth", "legal"),
    [
        (kf.from_torch(lambda x: torch.nn.functional.silu(x)), False),
        (kf.from_torch(lambda x: x * x.sigmoid()), False),
        (kf.from_jax(lambda x: jax.nn.silu(x)), False),
        (kf.from_torch(lambda x: x / (1 + (-x).exp())), True),
    ],
)
def test_a_gradient_may_overflow_only_where_the_truth_spells_its_sigmoid(truth, legal, low):
    x = torch.tensor([low, 1.0], requires_grad=True)
    evaluation = evaluate(truth, {"x": x.detach().numpy()}, dtype="float32", wrt=["x"])
    expected = evaluation.gradients({"out": np.ones(2, np.float32)})["x"]
    own, spelled = (
        torch.autograd.grad(y.sum(), x)[0].numpy() for y in (x * x.sigmoid(), x / (1 + (-x).exp()))
    )
    assert np.isnan(spelled[0]) and compare(spelled, expected).failed != legal
    assert not compare(own, expected).failed and compare(own + np.float32([0.1, 0]), expected).failed


def test_one_closed_gate_leaves_a_deep_gradient_judged():
    def stack(x, w):
        for layer in w:
            x = x + torch.nn.functional.silu(x @ layer) @ layer.T / 64
        return x

    random = np.random.default_rng(0)
    x, w, upstream = (np.float32(random.normal(size=shape)) for shape in ((8, 16), (6, 16, 16), (8, 16)))
    x[0] *= 50
    assert (x @ w[0]).min() < -100
    evaluation = evaluate(kf.from_torch(stack), {"x": x, "w": w}, dtype="float32", wrt=["w"])
    expected, weights = evaluation.gradients({"out": upstream})["w"], torch.tensor(w, requires_grad=True)
    stack(torch.tensor(x), weights).backward(torch.tensor(upstream))
    assert not compare(got := weights.grad.numpy(), expected).failed
    bound = budget_of(expected).bound
    assert np.isfinite(bound).all() and compare(np.float32(got + 1.5 * bound), expected).failed


def test_the_sigmoid_of_a_constant_or_a_complex_number_is_followed():
    def truth(x):
        return torch.complex(x, x).sigmoid().real * (torch.arange(3.0).sigmoid() * 4).long()

    x = np.float32([-1, 1, 3])
    expected = evaluate(kf.from_torch(truth), {"x": x}, dtype="float32").outputs["out"]
    assert not compare(got := truth(torch.tensor(x)).numpy(), expected).failed
    assert compare(got * np.float32([1.01, 1, 1]), expected).failed


def wkv_table(k, v, w):
    gap = np.arange(len(k))[:, None, None] - np.arange(len(k))[:, None]
    scores = np.where(gap >= 0, k - gap * w, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights * v).sum(1) / weights.sum(1)


def wkv_rows(k, v, w):
    rows = [k[: t + 1] - np.arange(t, -1, -1)[:, None] * w for t in range(len(k))]
    weights = [np.exp(row - row.max(0)) for row in rows]
    return np.stack([(each * v[: len(each)]).sum(0) / each.sum(0) for each in weights])


def wkv_summed(k, v, w):
    total = jnp.cumsum(jnp.broadcast_to(w, k.shape), 0)
    scores = jnp.where(jnp.tri(len(k), dtype=bool)[..., None], total - total[:, None] + k, -jnp.inf)
    return (jax.nn.softmax(scores, 1) * v).sum(1)


def wkv_steps(k, v, w, kept=np.float32):
    top, above, below, out = k[0], v[0], np.ones_like(w), [v[0]]
    for key, value in zip(k[1:], v[1:], strict=True):
        faded = (top - w).astype(kept).astype(np.float32)
        top = np.maximum(faded, key)
        old, new = np.exp(faded - top), np.exp(key - top)
        above, below = old * above + new * value, old * below + new
        out.append(above / below)
    return np.stack(out)


def fading(truth):
    """The first token outweighs all others but the last."""
    k, v = np.zeros((2, 120, 8), np.float32)
    k[0], k[-1], v[-1] = 63, 61, 1
    inputs = {"k": k, "v": v, "w": np.linspace(0.01, 0.02, 8, dtype=np.float32)}
    return inputs, evaluate(truth, inputs, dtype="float32").outputs["out"]


@pytest.mark.parametrize("truth", [wkv_table, wkv_rows, kf.from_jax(wkv_summed)])
def test_a_running_exponent_may_be_rounded_at_each_step(truth):
    inputs, expected = fading(truth)
    result = compare(wkv_steps(**inputs), expected)
    assert (result.failed, result.allowances) == (False, ("running exponent",))
    assert compare(wkv_steps(**inputs, kept=np.float16), expected).failed
    assert compare(wkv_steps(**inputs | {"w": inputs["w"] * np.float32(1.01)}), expected).failed


def test_attention_with_a_distance_bias_has_no_running_exponent():
    def alibi(k, v, w):
        gap = np.arange(len(k))[:, None] - np.arange(len(k))
        scores = np.where(gap >= 0, np.full(k.shape, 1 / 8) @ k.T - gap * w[0], -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights @ v / weights.sum(1, keepdims=True)

    assert ask(fading(alibi)[1], "stepped") is None
    assert ask(fading(wkv_table)[1], "stepped") is not None
