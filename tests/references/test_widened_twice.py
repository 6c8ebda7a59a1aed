"""Autodiff rounds a gradient at each cast that widens its input, and adds those of two casts in 16 bits."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kernfuzz as kf
import kernfuzz_oracles as oracles

X, UPSTREAM = (oracles.round_to(each, "bfloat16") for each in np.random.default_rng(0).normal(size=(2, 200)))
SKIP = -0.8828125


def twice(x):
    return (x.float() + x.float() * SKIP).to(x.dtype)


def once(x):
    wide = x.float()
    return (wide + wide * SKIP).to(x.dtype)


def twice_in_jax(x):
    return (x.astype(jnp.float32) + x.astype(jnp.float32) * SKIP).astype(x.dtype)


def gradient_of(kernel):
    x, upstream = (torch.from_numpy(np.float32(each)).bfloat16() for each in (X, UPSTREAM))
    (grad,) = torch.autograd.grad(kernel(x.requires_grad_()), x, upstream)
    return oracles.round_to(grad.float().numpy(), "bfloat16")


@pytest.mark.parametrize(
    ("truth", "permits"),
    [(kf.from_torch(twice), True), (kf.from_jax(twice_in_jax), True), (kf.from_torch(once), False)],
)
def test_a_kernel_may_round_where_the_references_own_gradient_does(truth, permits):
    precision = kf.Precision(compute="float32")
    evaluation = oracles.evaluate(truth, {"x": X}, dtype="bfloat16", precision=precision, wrt=["x"])
    expected = evaluation.gradients({"out": UPSTREAM})["x"]
    kernels = (once, twice, lambda x: once(x) * 1.125)
    assert [oracles.compare(gradient_of(each), expected).failed for each in kernels] == [
        False,
        not permits,
        True,
    ]
