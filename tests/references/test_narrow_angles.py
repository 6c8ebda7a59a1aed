"""A reference that makes its angles in 16 bits passes against itself, and a float32 one fails those."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kernfuzz as kf
import kernfuzz_oracles as oracles

RANDOM = np.random.default_rng(0)
POSITIONS = RANDOM.integers(0, 4096, (16, 1)).astype(np.int32)
FREQUENCIES = (10_000 ** (-np.arange(12) / 12)).astype(np.float32)
X = RANDOM.normal(size=(16, 12))


def written(x, p, f):
    angles = torch.empty_like(x)
    angles[:] = p * f
    return angles


def made(framework, dtype):
    return 10_000 ** (-framework.arange(12, dtype=dtype) / 12)


WIDE = {
    "an input": lambda x, p, f: p * f,
    "a constant": lambda x, p, f: p * made(torch, torch.float32),
    "beside exact 16-bit constants": lambda x, p, f: p * f * torch.ones_like(x),
    "jax, an input": lambda x, p, f: p * f,
    "jax, a constant": lambda x, p, f: p * made(jnp, jnp.float32),
}
NARROW = {
    "arange": lambda x, p, f: p * made(torch, x.dtype),
    "arange, widened": lambda x, p, f: p * made(torch, x.dtype).float(),
    "a cast input": lambda x, p, f: p * f.to(x.dtype),
    "a cast constant": lambda x, p, f: p * made(torch, torch.float32).to(x.dtype).float(),
    "cast positions and an input": lambda x, p, f: p.to(x.dtype) * f,
    "cast positions and a constant": lambda x, p, f: p.to(x.dtype) * made(torch, torch.float32),
    "exact factors": lambda x, p, f: torch.full_like(x, 0.75) * p,
    "a float32 scalar": lambda x, p, f: torch.full_like(x, 1000) * f[1],
    "in place": lambda x, p, f: torch.ones_like(x).mul_(p * f),
    "written": written,
    "half": lambda x, p, f: (p * f).half().float(),
    "jax, arange": lambda x, p, f: p * made(jnp, x.dtype),
    "jax, a cast input": lambda x, p, f: p * f.astype(x.dtype),
    "jax, cast positions": lambda x, p, f: p.astype(x.dtype) * f,
    "jax, exact factors": lambda x, p, f: jnp.full(x.shape, 0.75, x.dtype) * p,
}


def reference(name):
    angles = (WIDE | NARROW)[name]
    if name.startswith("jax"):
        return lambda x, p, f: (x * jnp.cos(angles(x, p, f))).astype(x.dtype)
    return lambda x, p, f: (x * angles(x, p, f).cos()).to(x.dtype)


def fails(truth, kernel, dtype):
    x = oracles.round_to(X, dtype)
    wrap = kf.from_jax if truth.startswith("jax") else kf.from_torch
    inputs = {"x": x, "p": POSITIONS, "f": FREQUENCIES}
    expected = oracles.evaluate(wrap(reference(truth)), inputs, dtype=dtype).outputs["out"]
    if kernel.startswith("jax"):
        got = np.asarray(reference(kernel)(*map(jnp.asarray, inputs.values())))
    else:
        given = (
            torch.tensor(np.float32(x)).to(getattr(torch, dtype)),
            *map(torch.tensor, (POSITIONS, FREQUENCIES)),
        )
        got = oracles.round_to(reference(kernel)(*given).float().numpy(), dtype)
    return oracles.compare(got, expected).failed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", WIDE | NARROW)
def test_a_reference_passes_against_itself(name, dtype):
    assert not fails(name, name, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("truth", WIDE)
def test_float32_angles_hold_a_kernel_to_float32(truth, dtype):
    assert fails(truth, "cast positions and an input", dtype)
    assert fails(truth, "a cast input", dtype)
