"""Softmax and the norms."""

import numpy as np

EPSILON = 1e-5


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def _standardized(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + EPSILON)


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return _standardized(x) * weight + bias


def group_norm(x: np.ndarray, groups: int) -> np.ndarray:
    """`x` is [batch, channels, ...]."""
    return _standardized(x.reshape(len(x), groups, -1)).reshape(x.shape)
