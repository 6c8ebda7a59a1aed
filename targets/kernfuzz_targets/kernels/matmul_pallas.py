"""Matmul for a TPU, in Pallas: one right-hand side, loaded once, serves two blocks of rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

BLOCK = 16  # rows of bfloat16 in a vector register
TILE = 2 * BLOCK


@functools.partial(jax.jit, static_argnames="transposed")
def matmul(lhs: jax.Array, rhs: jax.Array, transposed: bool = False) -> jax.Array:
    """lhs @ rhs in float32, or lhs @ rhs.T."""
    (rows, depth), columns = lhs.shape, rhs.shape[0 if transposed else 1]
    contracted = (((1,), (1 if transposed else 0,)), ((), ()))
    # By default the matrix unit rounds float32 operands to bfloat16.
    precision = jax.lax.Precision.HIGHEST if lhs.dtype == jnp.float32 else None

    def matmul_kernel(lhs_ref: Any, rhs_ref: Any, out_ref: Any) -> None:
        operand = rhs_ref[...]
        for start in range(0, TILE, BLOCK):
            block = pl.ds(start, BLOCK)
            out_ref[block, :] = jax.lax.dot_general(
                lhs_ref[block, :], operand, contracted, precision, jnp.float32
            )

    return pl.pallas_call(
        matmul_kernel,
        jax.ShapeDtypeStruct((rows, columns), jnp.float32),
        grid=(pl.cdiv(rows, TILE),),
        in_specs=[
            pl.BlockSpec((TILE, depth), lambda step: (step, 0)),
            pl.BlockSpec(rhs.shape, lambda _: (0, 0)),
        ],
        out_specs=pl.BlockSpec((TILE, columns), lambda step: (step, 0)),
    )(lhs, rhs)
