"""Pooling and convolution, on arrays of [batch, channels, ...]."""

from typing import Any

import numpy as np

from ..vocabulary import assume


def _windows(
    x: np.ndarray, shape: tuple[int, ...], stride: int, padding: int, dilation: int = 1, fill: float = 0.0
) -> np.ndarray:
    """[batch, channels, *positions, *shape]. A case whose window does not fit is discarded."""
    axes = tuple(range(2, x.ndim))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(axes), constant_values=fill)
    spans = tuple((size - 1) * dilation + 1 for size in shape)
    assume(all(span <= padded.shape[axis] for span, axis in zip(spans, axes, strict=True)))
    windows: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    return windows[
        (..., *[slice(None, None, stride)] * len(axes), *[slice(None, None, dilation)] * len(axes))
    ]


def max_pool2d(x: np.ndarray, window: int, stride: int, padding: int) -> np.ndarray:
    """Over square windows. The padding is at most half a window."""
    assume(2 * padding <= window)
    return _windows(x, (window, window), stride, padding, fill=-np.inf).max(axis=(-2, -1))


def avg_pool2d(x: np.ndarray, window: int, stride: int, padding: int) -> np.ndarray:
    """The padding's zeros count towards the mean."""
    assume(2 * padding <= window)
    return _windows(x, (window, window), stride, padding).mean(axis=(-2, -1))


def convolution(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, stride: int, padding: int, dilation: int, groups: int
) -> np.ndarray:
    """Cross-correlation in any number of dimensions. `weight` is [outputs, inputs of a group, *window]."""
    windows = _windows(x, weight.shape[2:], stride, padding, dilation)
    batch, positions = len(x), windows.shape[2 : x.ndim]
    # Positions go last, so that each group is one matrix product.
    patches = np.moveaxis(windows, range(2, x.ndim), range(-len(positions), 0))
    filters = weight.reshape(groups, len(weight) // groups, -1)
    sums = filters @ patches.reshape(batch, groups, filters.shape[-1], -1)
    return (sums.reshape(batch, len(weight), -1) + bias[:, None]).reshape(batch, len(weight), *positions)
