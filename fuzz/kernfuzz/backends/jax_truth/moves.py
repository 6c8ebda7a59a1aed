"""Primitives that make or move elements, at positions that do not depend on the data."""

from typing import Any

import numpy as np

from kernfuzz.backends.jax_truth.table import map_each, maps
from kernfuzz_oracles.following.windows import padded

# They say where or how an array is kept, and leave its values alone.
map_each("exact", dict.fromkeys(("copy", "name", "sharding_constraint"), lambda x: x))
map_each("exact", dict.fromkeys(("device_put", "optimization_barrier"), lambda *arrays: arrays))
# Printing is left out, as a truth runs thousands of times.
map_each("exact", dict.fromkeys(("debug_print", "debug_callback"), lambda *arrays: ()))


@maps("exact", "iota")
def _iota(*, shape: tuple[int, ...], dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=(dimension,))


@maps("exact", "empty")
def _empty(*, shape: tuple[int, ...], **_: Any) -> Any:
    return np.zeros(shape, bool)


@maps("exact", "broadcast_in_dim")
def _broadcast(x: Any, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(broadcast_dimensions).tolist()) if x.ndim > 1 else x
    return np.broadcast_to(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@maps("exact", "reshape")
def _reshape(x: Any, *, new_sizes: tuple[int, ...], dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


@maps("exact", "squeeze")
def _squeeze(x: Any, *, dimensions: tuple[int, ...], **_: Any) -> Any:
    return np.squeeze(x, tuple(dimensions))


@maps("exact", "transpose")
def _transpose(x: Any, *, permutation: tuple[int, ...], **_: Any) -> Any:
    return x.transpose(permutation)


@maps("exact", "rev")
def _reverse(x: Any, *, dimensions: tuple[int, ...], **_: Any) -> Any:
    return np.flip(x, tuple(dimensions))


@maps("exact", "tile")
def _tile(x: Any, *, reps: tuple[int, ...], **_: Any) -> Any:
    return np.tile(x, reps)


@maps("exact", "slice")
def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@maps("exact", "concatenate")
def _concatenate(*parts: Any, dimension: int, **_: Any) -> Any:
    return np.concatenate(parts, dimension)


@maps("exact", "stack")
def _stack(*parts: Any, axis: int, **_: Any) -> Any:
    return np.stack(parts, axis)


@maps("exact", "split")
def _split(x: Any, *, sizes: tuple[int, ...], axis: int, **_: Any) -> Any:
    return np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)


@maps("exact", "unstack")
def _unstack(x: Any, *, axis: int, **_: Any) -> Any:
    return list(np.moveaxis(x, axis, 0))


@maps("exact", "pad")
def _pad(x: Any, filling: Any, *, padding_config: Any, **_: Any) -> Any:
    return padded(x, padding_config, filling)
