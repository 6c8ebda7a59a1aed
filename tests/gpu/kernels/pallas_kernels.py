"""One Pallas kernel, compiled for the GPU and interpreted on it."""

import functools

import jax
from doubling import double
from jax.experimental import pallas as pl

import kernfuzz as kf

WHOLE_TILES = {"backend": "jax", "dims": {"size": kf.Dim.of("size", 128, 256)}}


def body(x, out):
    out[...] = 2 * x[...]


@functools.partial(jax.jit, static_argnames="interpret")
def twice(x, interpret):
    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=interpret)(x)


@kf.target(double, **WHOLE_TILES)
def pallas_compiled(x):
    return twice(x, interpret=False)


@kf.target(double, **WHOLE_TILES)
def pallas_interpreted(x):
    return twice(x, interpret=True)
