"""Sums by index, and padding."""

import numpy as np


def scatter_add(table: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
    out = table.copy()
    np.add.at(out, rows, updates)
    return out


def bag_of(offsets: np.ndarray) -> np.ndarray:
    """For each position, the number of its segment."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _bag_divisors(offsets: np.ndarray, mode: str) -> np.ndarray | int:
    return np.maximum(np.diff(offsets), 1)[:, None] if mode == "mean" else 1


def embedding_bag(
    weight: np.ndarray, ids: np.ndarray, offsets: np.ndarray, mode: str, scale_grad_by_freq: bool
) -> np.ndarray:
    sums = scatter_add(np.zeros((len(offsets) - 1, weight.shape[1])), bag_of(offsets), weight[ids])
    return sums / _bag_divisors(offsets, mode)


def embedding_bag_vjp(
    grad_out: np.ndarray,
    weight: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    mode: str,
    scale_grad_by_freq: bool,
) -> dict[str, np.ndarray]:
    """With `scale_grad_by_freq`, a row's gradient is divided by how often its id occurs."""
    terms = (grad_out / _bag_divisors(offsets, mode))[bag_of(offsets)]
    if scale_grad_by_freq:
        terms = terms / np.bincount(ids, minlength=len(weight))[ids, None]
    return {"weight": scatter_add(np.zeros(weight.shape), ids, terms)}


def circular_pad(x: np.ndarray, before: int, after: int) -> np.ndarray:
    """Along the last axis. A negative amount crops, and what is left is what wraps around."""
    kept = x[..., max(-before, 0) : x.shape[-1] - max(-after, 0)]
    length = kept.shape[-1]
    return kept[..., np.arange(-max(before, 0), length + max(after, 0)) % length]
