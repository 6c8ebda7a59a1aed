"""Convolutions in any number of dimensions. Each output is one row of a matrix product, as in a kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.native import Like
from kernfuzz.backends.torch_truth.table import Form, maps
from kernfuzz_oracles.following.indexing import lose
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.tracked import track
from kernfuzz_oracles.following.windows import convolve, windows


def per_axis(values: Sequence[int], count: int) -> Sequence[int]:
    """torch takes one number for all the axes."""
    return list(values) * count if len(values) == 1 else values


def _convolved(x: Any, weight: Any, strides: Any, padding: Any, dilation: Any, groups: int) -> Any:
    sums = convolve(x, weight, strides, padding, dilation, groups=groups).copy()
    if np.max(padding) > 0 and not np.isfinite(nominal(weight)).all():
        # A kernel may multiply an infinite weight by the padding's zeros, or leave those terms out.
        lose(sums, np.isnan(nominal(sums)))
    return sums


def _phases(
    outputs: int, inputs: int, size: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[slice, np.ndarray, tuple[int, int], int]]:
    """Along one axis of a transposed convolution, the outputs a stride apart are a plain convolution.

    Spreading the input out with zeros instead would take 8 times the memory, at a stride of 2 in three axes.
    For each such phase this gives its outputs, the filter's taps that it uses, its padding and its dilation.
    """
    for phase in range(min(stride, outputs)):
        shifts = phase + padding - np.arange(size) * dilation
        used = np.flatnonzero(shifts % stride == 0)[::-1]
        if used.size:
            first, last = shifts[used[[0, -1]]] // stride
            ends = (-first, len(range(phase, outputs, stride)) + last - inputs)
            yield slice(phase, None, stride), used, ends, dilation // math.gcd(stride, dilation)


@maps("convolution", Form.SHAPED)
def _convolution(
    like: Like,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    count = x.ndim - 2
    stride, padding, dilation = (per_axis(each, count) for each in (stride, padding, dilation))

    def with_bias(sums: Any) -> Any:
        return sums if bias is None else sums + bias.reshape(-1, *[1] * count)

    if not transposed:
        return with_bias(_convolved(x, weight, stride, [(pad, pad) for pad in padding], dilation, groups))
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = by_group.reshape(like.shape[1], -1, *weight.shape[2:])
    result = track(np.zeros(like.shape))
    if bias is not None:  # some outputs may have no term but this
        result[...] = bias.reshape(-1, *[1] * count)
    axes = zip(like.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    for phase in itertools.product(*(_phases(*axis) for axis in axes)):
        outputs, used, ends, gaps = zip(*phase, strict=True)
        sums = _convolved(x, filters[(..., *np.ix_(*used))], [1] * count, ends, gaps, groups)
        result[(..., *outputs)] = with_bias(sums)
    return result


@maps("col2im", Form.SHAPED)
def _fold(like: Like, x: Any, size: Any, window: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    """The sum of overlapping patches. What falls in the padding goes to a place of its own."""
    area = math.prod(size)
    numbers = np.arange(area).reshape(size)
    places = windows(numbers, window, stride, [(pad, pad) for pad in padding], dilation, filling=area)
    places = places.reshape(-1, math.prod(window)).T
    result = track(np.zeros((*like.shape[:-2], area + 1)))
    index: Any = (..., places)
    np.add.at(result, index, x.reshape(*like.shape[:-2], *places.shape))
    return result[..., :area]
