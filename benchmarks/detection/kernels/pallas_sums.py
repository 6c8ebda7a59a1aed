"""A Pallas kernel. There is only one, as the TPU interpreter compiles for most of a second at each shape."""

import functools

import kernfuzz as kf

from .. import ops
from ..planting import needs, planted

TILE = (8, 128)


@functools.cache
def _row_sum(fault):
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl

    def kernel(x_ref, out_ref):
        first = pl.program_id(1) == 0
        if fault == "zeroed_once":
            first &= pl.program_id(0) == 0

        @pl.when(first)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        x = x_ref[...].astype(jnp.bfloat16).astype(jnp.float32) if fault == "bfloat16_pass" else x_ref[...]
        out_ref[...] += x.sum(1, keepdims=True)

    @jax.jit
    def launch(x):
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((len(x), 1), x.dtype),
            grid=(len(x) // TILE[0], x.shape[1] // TILE[1]),
            in_specs=[pl.BlockSpec(TILE, lambda i, j: (i, j))],
            out_specs=pl.BlockSpec((TILE[0], 1), lambda i, _: (i, 0)),
        )(x)[:, 0]

    return launch


@planted(
    ops.row_sum,
    "pallas",
    {"zeroed_once": needs("dirty shape", lambda c: c.rows > 8, rows=16), "bfloat16_pass": needs("values")},
    dims={"rows": kf.Dim("rows", 8, 24, multiple_of=8), "cols": kf.Dim("cols", 128, 256, multiple_of=128)},
)
def row_sum_over_grid(x, fault=""):
    return _row_sum(fault)(x)
