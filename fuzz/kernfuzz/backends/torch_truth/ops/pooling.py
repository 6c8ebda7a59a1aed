"""Pools and interpolation, over the last one, two or three axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.torch_truth.dtypes import is_followed, registers_for
from kernfuzz.backends.torch_truth.native import Like
from kernfuzz.backends.torch_truth.ops.convolutions import per_axis
from kernfuzz.backends.torch_truth.table import Form, Function, add
from kernfuzz_oracles.following import folding
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.following.windows import padded, windows

# (an array, what lies outside it) → its windows, as [..., the outputs, the elements of a window].
Rows = Callable[[Any, Any], Any]


def _flat(windowed: Any, count: int) -> Any:
    return windowed.reshape(*windowed.shape[: -2 * count], -1, math.prod(windowed.shape[-count:]))


def _sliding(count: int, like: Like, size: Any, stride: Any, padding: Any, dilation: Any = (1,)) -> Rows:
    size, stride, padding, dilation = (
        per_axis(each, count) for each in (size, stride or size, padding, dilation)
    )

    def rows(x: Any, filling: Any) -> Any:
        axes = zip(like.shape[-count:], x.shape[-count:], size, stride, padding, dilation, strict=True)
        ends = [
            (pad, max((n - 1) * step + (k - 1) * gap + 1 - pad - length, 0))
            for n, length, k, step, pad, gap in axes
        ]
        return _flat(windows(x, size, stride, ends, dilation, filling=filling), count)

    return rows


def _adaptive(count: int, like: Like) -> Rows:
    def rows(x: Any, filling: Any) -> Any:
        index = []
        for axis, (outputs, length) in enumerate(zip(like.shape[-count:], x.shape[-count:], strict=True)):
            edges = np.arange(outputs + 1)[:, None] * length
            starts, ends = edges[:-1] // outputs, -(-edges[1:] // outputs)
            spans, shape = starts + np.arange((ends - starts).max()), [1] * (2 * count)
            shape[axis], shape[count + axis] = spans.shape
            index.append(np.where(spans < ends, spans, -1).reshape(shape))
        # The shorter windows are filled up from one more place at the end.
        widths = [(0, 0, 0)] * (x.ndim - count) + [(0, int(each.min() < 0), 0) for each in index]
        return _flat(padded(x, widths, filling)[(..., *index)], count)

    return rows


def _greatest(x: Any, count: int, rows_of: Rows) -> tuple[Any, Function]:
    rows, plane = rows_of(track(x).astype(float), -np.inf).copy(), x.shape[-count:]

    def indices() -> Any:
        numbers = rows_of(np.arange(math.prod(plane)).reshape(plane), -1)
        return np.take_along_axis(np.broadcast_to(numbers, rows.shape), rows.argmax(-1, keepdims=True), -1)

    return rows.max(-1), indices


def _average(rows: Any, counts: np.ndarray) -> Any:
    return rows.mean(-1) if (counts == rows.shape[-1]).all() else rows.sum(-1) / counts


def _max_pool_with_indices(
    count: int,
    like: Like,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    return _greatest(x, count, _sliding(count, like, size, stride, padding, dilation))


def _avg_pool(
    count: int,
    like: Like,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    rows_of, counted = _sliding(count, like, size, stride, padding), np.ones(x.shape[-count:], int)
    if divisor is not None:
        return rows_of(x, 0).sum(-1) / divisor
    if not count_padding:
        return _average(rows_of(x, 0), rows_of(counted, 0).sum(-1))
    # What `ceil_mode` adds beyond the padding never counts.
    counted = np.pad(counted, [(pad, pad) for pad in per_axis(padding, count)], constant_values=1)
    return _average(rows_of(x, 0), _sliding(count, like, size, stride, (0,))(counted, 0).sum(-1))


def _adaptive_avg_pool(count: int, like: Like, x: Any, size: Any) -> Any:
    rows_of = _adaptive(count, like)
    return _average(rows_of(x, 0), rows_of(np.ones(x.shape[-count:], int), 0).sum(-1))


def _adaptive_max_pool(count: int, like: Like, x: Any, size: Any) -> Any:
    return _greatest(x, count, _adaptive(count, like))


def _interpolated(name: str, like: Like, x: Any, size: Any, corners: bool, *scales: Any) -> Any:
    """One axis at a time. torch's own op gives the weights, as what it makes of an identity matrix."""
    count, op = x.ndim - 2, getattr(torch.ops.aten, name).default
    scales = (*scales, *[None] * count)[:count]
    for axis in reversed(range(count)):
        length = x.shape[2 + axis]

        def only_here(value: Any, elsewhere: Any, axis: int = axis) -> list[Any]:
            return [value if other == axis else elsewhere for other in range(count)]

        # The other axes have two elements, as torch's antialiasing goes wrong at a width of one.
        identity = torch.eye(length, dtype=torch.float64).view(1, length, *only_here(length, 1))
        identity = identity.expand(1, length, *only_here(length, 2))
        response = op(identity, only_here(size[axis], 2), corners, *only_here(scales[axis], None))
        matrix = response.numpy()[(0, slice(None), *only_here(slice(None), 0))].T
        used = np.argsort(matrix == 0, 1, kind="stable")[:, : max((matrix != 0).sum(1).max(), 1)]
        weights = np.take_along_axis(matrix, used, 1)
        neighbours = np.moveaxis(x, 2 + axis, -1)[..., np.where(weights == 0, used[:, :1], used)]
        rounded = Tracked(folding.weights(weights, registers_for(like.dtype))) if is_followed() else weights
        x = np.moveaxis((neighbours * rounded).sum(-1), -1, 2 + axis)
    return x


for _count in (1, 2, 3):
    _with_indices = functools.partial(_max_pool_with_indices, _count)
    add(Form.SHAPED, {f"max_pool{_count}d": lambda *given, pool=_with_indices: pool(*given)[0]})
    if _count > 1:  # torch spells the others in one dimension with those in two
        add(
            Form.SHAPED,
            {
                f"max_pool{_count}d_with_indices": _with_indices,
                f"avg_pool{_count}d": functools.partial(_avg_pool, _count),
                f"_adaptive_avg_pool{_count}d": functools.partial(_adaptive_avg_pool, _count),
                f"adaptive_max_pool{_count}d": functools.partial(_adaptive_max_pool, _count),
            },
        )

_INTERPOLATIONS = """
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
add(
    Form.SHAPED,
    {f"{name}.default": functools.partial(_interpolated, name) for name in _INTERPOLATIONS.split()},
)
