"""Expanding a case into the values that the truth and the kernel get."""

import math
from typing import Any

import numpy as np

from kernfuzz.data.recipe import GRAD_OUT, ArrayRecipe, Case, Recipe, json_text
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.inputs import ArrayInput, Choice, Derived, DType, Indices, Offsets, Seed, Tensor
from kernfuzz.declare.sizes import Shape, Size, shape_of, size_of
from kernfuzz.declare.target import Target
from kernfuzz.generate.profile import tensor_of
from kernfuzz.patterns.indices import make_indices, make_offsets
from kernfuzz.patterns.layouts import as_layout_holds
from kernfuzz.patterns.values import make_values, representable_range
from kernfuzz_oracles import Discard, is_float, round_to

_NARROW = {"int64": "int32", "uint64": "uint32"}
UNDECLARED = "are outside its declaration"


def dim_values(target: Target, recipe: Recipe) -> dict[str, Any]:
    """The dims as the user's functions name them: an int each, or a tuple for a Shape."""
    return {
        name: shape_of([dim], recipe.dims) if isinstance(dim, Shape) else recipe.dims[name]
        for name, dim in target.dims.items()
    }


def scalar_inputs(target: Target, recipe: Recipe) -> dict[str, Any]:
    """The inputs that are neither arrays nor derived."""
    inputs: dict[str, Any] = {}
    for name, spec in target.inputs.items():
        if isinstance(spec, Choice):
            text = json_text(recipe.options[name])
            inputs[name] = next((v for v in spec.values if json_text(v) == text), recipe.options[name])
        elif isinstance(spec, Seed):
            inputs[name] = recipe.options[name]
        elif isinstance(spec, DType):
            inputs[name] = recipe.dtype
        elif isinstance(spec, Shape):
            inputs[name] = shape_of([spec], recipe.dims)
        elif isinstance(spec, Size):
            inputs[name] = size_of(spec, recipe.dims)
    return inputs


def widened(value: Any) -> Any:
    """A copy for the user's numpy code, with floats as float64."""
    if not isinstance(value, np.ndarray):
        return value
    with np.errstate(invalid="ignore"):
        return value.astype(np.float64 if is_float(value.dtype) else value.dtype)


def _tensor(
    spec: Tensor, shape: tuple[int, ...], dtype: str, array: ArrayRecipe, seed: int, dims: dict[str, Any]
) -> np.ndarray:
    factor = math.ldexp(1.0, min(max(array.scale, -1074), 1023))
    if spec.scale is not None and 0 not in shape:
        factor *= float(spec.scale(dims) if isinstance(spec.scale, Function) else spec.scale)
    return make_values(shape, dtype, array.pattern, seed, factor, array.special, spec.low, spec.high)


def drawn_array(target: Target, name: str, spec: ArrayInput, recipe: Recipe, dtype: str) -> np.ndarray:
    array, shape = recipe.arrays[name], shape_of(spec.shape, recipe.dims)
    if isinstance(spec, Tensor):
        return _tensor(tensor_of(target, name), shape, dtype, array, array.seed, dim_values(target, recipe))
    if isinstance(spec, Offsets):
        total = size_of(spec.total, recipe.dims)
        return make_offsets(shape[0] - 1, total, spec.min_length, array.pattern, array.seed).astype(dtype)
    return make_indices(
        shape,
        min(size_of(spec.below, recipe.dims), int(np.iinfo(dtype).max) + 1),
        array.pattern,
        array.seed,
        unique=spec.unique,
        ascending=spec.sorted,
        sentinel=spec.sentinel,
        special=array.special,
    ).astype(dtype, order="C")


def _legal(spec: ArrayInput, array: np.ndarray, dims: dict[str, int]) -> bool:
    """Whether given values are ones that the declaration could have produced."""
    if array.shape != shape_of(spec.shape, dims):
        return False
    if isinstance(spec, Tensor):
        if spec.low is None and spec.high is None:
            return True
        least, most = representable_range(array.dtype.name, spec.low, spec.high)
        values = widened(array)
        return not (spec.low is not None and (values < least).any()) and not (
            spec.high is not None and (values > most).any()
        )
    values = np.atleast_1d(array).astype(np.int64)
    if isinstance(spec, Offsets):
        ends = values[0] == 0 and values[-1] == size_of(spec.total, dims)
        return bool(ends and (np.diff(values) >= spec.min_length).all())
    assert isinstance(spec, Indices)
    ordered = np.sort(values)
    inside = (values >= 0) & (values < size_of(spec.below, dims)) | (values == spec.sentinel)
    repeated = (np.diff(ordered) == 0) & (ordered[..., 1:] != spec.sentinel)
    return bool(
        inside.all()
        and not (spec.unique and repeated.any())
        and (not spec.sorted or (ordered == values).all())
    )


def _frozen(array: np.ndarray, layout: str) -> np.ndarray:
    held = np.asarray(as_layout_holds(np.asarray(array), layout), order="C").view()
    held.flags.writeable = False
    return held


def _derived(name: str, spec: Derived, known: dict[str, Any], case: Case, narrow: bool) -> Any:
    arguments, invalid = {key: widened(value) for key, value in spec.fn.select(known).items()}, []
    with np.errstate(all="ignore", invalid="call", call=lambda *details: invalid.append(details)):
        value = spec.fn.function(**arguments)
    # A row of zeros has no unit vector. A NaN that the function writes on purpose is no invalid operation.
    if invalid and not case.pinned and isinstance(value, np.ndarray | np.floating) and np.isnan(value).any():
        arrays = (each for each in arguments.values() if isinstance(each, np.ndarray))
        if all(np.isfinite(array).all() for array in arrays):
            raise Discard(f"implied, as the derived input {name} would be NaN")
    if isinstance(value, np.generic) and spec.dtype is None:
        return value.item()
    if spec.dtype is not None or (isinstance(value, np.ndarray) and value.dtype == np.float64):
        value = round_to(value, spec.dtype or case.recipe.dtype)
    if isinstance(value, np.ndarray) and narrow and value.dtype.name in _NARROW:
        return value.astype(_NARROW[value.dtype.name])
    return value


def expand_inputs(target: Target, case: Case, *, narrow: bool = False) -> dict[str, Any]:
    """Every input by name, arrays dense and read-only. `narrow` makes 64-bit integers 32-bit ones."""
    recipe, inputs = case.recipe, scalar_inputs(target, case.recipe)
    for name, spec in target.inputs.items():
        if isinstance(spec, ArrayInput):
            dtype = spec.dtype or recipe.dtype
            dtype = _NARROW.get(dtype, dtype) if narrow else dtype
            if name in case.literals:
                array = round_to(case.literals[name], dtype)
                rule = tensor_of(target, name) if isinstance(spec, Tensor) else spec
                if not case.pinned and not _legal(rule, array, recipe.dims):
                    raise Discard(f"the values of {name} {UNDECLARED}")
            else:
                array = drawn_array(target, name, spec, recipe, dtype)
            inputs[name] = _frozen(array, recipe.arrays[name].layout)
    for name in target.op.derived_order:
        spec = target.inputs[name]
        assert isinstance(spec, Derived)
        value = case.literals.get(name)
        if value is None:
            value = _derived(name, spec, dim_values(target, recipe) | inputs, case, narrow)
        inputs[name] = _frozen(value, "dense") if isinstance(value, np.ndarray) else value
    return {name: inputs[name] for name in target.inputs}


def expand_grad_out(
    target: Target, case: Case, outputs: dict[str, tuple[tuple[int, ...], str]]
) -> dict[str, np.ndarray]:
    """An upstream gradient for each named output, given as its shape and dtype."""
    array, spec, gradients = case.recipe.arrays[GRAD_OUT], tensor_of(target, GRAD_OUT), {}
    for index, (name, (shape, dtype)) in enumerate(outputs.items()):
        given = case.literals.get(f"{GRAD_OUT}.{name}")
        if given is not None and given.shape == shape:
            values = round_to(given, dtype)
        else:
            values = _tensor(spec, shape, dtype, array, array.seed + index, {})
        gradients[name] = _frozen(values, case.recipe.upstream_layout(index))
    return gradients
