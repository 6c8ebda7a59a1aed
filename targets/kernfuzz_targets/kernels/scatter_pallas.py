"""Row and lane scatters for a TPU, in Pallas."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def _one_core() -> Any:
    if jax.__version_info__ >= (0, 11):
        return pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
    return pltpu.create_tensorcore_mesh("core", num_cores=1)


@functools.partial(jax.jit, static_argnames="last_wins")
def scatter_rows(table: jax.Array, rows: jax.Array, updates: jax.Array, last_wins: bool = False) -> jax.Array:
    """One DMA a row into the table's Ref, all issued before any is awaited.

    Two DMAs to one row race. With `last_wins`, an update that a later one would overwrite is not sent.
    """
    count = rows.shape[0]
    if last_wins:
        overwritten = jnp.triu(rows[:, None] == rows[None, :], 1).any(axis=1)
        rows = jnp.where(overwritten, -1, rows)

    def kernel(table_ref: Any, rows_ref: Any, updates_ref: Any, scalars: Any, semaphore: Any) -> None:
        pltpu.sync_copy(rows_ref, scalars)

        def each_copy(action: str) -> None:
            @pl.loop(0, count)
            def _(update: jax.Array) -> None:
                row = scalars[update]

                @pl.when(row >= 0)
                def _() -> None:
                    source, destination = updates_ref.at[pl.ds(update, 1)], table_ref.at[pl.ds(row, 1)]
                    getattr(pltpu.make_async_copy(source, destination, semaphore), action)()

        each_copy("start")
        each_copy("wait")

    table_ref = jax.new_ref(table)
    scratch = [pltpu.SMEM((count,), jnp.int32), pltpu.SemaphoreType.DMA]
    pl.kernel(kernel, mesh=_one_core(), scratch_types=scratch, name="scatter_rows")(table_ref, rows, updates)
    return jax.freeze(table_ref)


SUBLANES = 8


def _by_tile(kernel: Any, x: jax.Array, lanes: jax.Array) -> jax.Array:
    """The TPU's gather works within one (8, 128) register."""
    tile = pl.BlockSpec((SUBLANES, x.shape[1]), lambda step: (step, 0))
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    grid = (x.shape[0] // SUBLANES,)
    return pl.pallas_call(kernel, result, grid=grid, in_specs=[tile, tile], out_specs=tile)(x, lanes)


@jax.jit
def set_lanes(x: jax.Array, lanes: jax.Array) -> jax.Array:
    """y[s, lanes[s, l]] = x[s, l] as it is written in jax. Mosaic has no scatter."""

    def set_lanes_kernel(x_ref: Any, lanes_ref: Any, y_ref: Any) -> None:
        sublanes = jax.lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
        y_ref[...] = jnp.zeros(x_ref.shape, x_ref.dtype).at[sublanes, lanes_ref[...]].set(x_ref[...])

    return _by_tile(set_lanes_kernel, x, lanes)


@jax.jit
def gather_lanes(x: jax.Array, sources: jax.Array) -> jax.Array:
    """y[s, l] = x[s, sources[s, l]]."""

    def gather_lanes_kernel(x_ref: Any, sources_ref: Any, y_ref: Any) -> None:
        y_ref[...] = jnp.take_along_axis(x_ref[...], sources_ref[...], axis=1, mode="promise_in_bounds")

    return _by_tile(gather_lanes_kernel, x, sources)
