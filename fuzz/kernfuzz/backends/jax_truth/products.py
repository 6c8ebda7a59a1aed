"""Contractions, convolutions, pooling and Fourier transforms."""

import functools
import itertools
from typing import Any

import numpy as np
from jax import lax

from kernfuzz.backends.jax_truth.reductions import identity
from kernfuzz.backends.jax_truth.table import maps
from kernfuzz_oracles.following.operands import settle
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import track
from kernfuzz_oracles.following.windows import convolve, windows

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@maps("arithmetic", "dot_general")
def _dot_general(x: Any, y: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    (summed, y_summed), (batch, y_batch) = dimension_numbers
    left, right = list(_LETTERS[: x.ndim]), list(_LETTERS[: y.ndim].upper())
    for axis, y_axis in zip((*summed, *batch), (*y_summed, *y_batch), strict=True):
        right[y_axis] = left[axis]
    kept = [left[axis] for axis in batch] + [each for each in left + right if (left + right).count(each) == 1]
    if x.dtype.kind in "biu" and y.dtype.kind in "biu":
        x, y = (settle(each).astype(np.int64) for each in (x, y))  # int8 operands have a wider sum
    else:
        x = track(x)
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", x, y)


@maps("arithmetic", "ragged_dot_general")
def _ragged_dot(x: Any, y: Any, sizes: Any, *, ragged_dot_dimension_numbers: Any, **_: Any) -> Any:
    """Rows beyond the last group are zero."""
    d = ragged_dot_dimension_numbers
    contracted = [list(axes) for axes in d.dot_dimension_numbers[0]]
    if (x.ndim, y.ndim, contracted, list(d.lhs_ragged_dimensions)) != (2, 3, [[1], [1]], [0]):
        raise unfollowable("this form of ragged_dot_general", "That of lax.ragged_dot is followed.")
    edges = [0, *np.cumsum(settle(sizes)).tolist()]
    parts = [track(x)[start:end] @ y[group] for group, (start, end) in enumerate(itertools.pairwise(edges))]
    return np.concatenate([*parts, np.zeros((max(len(x) - edges[-1], 0), y.shape[2]))])


@maps("arithmetic", "conv_general_dilated")
def _convolution(
    x: Any,
    weight: Any,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Any:
    x, weight = x.transpose(dimension_numbers.lhs_spec), weight.transpose(dimension_numbers.rhs_spec)
    if batch_group_count > 1:  # each part of the batch is a group of channels
        x = np.concatenate(np.split(x, batch_group_count), 1)
    groups = feature_group_count * batch_group_count
    result = convolve(x, weight, window_strides, padding, rhs_dilation, lhs_dilation, groups)
    return result.transpose(np.argsort(dimension_numbers.out_spec).tolist())


def _pool(
    ufunc: np.ufunc,
    x: Any,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
    **_: Any,
) -> Any:
    filling = identity(ufunc, x.dtype)
    each = windows(x, window_dimensions, window_strides, padding, window_dilation, base_dilation, filling)
    return ufunc.reduce(each, tuple(range(x.ndim, each.ndim)))


maps("arithmetic", "reduce_window_sum")(functools.partial(_pool, np.add))
maps("exact", "reduce_window_max")(functools.partial(_pool, np.maximum))
maps("exact", "reduce_window_min")(functools.partial(_pool, np.minimum))


@maps("arithmetic", "fft")
def _fft(x: Any, *, fft_type: Any, fft_lengths: Any, **_: Any) -> Any:
    transforms: dict[Any, Any] = {
        lax.FftType.FFT: np.fft.fftn,
        lax.FftType.IFFT: np.fft.ifftn,
        lax.FftType.RFFT: np.fft.rfftn,
        lax.FftType.IRFFT: np.fft.irfftn,
    }
    return transforms[fft_type](track(x), tuple(fft_lengths), tuple(range(-len(fft_lengths), 0)))
