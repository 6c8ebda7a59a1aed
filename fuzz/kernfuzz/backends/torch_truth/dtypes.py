"""The dtypes that tensors report, and what a conversion means. Float values are always held in float64."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernfuzz_oracles import FLOAT_DTYPES, Format, cast, format_of, numpy_dtype
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.operands import note_widening
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import Tracked, held_narrow, track
from kernfuzz_oracles.formats import FLOAT32
from kernfuzz_oracles.graph.node import CURRENT, current


def is_followed() -> bool:
    """Whether steps are recorded. If not, floats are plain arrays too."""
    return CURRENT.graph is not None and not CURRENT.graph.plain


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def in_numpy(dtype: Any) -> np.dtype[Any]:
    """The dtype of the array that holds such a tensor's values."""
    if dtype.is_complex:
        return np.dtype(complex)
    return np.dtype(np.float64) if dtype.is_floating_point else numpy_dtype(name_of(dtype))


def widened(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@functools.cache
def _computed_in(name: str) -> Any:
    return getattr(torch, name) if name in FLOAT_DTYPES and not name.startswith("float8") else torch.float32


def of_case() -> Any:
    return _computed_in("float64" if CURRENT.graph is None else CURRENT.graph.dtype)


def of_input(array: Any) -> Any:
    """The dtype that the kernel gets this input in."""
    if isinstance(array, Tracked) and (node := array.elements()).op == "input":
        return getattr(torch, node.params[0].name)
    if array.dtype == np.float64:
        return of_case()
    return getattr(torch, array.dtype.name)


def of_result(array: Any, operands: Sequence[Any]) -> Any:
    """torch's promotion: among floats, tensors with dimensions decide, and then those without."""
    kind = array.dtype.kind
    if kind in "biu":
        return getattr(torch, array.dtype.name)
    floats = [each for each in operands if each.dtype.is_floating_point or each.dtype.is_complex]
    deciding = {each.dtype.to_real() for each in [each for each in floats if each.dim()] or floats}
    real = functools.reduce(torch.promote_types, deciding) if deciding else torch.get_default_dtype()
    return real if kind == "f" else torch.complex128 if real is torch.float64 else torch.complex64


def _is_8_bit(dtype: Any) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize == 1)


def converted(array: Any, source: Any, target: Any) -> Any:
    """A cast to 16 bits or more permits a rounding. One to fp8 or to an integer is part of the op."""
    if source is target:
        return array
    if target.is_complex:
        return (track(array) if is_followed() else array).astype(complex)
    if source.is_complex and target is not torch.bool:
        array = array.real
    if not target.is_floating_point:
        return array.astype(in_numpy(target))
    if _is_8_bit(target):
        if name_of(target) not in FLOAT_DTYPES:
            raise unfollowable(f"a cast to {target}", "Round with kf.cast in a numpy truth.")
        return cast(track(array) if is_followed() else array, name_of(target))
    if target.itemsize > source.itemsize:
        note_widening(array)
    return track(array).astype(numpy_dtype(name_of(target))) if is_followed() else array.astype(np.float64)


@functools.cache
def _is_narrower(dtype: Any, case: Any) -> bool:
    if not dtype.is_floating_point or _is_8_bit(dtype):
        return False
    return format_of(name_of(dtype)).mantissa_bits < format_of(name_of(case)).mantissa_bits


def registers_for(dtype: Any) -> Format:
    """Those in which torch makes a tensor of this dtype, unless the case's are narrower."""
    return current().rules.wide if dtype is torch.float64 else FLOAT32


def noted(array: Any, dtype: Any) -> Any:
    """A result that torch holds in this dtype, where the truth has it in float64."""
    if dtype is torch.float32 and is_followed() and of_case() is torch.float64:
        return track(array).astype(np.float32)
    if dtype in (torch.float16, torch.bfloat16):
        return held_narrow(array, numpy_dtype(name_of(dtype)))
    return array


def stored(array: Any, dtype: Any) -> Any:
    """An op's result. Where the reference works in less than the case's dtype, so may a kernel."""
    if isinstance(array, Tracked) and _is_narrower(dtype, of_case()):
        return array.astype(numpy_dtype(name_of(dtype)))
    if isinstance(array, Complex):
        return array
    return cast(array, name_of(dtype)) if _is_8_bit(dtype) else noted(array, dtype)
