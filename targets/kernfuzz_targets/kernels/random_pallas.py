"""Random bits made inside a TPU kernel, in Pallas: threefry, Philox and the hardware's generator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Shape = tuple[int, ...]
Generator = Callable[[jax.Array, jax.Array, Shape], jax.Array]


@functools.partial(jax.jit, static_argnames=("generator", "shape"))
def _launch(generator: Generator, key: jax.Array, shape: Shape) -> jax.Array:
    def kernel(key_ref: Any, bits_ref: Any) -> None:
        bits_ref[...] = generator(key_ref[0], key_ref[1], shape)

    scalars = pl.BlockSpec(memory_space=pltpu.SMEM)
    result = jax.ShapeDtypeStruct(shape, jnp.uint32)
    return pl.pallas_call(kernel, result, in_specs=[scalars], name=generator.__name__)(key)


def bits(generator: Generator, seed: int, stream: int, shape: Shape) -> jax.Array:
    """Run one of the generators below in a kernel. It gets the seed and the stream as int32."""
    return _launch(generator, np.array([seed, stream], np.uint32).view(np.int32), shape)


def threefry(seed: jax.Array, stream: jax.Array, shape: Shape) -> jax.Array:
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), stream)
    return jax.random.bits(key, shape, jnp.uint32)


def hardware(seed: jax.Array, stream: jax.Array, shape: Shape) -> jax.Array:
    pltpu.prng_seed(seed, stream)
    return pltpu.prng_random_bits(shape).astype(jnp.uint32)


def _high_word(multiplier: int, x: jax.Array, carry: bool) -> jax.Array:
    """The upper half of a 64-bit product, from 16-bit halves: the TPU has no such multiply."""
    low, high = x & 0xFFFF, x >> 16
    middle = high * (multiplier & 0xFFFF)
    if carry:
        middle += low * (multiplier & 0xFFFF) >> 16
    other = low * (multiplier >> 16) + (middle & 0xFFFF)
    return high * (multiplier >> 16) + (middle >> 16) + (other >> 16)


def philox(seed: jax.Array, stream: jax.Array, shape: Shape, carry: bool = True) -> jax.Array:
    quarter = (shape[0] // 4, shape[1])
    row, column = (jax.lax.broadcasted_iota(jnp.int32, quarter, axis) for axis in (0, 1))
    a = (row * shape[1] + column).astype(jnp.uint32)
    b = c = d = jnp.zeros(quarter, jnp.uint32)
    first_key, second_key = seed.astype(jnp.uint32), stream.astype(jnp.uint32)
    for _ in range(10):
        a, b, c, d = (
            _high_word(0xCD9E8D57, c, carry) ^ b ^ first_key,
            c * np.uint32(0xCD9E8D57),
            _high_word(0xD2511F53, a, carry) ^ d ^ second_key,
            a * np.uint32(0xD2511F53),
        )
        first_key, second_key = first_key + np.uint32(0x9E3779B9), second_key + np.uint32(0xBB67AE85)
    return jnp.concatenate([a, b, c, d])


def philox_without_carry(seed: jax.Array, stream: jax.Array, shape: Shape) -> jax.Array:
    return philox(seed, stream, shape, carry=False)
