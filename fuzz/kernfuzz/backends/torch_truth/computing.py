"""One op that computes: its entry's values, in tensors that are shaped and typed as torch's would be."""

import functools
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.torch_truth import dtypes, native, tensors
from kernfuzz.backends.torch_truth.native import Like, swapped
from kernfuzz.backends.torch_truth.table import Entry, Form
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.tracked import track

# They only look at their operands, so they need no entry.
_INSPECTIONS = ("equal", "allclose", "isin")
# Where an elementwise op takes a mask. Other booleans are numbers to it.
_MASK_AT = {"where": 0, "masked_fill": 1}


class Unmapped(Exception):
    """An op has no entry, and its operands have radii."""


def _is_plain(array: Any) -> bool:
    return isinstance(array, np.ndarray)


def _depends_on_floats(array: Any) -> bool:
    if isinstance(array, Complex):
        return _depends_on_floats(array.real) or _depends_on_floats(array.imag)
    return tensors.is_computed(array)


def _several(results: Any) -> Any:
    return results if isinstance(results, tuple | list) else [results]


def _is_float(real: Any) -> bool:
    return isinstance(real, torch.Tensor) and (real.is_floating_point() or real.is_complex())


def _dtype(real: Any, operands: list[Any], asked: Any) -> Any:
    if not _is_float(real):
        return real.dtype
    if asked is not None and asked.is_complex == real.is_complex():
        return asked
    return dtypes.of_result(np.empty(0, dtypes.in_numpy(real.dtype)), operands)


def _as_torch_made_them(reals: Any, operands: list[Any], asked: Any) -> Any:
    adopted = swapped(lambda real: native.adopted(real, _dtype(real, operands, asked)), reals)
    return tuple(adopted) if isinstance(reals, tuple) else adopted


def _fitted(array: Any, real: Any, dtype: Any) -> Any:
    """A result in the shape, layout and dtype of torch's own."""
    if not real.numel():
        return native.adopted(real, dtype)
    shape = tuple(real.shape)

    def finished(array: Any) -> Any:
        array = array if array.shape == shape else array.reshape(shape)
        held = dtypes.in_numpy(dtype)
        return dtypes.stored(array if array.dtype == held else array.astype(held), dtype)

    if callable(array):
        return tensors.holding(lambda: finished(array()), shape, dtype)
    return tensors.fresh(finished(array), dtype, tensors.order_of(real))


@functools.cache
def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def _direct(op: Any, array: Any, operands: list[Any]) -> Any:
    dtype, order = dtypes.of_result(array, operands), None
    if _is_pointwise(op):
        # The result is laid out as the first operand that has its shape is.
        first = next((each for each in operands if each.shape == array.shape), None)
        order = None if first is None else tensors.order_of(first)
    return tensors.fresh(dtypes.stored(array, dtype), dtype, order)


def compute(op: Any, entry: Entry | None, arguments: list[Any], options: dict[str, Any]) -> Any:
    operands: list[Any] = []
    arrays: list[Any] = []

    def read(tensor: Any) -> Any:
        operands.append(tensor)
        arrays.append(tensors.read(tensor))
        return arrays[-1]

    given = [swapped(read, argument) for argument in arguments]
    named = {name: swapped(read, value) for name, value in options.items() if name != "dtype"}
    asked, plain = options.get("dtype"), all(map(_is_plain, arrays))
    if entry is None:
        if any(map(_depends_on_floats, arrays)) and op.overloadpacket.__name__ not in _INSPECTIONS:
            raise Unmapped
        for operand in operands:
            tensors.settled(operand)
        return _as_torch_made_them(native.run(op, arguments, options), operands, asked)
    if entry.form is Form.DIRECT and not plain:
        return _direct(op, entry.function(*given, **named), operands)
    reals = native.run(op, arguments, options)
    if not isinstance(reals, torch.Tensor | tuple | list):
        return entry.function(*given, **named)
    floats = any(map(_is_float, _several(reals)))
    empty = not any(real.numel() for real in _several(reals))
    if empty or not operands or (plain and not (floats and dtypes.is_followed())):
        return _as_torch_made_them(reals, operands, asked)
    if entry.form is Form.DIRECT:
        # Floats made of integers, such as the sines of positions, have a kernel's errors too.
        mask = _MASK_AT.get(op.overloadpacket.__name__.removesuffix("_"))
        given = [
            track(each).astype(float) if _is_plain(each) and place != mask else each
            for place, each in enumerate(given)
        ]
    elif entry.form is Form.SHAPED:
        first = _several(reals)[0]
        given = [Like(tuple(first.shape), _dtype(first, operands, asked)), *given]
    elif entry.form is Form.MOVING:
        given = [op, *given]
    results = entry.function(*given, **named)
    if isinstance(reals, torch.Tensor):
        return _fitted(results, reals, _dtype(reals, operands, asked))
    pairs = zip(results, reals, strict=True)
    return type(reals)([_fitted(array, real, _dtype(real, operands, asked)) for array, real in pairs])
