"""Padding, windows and convolutions of any rank, in numpy, for the frameworks' front ends to share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .tracked import Tracked, track

Sizes = Sequence[int]


def padded(x: Any, widths: Sequence[Sizes], filling: Any = 0) -> Any:
    """Each axis gets its `(before, after, between)` fillings. A width below zero cuts elements off."""
    if not any(map(any, widths)):
        return x
    places = np.arange(1, x.size + 1).reshape(x.shape)  # and 0 stands for the filling
    for axis, (before, after, between) in enumerate(widths):
        if before or after or between:
            size, step = x.shape[axis], between + 1
            offsets = np.arange(max(size * step - between, 0) + before + after) - before
            inside = (offsets >= 0) & (offsets < size * step) & (offsets % step == 0)
            places = np.insert(places, 0, 0, axis).take(np.where(inside, offsets // step + 1, 0), axis)
    filling = filling if isinstance(filling, Tracked) else np.asarray(filling, x.dtype)
    return np.concatenate([filling.reshape(1), x.reshape(-1)])[places]


def windows(
    x: Any,
    sizes: Sizes,
    strides: Sizes,
    padding: Sequence[Sizes],
    dilation: Sizes,
    spacing: Sizes | None = None,
    filling: Any = 0,
) -> Any:
    """The windows over the last `len(sizes)` axes, as [*other axes, *places, *sizes].

    `dilation` spreads a window's elements, and `spacing` those of `x`, as a transposed convolution does.
    """
    first, spans = x.ndim - len(sizes), [(n - 1) * step + 1 for n, step in zip(sizes, dilation, strict=True)]
    widths = [(*ends, step - 1) for ends, step in zip(padding, spacing or [1] * len(sizes), strict=True)]
    x = padded(x, [(0, 0, 0)] * first + widths, filling)
    counts = [
        max((n - span) // step + 1, 0) for n, span, step in zip(x.shape[first:], spans, strides, strict=True)
    ]
    if not all(counts):
        return np.zeros((*x.shape[:first], *counts, *sizes), x.dtype)
    view: Any = sliding_window_view(x, spans, tuple(range(first, x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*strides, *dilation)))]


def convolve(
    x: Any,
    weight: Any,
    strides: Sizes,
    padding: Sequence[Sizes],
    dilation: Sizes,
    spacing: Sizes | None = None,
    groups: int = 1,
) -> Any:
    """[batch, channels, *space] with [outputs, channels / groups, *window] gives [batch, outputs, *places].

    It is one matrix product, as it is in most kernels. The window is not flipped.
    """
    (outputs, channels, *sizes), batch = weight.shape, x.shape[0]
    patches = windows(track(x), sizes, strides, padding, dilation, spacing)
    places, taps = patches.shape[2 : 2 + len(sizes)], math.prod(sizes)
    split = patches.reshape(batch, groups, channels, math.prod(places), taps)
    rows = split.transpose(1, 0, 3, 2, 4).reshape(groups, batch * math.prod(places), channels * taps)
    product = rows @ track(weight).reshape(groups, outputs // groups, channels * taps).transpose(0, 2, 1)
    by_group = product.reshape(groups, batch, math.prod(places), outputs // groups)
    return by_group.transpose(1, 0, 3, 2).reshape(batch, outputs, *places)
