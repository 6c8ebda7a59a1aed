"""Constants, and ops that move lanes about. An axis along which nothing varies keeps length 1 if it can."""

import functools
import re
from typing import Any

import numpy as np

from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.table import Function, Nature, models, whole

pure = functools.partial(models, nature=Nature.PURE)


def _literal(text: str, dtype: np.dtype) -> np.ndarray:
    """Floats that have no short decimal form are printed as their bits."""
    if text.startswith("0x"):
        return np.array(int(text, 16), BITS[dtype.itemsize]).view(dtype)
    if dtype.kind == "b":
        return np.array(text.lower() not in ("false", "0"))
    return np.array(int(text) if dtype.kind == "i" else float(text)).astype(dtype)


@pure("arith.constant")
def _constant(op: Op) -> Function:
    text, dtype, tile = str(op.attributes["value"]).partition(" : ")[0], op.type.dtype, op.type.shape
    literals = re.findall(r"[^\s\[\],]+", text.removeprefix("dense<").removesuffix(">"))
    if literals[0].startswith("0x") and len(literals[0]) > 2 + 2 * dtype.itemsize:  # the bytes of a long list
        values = np.frombuffer(bytes.fromhex(literals[0][2:]), dtype)
    else:
        values = np.stack([_literal(each, dtype) for each in literals])
    return lambda: values.reshape(1, *(tile if values.size > 1 else [1] * len(tile)))


@pure("ub.poison")
def _poison(op: Op) -> Function:
    value = np.zeros((1,) * (1 + len(op.type.shape)), op.type.dtype)
    return lambda: value


@pure("tt.make_range")
def _range(op: Op) -> Function:
    return lambda: np.arange(op.attributes["start"], op.attributes["end"], dtype=np.int32)[None]


@pure("tt.splat", "tt.unsplat")
def _splat(op: Op) -> Function:
    shape = (-1, *[1] * len(op.type.shape))
    return lambda x: x.reshape(shape)


@pure("tt.broadcast")
def _broadcast(op: Op) -> Function:
    return lambda x: x


@pure("tt.expand_dims")
def _expand(op: Op) -> Function:
    axes: Any = (*[slice(None)] * (op.attributes["axis"] + 1), None)
    return lambda x: x[axes]


@pure("tt.reshape")
def _reshape(op: Op) -> Function:
    old, new = op.operand(0).shape, op.type.shape
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return lambda x: whole(x, old).reshape(-1, *new)
    # Only axes of length 1 come and go.
    sources = iter(axis for axis, size in enumerate(old, 1) if size > 1)
    axes = [next(sources) if size > 1 else None for size in new]
    return lambda x: x.reshape(len(x), *[1 if axis is None else x.shape[axis] for axis in axes])


@pure("tt.trans")
def _transpose(op: Op) -> Function:
    order = (0, *(axis + 1 for axis in op.attributes["order"]))
    return lambda x: x.transpose(order)


@pure("tt.join")
def _join(op: Op) -> Function:
    return lambda a, b: np.stack(np.broadcast_arrays(a, b), -1)


@pure("tt.split")
def _split(op: Op) -> Function:
    return lambda x: (x[..., 0], x[..., -1])


@pure("tt.cat")
def _concatenate(op: Op) -> Function:
    tile = op.operand(0).shape
    return lambda a, b: np.concatenate([whole(each, tile, max(len(a), len(b))) for each in (a, b)], 1)


@pure("tt.gather")
def _gather(op: Op) -> Function:
    axis = op.attributes["axis"] + 1
    return lambda x, index: np.take_along_axis(x, index % np.int64(x.shape[axis]), axis)


@pure("tt.histogram")
def _histogram(op: Op) -> Function:
    tile, (bins,), dtype = op.operand(0).shape, op.type.shape, op.type.dtype

    def count(values: np.ndarray, mask: Any = True) -> np.ndarray:
        """Values that have no bin go to one more, which is dropped."""
        kept = whole(np.where(mask & (values >= 0) & (values < bins), values.astype(np.int64), bins), tile)
        kept = kept.reshape(len(kept), -1) + (bins + 1) * np.arange(len(kept))[:, None]
        counts = np.bincount(kept.reshape(-1), minlength=len(kept) * (bins + 1))
        return counts.reshape(-1, bins + 1)[:, :bins].astype(dtype)

    return count
