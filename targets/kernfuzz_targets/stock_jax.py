"""jax's own operators, each compiled as one program."""

import functools
from collections.abc import Callable
from typing import Any

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

DTYPES = ("float32", "bfloat16", "float16")


def jitted(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit`, put off until the first call so that listing targets does not import jax."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compiled() -> Any:
            import jax

            return jax.jit(function, static_argnames=static)

        return functools.wraps(function)(lambda **inputs: compiled()(**inputs))

    return decorate


@kf.target(ops.matmul, backend="jax", dtypes=DTYPES, grads=["a", "b"])
@jitted()
def jax_matmul(a: Any, b: Any) -> Any:
    import jax.numpy as jnp

    # On a GPU the default is tf32, and a product with a vector rounds each term to the dtype of its result.
    return jnp.matmul(a, b, precision="highest", preferred_element_type="float32").astype(a.dtype)


@kf.target(ops.softmax, backend="jax", dtypes=DTYPES, grads=["x"], nonfinite=True)
@jitted()
def jax_softmax(x: Any) -> Any:
    import jax

    return jax.nn.softmax(x.astype("float32")).astype(x.dtype)


@kf.target(ops.layer_norm, backend="jax", dtypes=DTYPES, grads=["x", "weight", "bias"])
@jitted()
def jax_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    import jax

    # The default algorithm, E[x²] − E[x]², cancels on data with an offset.
    standardized = jax.nn.standardize(x.astype("float32"), epsilon=EPSILON, algorithm="stable")
    return (standardized * weight + bias).astype(x.dtype)


@kf.target(ops.scatter_add, backend="jax", dtypes=DTYPES, grads=["table", "updates"])
@jitted()
def jax_scatter_add(table: Any, rows: Any, updates: Any) -> Any:
    return table.astype("float32").at[rows].add(updates.astype("float32")).astype(table.dtype)


@kf.target(ops.attention, backend="jax", dtypes=DTYPES, grads=["q", "k", "v"])
@jitted("causal")
def jax_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    import jax

    tokens_first = (x.swapaxes(1, 2).astype("float32") for x in (q, k, v))
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*tokens_first, is_causal=causal).swapaxes(1, 2).astype(q.dtype)


@kf.target(ops.top_k, backend="jax", dtypes=DTYPES, grads=["x"])
@jitted("k")
def jax_top_k(x: Any, k: int) -> Any:
    import jax

    return tuple(jax.lax.top_k(x, k))
