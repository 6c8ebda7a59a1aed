"""References in jax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from kernfuzz.backends.references import Framework, Inputs, Ran
from kernfuzz.errors import OutOfRange

# How tracing says that the reference acts on its inputs' values.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
SENTINELS = (-1, -100)
OUT_OF_RANGE = (
    "jax clamps or drops an index here, and kf.pair finds the bound of an index by that. Give an example "
    "with indices in range, or -1 or -100. To fuzz others, raise below= in the printed declaration"
)


def _split(function: Callable[..., Any], inputs: Inputs) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function of its arrays alone, and those."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    return functools.partial(function, **{n: v for n, v in inputs.items() if n not in arrays}), arrays


def _without_sentinels(array: np.ndarray) -> np.ndarray:
    return np.where(np.isin(array, SENTINELS), 0, array) if array.dtype.kind == "i" else array


class _Jax(Framework):
    name, decorator = "jax", "from_jax"

    def as_truth(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from kernfuzz.backends.jax_truth import from_jax

        return from_jax(function)

    def run(self, function: Callable[..., Any], inputs: Inputs) -> Ran:
        """jax clamps or drops an index that is out of range. Here that raises, as it does elsewhere.

        But not for a usual sentinel, as jax users count on its being dropped or filled.
        """
        bound, arrays = _split(function, inputs)
        with jax.default_device(jax.devices("cpu")[0]):
            try:
                checked = jax.jit(checkify.checkify(bound, checkify.index_checks))
                error, result = checked(**arrays)
                if error.get() and checked(**{n: _without_sentinels(a) for n, a in arrays.items()})[0].get():
                    raise OutOfRange(OUT_OF_RANGE)
            except _NEEDS_VALUES:
                result = bound(**jax.device_put(arrays))
        return Ran(jax.tree.map(np.asarray, result))

    def try_out(self, function: Callable[..., Any], inputs: Inputs) -> tuple[str, ...]:
        """Without indices, tracing is enough, and saves a compilation."""
        bound, arrays = _split(function, inputs)
        if any(array.dtype.kind in "iu" for array in arrays.values()):
            return self.run(function, inputs).mutated
        try:
            jax.eval_shape(bound, **arrays)
        except _NEEDS_VALUES:
            self.run(function, inputs)
        return ()


FRAMEWORK = _Jax()
