"""Running jax code with each primitive replaced by its rule, at once, so that Python can branch on data."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace, take_current_trace

from kernfuzz.backends.jax_truth import (
    arrays,
    control,
    elementwise,
    indexing,
    linear_systems,
    moves,
    products,
    reductions,
)
from kernfuzz.backends.jax_truth.arrays import FLOAT32, FLOAT64, Array
from kernfuzz.backends.jax_truth.gradients import with_declared_gradient
from kernfuzz.backends.jax_truth.table import RULES
from kernfuzz_oracles import Unfollowable, format_of, is_float
from kernfuzz_oracles.following.refusal import truth_frame, unfollowable
from kernfuzz_oracles.following.tracked import Tracked, held_narrow, is_complex, track

# Importing them fills RULES.
_TABLES = (control, elementwise, indexing, linear_systems, moves, products, reductions)

# Libraries make keys that they never draw from, so those are left to jax. Only a draw is refused.
_OF_KEYS = ("random_seed", "random_split", "random_fold_in", "random_wrap", "random_unwrap")
_RANDOM = ("random_", "rng_", "threefry", "philox")
_ADVICE = {
    "pallas_call": "A reference is plain jax: the Pallas kernel is the target.",
    "reduce": "The usual reductions are followed, such as jnp.sum and jnp.max.",
    "reduce_window": "It is followed for lax.add from 0, lax.max from -inf and lax.min from inf.",
}
_WITHOUT_X64 = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}


class RandomReference(Unfollowable):
    """No tolerance is a way out of this."""


def _is_key(thing: Any) -> bool:
    return not isinstance(thing, Array) and jax.dtypes.issubdtype(
        jax.typeof(thing).dtype, jax.dtypes.prng_key
    )


def _refusal(name: str) -> Unfollowable:
    if not name.startswith(_RANDOM):
        return unfollowable(
            f"the jax primitive {name}", _ADVICE.get(name, "It may help to spell it with other ops.")
        )
    frame = truth_frame()
    place = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return RandomReference(
        f"the reference is random: it calls {name}{place}, and no kernel can be held to its draws. "
        "Turn dropout off, or make the noise or the mask an input."
    )


class Trace(jax.core.Trace):
    """One call of a reference, whose float inputs have these dtypes."""

    def __init__(self, dtypes: Sequence[np.dtype[Any]]) -> None:
        super().__init__()
        # Whether the kernel's jax has 64-bit types. The reference's always has, to keep its constants.
        self._wide = FLOAT64 in dtypes or bool(jax.config.jax_enable_x64)
        self.default_float = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self._narrowest = min((dtype.itemsize for dtype in dtypes), default=FLOAT32.itemsize)
        # By their ids. To unpack split keys, jax slices the integers under them, and those must stay its own.
        self._key_bits: dict[int, Any] = {}

    @contextlib.contextmanager
    def running(self, *, jit: bool = False) -> Iterator[None]:
        """All of these settings are the thread's own, and end with the block."""
        with jax.enable_x64(True), jax.disable_jit(not jit), set_current_trace(self):
            yield

    def _held_as(self, dtype: Any) -> np.dtype[Any]:
        if is_float(dtype) or dtype.kind == "c":
            return np.dtype(np.complex128) if dtype.kind == "c" else FLOAT64
        if dtype in arrays.SUB_BYTE:
            return np.dtype(np.int8)
        return dtype if self._wide else _WITHOUT_X64.get(dtype, dtype)

    def array(self, value: Any, stands_for: np.dtype[Any] | None = None, like: Any = None) -> Array:
        """`like` is jax's own description of it."""
        dtype = self._held_as(value.dtype if like is None else like.dtype)
        if dtype.kind == "c":
            value = value if is_complex(value) else value.astype(dtype)
        elif value.dtype != dtype:
            value = value.astype(dtype)
        aval = _aval(value.shape, dtype, like is not None and like.weak_type)
        return Array(self, aval, value, stands_for if dtype == FLOAT64 else None)

    def stage_value(self, thing: Any) -> Any:
        if isinstance(thing, Array) or _is_key(thing):
            return thing
        like = jax.typeof(thing)
        value = arrays.constant(np.asarray(thing), largest=format_of(self.default_float).largest)
        return self.array(value, None if like.weak_type or like.dtype == FLOAT64 else like.dtype, like)

    def _left_to_jax(self, primitive: Any, arguments: Any, params: dict[str, Any]) -> Any:
        given = [np.asarray(each) if isinstance(each, Array) else each for each in arguments]
        with jax.core.eval_context():
            result = primitive.bind(*given, **params)
            if primitive.name == "random_split":
                bits = jax.random.key_data(result)
                self._key_bits[id(bits)] = bits
        return result

    def process_primitive(self, primitive: Any, arguments: Any, params: dict[str, Any], /) -> Any:
        rule = RULES.get(primitive.name)
        of_keys = any(_is_key(each) or id(each) in self._key_bits for each in arguments)
        if primitive.name in _OF_KEYS or (rule and rule.kind != "control" and of_keys):
            return self._left_to_jax(primitive, arguments, params)
        if rule is None:
            raise _refusal(primitive.name)
        operands = [self.stage_value(each) for each in arguments]
        if rule.kind == "control":
            with set_current_trace(self):
                return rule.function(*operands, **params)
        # This is also where jax rejects operands that do not fit, in its own words.
        described, _ = primitive.abstract_eval(*(each.aval for each in operands), **params)
        values = rule.function(*(each.value for each in operands), **params)
        inherited = arrays.promoted(each.stands_for for each in operands)
        # The reference chose to compute in fewer bits than its inputs have.
        rounds = rule.kind == "arithmetic" and inherited is not None and inherited.itemsize < self._narrowest

        def result(value: Any, like: Any) -> Array:
            asked = is_float(like.dtype) and like.dtype != FLOAT64
            dtype = like.dtype if asked else inherited
            if dtype is not None and (asked or (rounds and like.dtype == FLOAT64)):
                value = arrays.rounded(value, dtype)
            elif dtype is not None and like.dtype == FLOAT64:
                value = held_narrow(value, dtype)
            return self.array(value, dtype, like)

        if primitive.multiple_results:
            return [result(*pair) for pair in zip(values, described, strict=True)]
        return result(values, described)

    def process_call(self, primitive: Any, function: Any, arguments: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return function.call_wrapped(*arguments)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        return self._custom("process_custom_jvp_call", primitive, function, *rest, **options)

    def process_custom_vjp_call(self, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        return self._custom("process_custom_vjp_call", primitive, function, *rest, **options)

    def _custom(self, method: str, primitive: Any, function: Any, *rest: Any, **options: Any) -> Any:
        """A function with a derivative of its own. In jax's functions it is the usual one, written stably.

        Its special functions are the exception: their steps have another slope at zero, as xlogy's have.
        """
        *derivatives, arguments = rest
        operands = [self.stage_value(each) for each in arguments]
        if any(map(_is_key, operands)):
            raise _refusal("random_bits")
        info = function.debug_info
        file = info.func_filename or ""
        in_jax = file.startswith(jax.__path__[0]) and not file.endswith("special.py")

        def call(*given: Any) -> Any:
            with take_current_trace() as trace:
                return getattr(trace, method)(primitive, function, *derivatives, given, **options)

        with set_current_trace(self):
            if not in_jax and any(each.needs_gradient() for each in operands):
                return with_declared_gradient(self, call, operands)
            results = function.call_wrapped(*operands)
        if in_jax and info.func_name == "logaddexp" and results[0].aval.dtype == FLOAT64:
            # As jax writes it, it has kinks where its operands are equal, which loosen its gradient.
            x, y = operands
            return [self.array(np.logaddexp(track(x.value), y.value), results[0].stands_for)]
        return results

    def through_numpy(self, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        """Call kernfuzz's own vocabulary, such as an opaque function, on what the arrays hold."""
        given = [each for each in jax.tree.leaves((arguments, options)) if isinstance(each, Array)]
        arguments, options = jax.tree.map(
            lambda each: each.value if isinstance(each, Array) else each, (arguments, options)
        )
        with jax.core.eval_context():
            returned = function(*arguments, **options)
        dtype = arrays.promoted(each.stands_for for each in given)
        return jax.tree.map(
            lambda each: self.array(each if isinstance(each, Tracked) else np.asarray(each), dtype), returned
        )


@functools.lru_cache(maxsize=1024)
def _aval(shape: tuple[int, ...], dtype: np.dtype[Any], weak: bool) -> Any:
    return jax.core.ShapedArray(shape, dtype, weak_type=weak)
