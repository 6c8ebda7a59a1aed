"""Pooling and convolution."""

from collections.abc import Callable
from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import windows as truths

BATCH, CHANNELS = kf.Dim("batch", 1, 4), kf.Dim("channels", 1, 64)
GROUPS, INPUTS, OUTPUTS = kf.Dim("groups", 1, 8), kf.Dim("inputs", 1, 64), kf.Dim("outputs", 1, 64)
LENGTH, HEIGHT, WIDTH = kf.Dim("length", 1, 2048), kf.Dim("height", 1, 64), kf.Dim("width", 1, 64)
WINDOW = kf.Dim("window", 1, 5)
WINDOW_HEIGHT, WINDOW_WIDTH = kf.Dim("window_height", 1, 5), kf.Dim("window_width", 1, 5)
# Dims and not choices, so that a target can pin those that its kernel does not take.
STRIDE, PADDING, DILATION = kf.Dim("stride", 1, 3), kf.Dim("padding", 0, 2), kf.Dim("dilation", 1, 2)

_pooling = kf.op(x=kf.Tensor(BATCH, CHANNELS, HEIGHT, WIDTH), window=WINDOW, stride=STRIDE, padding=PADDING)
max_pool2d = _pooling(truths.max_pool2d)
avg_pool2d = _pooling(truths.avg_pool2d)


def _convolving(extent: tuple[kf.Dim, ...], window: tuple[kf.Dim, ...]) -> Callable[..., Any]:
    return kf.op(
        x=kf.Tensor(BATCH, GROUPS * INPUTS, *extent),
        weight=kf.Tensor(GROUPS * OUTPUTS, INPUTS, *window),
        bias=kf.Tensor(GROUPS * OUTPUTS),
        stride=STRIDE,
        padding=PADDING,
        dilation=DILATION,
        groups=GROUPS,
    )


@_convolving((LENGTH,), (WINDOW,))
def conv1d(*arguments: Any, **inputs: Any) -> np.ndarray:
    """A cross-correlation, as in torch."""
    return truths.convolution(*arguments, **inputs)


@_convolving((HEIGHT, WIDTH), (WINDOW_HEIGHT, WINDOW_WIDTH))
def conv2d(*arguments: Any, **inputs: Any) -> np.ndarray:
    """A cross-correlation, as in torch."""
    return truths.convolution(*arguments, **inputs)
