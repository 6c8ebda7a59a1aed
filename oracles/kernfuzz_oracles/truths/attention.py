"""Attention and rotary embedding."""

import math

import numpy as np

from .indexing import segment_of
from .normalization import softmax


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Arrays are [..., heads, tokens, head_dim]. Neighbouring query heads share one head of `k` and `v`."""
    k, v = (np.repeat(array, q.shape[-3] // array.shape[-3], axis=-3) for array in (k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(scores if visible.all() else np.where(visible, scores, -np.inf)) @ v


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> np.ndarray:
    """The scale is 1/√head_dim. Neighbouring query heads share a key head: pin `group` to 1 for none.

    With `causal`, the last query lines up with the last key, as it does when decoding from a cache.
    """
    queries, keys = q.shape[-2], k.shape[-2]
    return _attend(q, k, v, np.tri(queries, keys, keys - queries if causal else keys, dtype=bool))


def varlen_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, offsets: np.ndarray, causal: bool
) -> np.ndarray:
    """Sequences packed as [tokens, heads, head_dim], each attending to itself. They may be empty."""
    sequence = segment_of(offsets)
    visible = sequence[:, None] == sequence
    q, k, v = (array.swapaxes(0, 1) for array in (q, k, v))
    return _attend(q, k, v, np.tril(visible) if causal else visible).swapaxes(0, 1)


def _rotated(first: np.ndarray, second: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> list[np.ndarray]:
    return [first * cos - second * sin, second * cos + first * sin]


def rotary(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Element i of the last axis turns with element i + half. The tables hold any values in [−1, 1]."""
    half = cos.shape[-1]
    return np.concatenate(_rotated(x[..., :half], x[..., half:], cos, sin), axis=-1)


def rotary_interleaved(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Element 2i of the last axis turns with element 2i + 1."""
    return np.stack(_rotated(x[..., ::2], x[..., 1::2], cos, sin), axis=-1).reshape(x.shape)
