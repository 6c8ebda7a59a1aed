"""The distances between all pairs of points."""

from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import behind_its_back, stopped
from kernfuzz.backends.torch_truth.ops.reductions import norm
from kernfuzz.backends.torch_truth.table import maps
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.tracked import track

# torch's numbers for `compute_mode=`, and the most points for which its default takes no matrix product.
BY_SIZE, BY_PRODUCT, FEW_POINTS = 0, 1, 25


def _lengths(steps: Any, order: float) -> Any:
    """A point has no slope against itself, so the diagonal leaves the other pairs' gradients judged."""
    same = ~nominal(steps).any(-1, keepdims=True)
    return norm(np.where(same, stopped(steps), steps) if same.any() else steps, order, -1)


@maps("cdist")
def _between(x: Any, y: Any, order: float = 2, mode: int | None = None) -> Any:
    steps = track(x)[..., :, None, :] - y[..., None, :, :]
    many = max(x.shape[-2], y.shape[-2]) > FEW_POINTS and mode in (None, BY_SIZE)
    if order != 2 or not (many or mode == BY_PRODUCT):
        return _lengths(steps, order)
    lengths = np.sum(x * x, -1)[..., :, None] + np.sum(y * y, -1)[..., None, :]
    squares, same = np.maximum(lengths - 2 * (track(x) @ y.mT), 0), ~nominal(steps).any(-1)
    if not same.any():
        return np.sqrt(squares)
    at_zero = behind_its_back(np.sum(abs(steps), -1), np.sqrt(stopped(squares)))
    return np.where(same, at_zero, np.sqrt(np.where(same, 1.0, squares)))


@maps("pdist")
def _among(x: Any, order: float = 2) -> Any:
    first, second = np.triu_indices(len(x), 1)
    return _lengths(track(x)[first] - x[second], order)
