"""Reading, summing and ranking by index."""

import itertools

import numpy as np


def embedding(weight: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The rows of `weight` that `ids` name."""
    return weight[ids]


def gather(x: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return np.take_along_axis(x, index, axis=-1)


def scatter_add(table: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """A new table, with each update added to the row that it names."""
    out = table.copy()
    np.add.at(out, rows, updates)
    return out


def segment_of(offsets: np.ndarray) -> np.ndarray:
    """For each position, the number of its segment."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _lengths(offsets: np.ndarray) -> np.ndarray:
    """As a column of divisors, so the mean of an empty segment is 0."""
    return np.maximum(np.diff(offsets), 1)[:, None]


def segment_sum(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum of an empty segment is 0."""
    return scatter_add(np.zeros((len(offsets) - 1, x.shape[1])), segment_of(offsets), x)


def segment_mean(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The mean of an empty segment is 0."""
    return segment_sum(x, offsets) / _lengths(offsets)


def segment_max(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The maximum of an empty segment is −inf."""
    return np.stack([x[start:end].max(axis=0, initial=-np.inf) for start, end in itertools.pairwise(offsets)])


def embedding_bag(
    weight: np.ndarray, ids: np.ndarray, offsets: np.ndarray, mode: str, scale_grad_by_freq: bool
) -> np.ndarray:
    """The sum or the mean of the rows that each bag of `ids` names."""
    return (segment_mean if mode == "mean" else segment_sum)(weight[ids], offsets)


def embedding_bag_vjp(
    grad_out: np.ndarray,
    weight: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    mode: str,
    scale_grad_by_freq: bool,
) -> dict[str, np.ndarray]:
    """With `scale_grad_by_freq`, a row's gradient is divided by how often its id occurs."""
    terms = (grad_out / _lengths(offsets) if mode == "mean" else grad_out)[segment_of(offsets)]
    if scale_grad_by_freq:
        terms = terms / np.bincount(ids, minlength=len(weight))[ids, None]
    return {"weight": scatter_add(np.zeros(weight.shape), ids, terms)}


def top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k largest of each row in descending order, and their places. Ties may come in any order."""
    return np.sort(x)[..., ::-1][..., :k], np.argsort(x)[..., ::-1][..., :k]
