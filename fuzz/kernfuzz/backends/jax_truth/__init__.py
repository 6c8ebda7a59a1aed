"""A jax function as a truth: each of its primitives is computed by the numpy front end of the judge."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from kernfuzz.backends.jax_truth.arrays import FLOAT64
from kernfuzz.backends.jax_truth.tracing import RandomReference, Trace
from kernfuzz.backends.references import with_native
from kernfuzz_oracles import DeclarationError, Unfollowable, is_float, numpy_dtype
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.tracked import Tracked
from kernfuzz_oracles.graph.node import CURRENT, Graph, current, recording
from kernfuzz_oracles.graph.rules import rules_for


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(fn):
        raise DeclarationError(f"from_jax takes a function, not {fn!r}")
    # Out of reach of the stand-ins for numpy, which would hand jax arrays that it cannot take.
    hidden = SimpleNamespace(fn=fn)

    # Without a jitted function's attributes, which are jax's.
    @functools.wraps(fn, updated=())
    def truth(*arguments: Any, **options: Any) -> Any:
        if CURRENT.graph is None or CURRENT.graph.plain:
            return _plain(hidden.fn, arguments, options)
        return _followed(hidden.fn, arguments, options)

    return with_native(truth, "jax", fn)


def _stored_as(array: Any) -> np.dtype[Any] | None:
    """The dtype in which the kernel gets an input."""
    if not is_float(array.dtype):
        return None
    if isinstance(array, np.ndarray):
        return numpy_dtype(current().dtype) if array.dtype == FLOAT64 else array.dtype
    node = array.read()
    # Another truth may have computed it.
    return numpy_dtype(node.params[0].name if node.op == "input" else current().dtype)


def _followed(fn: Callable[..., Any], arguments: Any, options: Any) -> Any:
    leaves, tree = jax.tree.flatten((arguments, list(options.values())))
    dtypes = {
        at: _stored_as(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tracked | np.ndarray)
    }
    trace = Trace([dtype for dtype in dtypes.values() if dtype is not None])
    for at, dtype in dtypes.items():
        leaves[at] = trace.array(leaves[at].copy(), dtype)
    arguments, values = tree.unflatten(leaves)

    def run(*, jit: bool) -> Any:
        with trace.running(jit=jit):
            return _each(fn(*arguments, **dict(zip(options, values, strict=True))), result)

    def result(thing: Any) -> Any:
        return trace.stage_value(thing).value.copy() if isinstance(thing, jax.Array) else thing

    try:
        return run(jit=False)
    except ValueError as error:
        if "zero-length scan" not in str(error):
            raise
    return run(jit=True)  # jax has to trace the body of a loop of no steps, for the shapes of its results


def _each(thing: Any, change: Callable[[Any], Any]) -> Any:
    """As jax.tree.map, which would sort a dict's keys."""
    if isinstance(thing, dict):
        return {key: _each(value, change) for key, value in thing.items()}
    if isinstance(thing, list | tuple):
        return (list if isinstance(thing, list) else tuple)(_each(item, change) for item in thing)
    return change(thing)


def _plain(fn: Callable[..., Any], arguments: Any, options: Any) -> Any:
    """Values with no budget: for a direct call, or where every output has a plain tolerance."""
    try:
        with recording(Graph(rules_for("float64", None))):
            return _each(_followed(fn, arguments, options), lambda thing: _copied(nominal(thing)))
    except RandomReference:
        raise
    except Unfollowable:
        pass
    # jax itself has the steps that the table lacks.
    with jax.enable_x64(True), jax.disable_jit(), jax.default_device("cpu"):
        given, named = _each([arguments, options], _on_device)
        return _each(fn(*given, **named), lambda thing: None if thing is None else np.array(thing))


def _copied(thing: Any) -> Any:
    return np.array(thing) if isinstance(thing, np.ndarray | np.generic) else thing


def _on_device(thing: Any) -> Any:
    return jax.numpy.asarray(thing) if isinstance(thing, np.ndarray) else thing
