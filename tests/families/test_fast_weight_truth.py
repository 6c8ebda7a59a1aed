"""The fast-weight truth's hand-written update, against the definition and torch's autograd."""

import numpy as np
import pytest

from kernfuzz_oracles.truths import fast_weight

torch = pytest.importorskip("torch")


def test_the_update_is_a_normalised_step_up_the_gradient():
    random = np.random.default_rng(0)
    first, weights = (list(random.normal(size=(3, 5, 5))) for _ in range(2))
    k, v, rates = random.normal(size=(7, 5)), random.normal(size=(7, 5)), random.uniform(size=(7, 3))
    w0, w1, w2 = leaves = [torch.tensor(weight, requires_grad=True) for weight in weights]
    keys = torch.tensor(k)
    fit = ((torch.nn.functional.silu(keys @ w0) * (keys @ w2)) @ w1 * torch.tensor(v)).sum(-1)
    for index, updated in enumerate(fast_weight.update(weights, first, k, v, rates)):
        (gradient,) = torch.autograd.grad(
            fit @ torch.tensor(rates[:, index]), leaves[index], retain_graph=True
        )
        moved = weights[index] + gradient.numpy() / (np.linalg.norm(gradient.numpy()) + 1e-7)
        wanted = moved / (np.linalg.norm(moved, axis=0) + 1e-5) * np.linalg.norm(first[index], axis=0)
        np.testing.assert_allclose(updated, wanted, rtol=1e-10)
