"""A target as plain data. The main process works from this, and never imports the user's code."""

import json
import random
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kernfuzz.data.recipe import DENSE, GRAD_OUT, Call, Case, json_text
from kernfuzz.declare.arguments import one_of, whole_number
from kernfuzz.declare.inputs import AnyInput, ArrayInput, Choice, Derived, Indices, Offsets, Seed, Tensor
from kernfuzz.declare.options import Example, Input
from kernfuzz.declare.sizes import Dim, Shape, shape_of
from kernfuzz.declare.target import Target, narrowed
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.sizes import draw_size
from kernfuzz.generate.space import Slot, Space
from kernfuzz.patterns.indices import INDEX_PATTERNS, OFFSET_PATTERNS, SENTINELS, UNIQUE_PATTERNS
from kernfuzz.patterns.layouts import CONTIGUOUS, LAYOUTS, MISALIGNING, STRIDE_ZERO
from kernfuzz.patterns.values import PATTERNS, SPECIALS
from kernfuzz_oracles import DeclarationError, is_float, round_to
from kernfuzz_oracles.precision import format_in

DEFAULT_MEMORY_LIMIT = 8 * 2**30
# For a space that only describes cases which were held to the limit when they were drawn.
NO_MEMORY_LIMIT = 2**80
# A case's peak: the input, its guarded copies, and the float64 values and radii of a truth's temporaries.
BYTES_PER_ELEMENT = 128
# Without max_elements: the largest input, and the product of all dims, which bounds most outputs.
DEFAULT_ELEMENTS = 2**21
DEFAULT_PRODUCT = 2**24
SEARCH_ATTEMPTS = 5000


@attrs.frozen
class Pinned:
    """An example, as the calls to make: the last is the one that is judged."""

    calls: tuple[Call, ...]
    repeats: int


@attrs.frozen
class Profile:
    name: str
    op: str
    file: str
    backend: str
    signature: dict[str, str]
    space: Space
    examples: tuple[Pinned, ...]
    deterministic: bool
    demands: tuple[str, ...] = ()  # the symptoms of its checks, its relations and its baseline
    installed: bool = False
    announcement: str = ""  # what was inferred about it, which a run prints first
    gaps: tuple[str, ...] = ()  # what that inference, or the declaration, leaves out
    computes_narrow: tuple[str, ...] = ()  # the 16-bit dtypes to which any step may be rounded by default


def _demands(target: Target) -> Iterator[str]:
    for role in ("check", "relation"):
        for each in (*getattr(target.op, f"{role}s"), *getattr(target, f"{role}s")):
            yield f"{role} {each.name_as(role)}"
    if target.baseline:
        yield "baseline"


def _computes_narrow(target: Target) -> tuple[str, ...]:
    compute = target.precision.compute if target.precision else None
    halves = (dtype for dtype in target.dtypes if dtype in ("bfloat16", "float16"))
    return tuple(dtype for dtype in halves if not format_in(dtype, compute))


def _wide_state(target: Target) -> Iterator[str]:
    """Master weights and running means are float32 for a reason, which the default budget does not know."""
    narrow = _computes_narrow(target)
    wide = [name for name in target.mutates if getattr(target.inputs.get(name), "dtype", None) == "float32"]
    if narrow and wide:
        yield (
            f"the float32 digits of {' and '.join(wide)}: any step may be rounded to {' or '.join(narrow)}, "
            'unless you declare precision=kf.Precision(compute="float32")'
        )


def _layouts(target: Target, name: str, *, stride_zero: bool) -> tuple[str, ...]:
    rule = target.input_rules.get(name, Input())
    if target.backend == "jax":  # its arrays have no strides
        return (DENSE,)
    contiguous = target.contiguous if rule.contiguous is None else rule.contiguous
    allowed = rule.layouts or (CONTIGUOUS if contiguous else LAYOUTS)
    banned = (MISALIGNING if rule.aligned else ()) + (() if stride_zero else STRIDE_ZERO)
    return tuple(layout for layout in LAYOUTS if layout in allowed and layout not in banned) or (DENSE,)


def tensor_of(target: Target, name: str) -> Tensor:
    """The declaration that a tensor input, or the upstream gradient, is expanded from."""
    spec = Tensor() if name == GRAD_OUT else target.inputs[name]
    assert isinstance(spec, Tensor)
    return narrowed(spec, target.input_rules.get(name))


def _tensor_slot(target: Target, name: str) -> Slot:
    spec, nonfinite = tensor_of(target, name), target.input_rules.get(name, Input()).nonfinite
    if nonfinite is None:
        nonfinite = target.nonfinite and name != GRAD_OUT
    return Slot(
        shape=None if name == GRAD_OUT else spec.shape,
        layouts=_layouts(target, name, stride_zero=name not in target.mutates),
        patterns={key: weight for key, (_, weight) in PATTERNS.items() if key in (spec.values or PATTERNS)},
        dtype=spec.dtype,
        scalable=not spec.values and spec.scale is None and spec.dtype != "bool",
        specials=tuple(SPECIALS) if nonfinite and is_float(spec.dtype or "float32") else ("none",),
    )


def _slot(target: Target, name: str, spec: ArrayInput | Derived) -> Slot:
    if isinstance(spec, Tensor):
        return _tensor_slot(target, name)
    if isinstance(spec, Derived):
        return Slot(None, _layouts(target, name, stride_zero=False))
    if isinstance(spec, Offsets):
        patterns = {key: weight for key, (_, weight) in OFFSET_PATTERNS.items()}
        return Slot(
            spec.shape, _layouts(target, name, stride_zero=False), patterns, spec.dtype, indexing=spec
        )
    return Slot(
        shape=spec.shape,
        layouts=_layouts(target, name, stride_zero=not spec.unique and name not in target.mutates),
        patterns={
            key: INDEX_PATTERNS[key][1] for key in (UNIQUE_PATTERNS if spec.unique else INDEX_PATTERNS)
        },
        dtype=spec.dtype,
        specials=("none",) if spec.sentinel is None else SENTINELS,
        indexing=spec,
    )


def _smallest(space: Space) -> dict[str, int]:
    lowest = {name: dim.lo for name, dim in space.dims.items()}
    if space.possible(lowest):
        return lowest
    choose = random.Random(0).randrange
    draws = (
        {name: draw_size(choose, dim) for name, dim in space.dims.items()} for _ in range(SEARCH_ATTEMPTS)
    )
    possible = [dims for dims in draws if space.possible(dims)]
    if not possible:
        raise DeclarationError(
            "no sizes within the dims' bounds make every shape, unique index and offset possible"
        )
    return min(possible, key=space.product)


def _capped(space: Space, max_elements: int | None, memory_limit: int) -> Space:
    """Set the caps on a case. Without max_elements, they leave every dim's upper bound within reach."""
    fits = memory_limit // BYTES_PER_ELEMENT
    least = max(space.elements(space.smallest), space.product(space.smallest))
    if max_elements is not None and least > max_elements:
        raise DeclarationError(f"its smallest case has {least:,} elements, above max_elements={max_elements}")
    if max_elements is None:
        ranks = [shape.rank.name for shape in space.shapes]
        bounds = [space.smallest | {name: dim.hi} for name, dim in space.dims.items() if name not in ranks]
        needed = max(map(space.elements, [space.smallest, *bounds]))
        product = max(map(space.product, [space.smallest, *bounds]))
    else:
        needed = min(max_elements, space.elements({name: dim.hi for name, dim in space.dims.items()}))
    if needed > fits:
        raise DeclarationError(
            f"its sizes reach {needed:,} elements, which need about "
            f"{needed * BYTES_PER_ELEMENT / 2**30:,.1f} GiB, beyond the memory limit of "
            f"{memory_limit / 2**30:.3g} GiB: lower the bounds, set max_elements=, or raise --memory-limit"
        )
    if max_elements is not None:
        return attrs.evolve(space, max_elements=max_elements, max_product=max_elements)
    return attrs.evolve(
        space,
        max_elements=max(min(DEFAULT_ELEMENTS, fits), needed),
        max_product=max(min(DEFAULT_PRODUCT, fits), product),
    )


def space_of(target: Target, memory_limit: int = DEFAULT_MEMORY_LIMIT) -> Space:
    shapes = tuple(dim for dim in target.dims.values() if isinstance(dim, Shape))
    dims = {name: dim for name, dim in target.dims.items() if isinstance(dim, Dim)}
    dims |= {dim.name: dim for shape in shapes for dim in (shape.rank, *shape.axes)}
    inputs = target.inputs.items()
    slots = {
        name: _slot(target, name, spec) for name, spec in inputs if isinstance(spec, ArrayInput | Derived)
    }
    for name, buffer in target.buffers.items():
        shape = slots[buffer.like].shape if buffer.like else buffer.shape
        slots[name] = Slot(shape, _layouts(target, name, stride_zero=False))
    if target.grads:
        slots[GRAD_OUT] = _tensor_slot(target, GRAD_OUT)
    choices = {name: tuple(json.loads(json_text(s.values))) for name, s in inputs if isinstance(s, Choice)}
    seeds = {name: spec.bits for name, spec in inputs if isinstance(spec, Seed)}
    space = Space(target.dtypes, dims, shapes, choices, seeds, slots, 0, 0, {})
    return _capped(attrs.evolve(space, smallest=_smallest(space)), target.max_elements, memory_limit)


def with_inputs(target: Target, case: Case, given: dict[str, Any]) -> Case:
    """The case with some inputs given outright, and its dims read off their shapes."""
    dims, options, literals = dict(case.recipe.dims), dict(case.recipe.options), dict(case.literals)
    for name, value in given.items():
        spec = target.inputs[one_of(name, target.inputs, "input")]
        if isinstance(spec, Choice | Seed):
            options[name] = json.loads(json_text(value.item() if isinstance(value, np.generic) else value))
        elif isinstance(spec, Dim):
            dims[spec.name] = whole_number(value, f"the input {name!r}")
        elif isinstance(spec, ArrayInput | Derived):
            array = np.asarray(value)
            if array.dtype.kind not in "biuf" and not is_float(array.dtype):
                raise DeclarationError(f"the input {name!r} must be an array of numbers, not {value!r}")
            kept = isinstance(spec, Derived) and array.dtype != np.float64
            literals[name] = array if kept else round_to(array, spec.dtype or case.recipe.dtype)
            if not isinstance(spec, Derived):
                dims |= _dims_from(spec, array)
        else:
            raise DeclarationError(f"the input {name!r} follows from the dims or the dtype: give those")
    return attrs.evolve(case.with_recipe(dims=dims, options=options), literals=literals)


def _dims_from(spec: ArrayInput, array: np.ndarray) -> dict[str, int]:
    if isinstance(spec, Offsets):
        pairs = [(spec.segments, array.size - 1), (spec.total, int(array.max(initial=0)))]
        return {axis.name: size for axis, size in pairs if isinstance(axis, Dim)}
    groups = [axis for axis in spec.shape if isinstance(axis, Shape)]
    rank = array.ndim - len(spec.shape) + len(groups)
    if len(groups) > 1 or not 0 <= rank <= sum(len(group.axes) for group in groups):
        return {}
    axes = [dim for axis in spec.shape for dim in (axis.axes[:rank] if isinstance(axis, Shape) else [axis])]
    sizes = {axis.name: size for axis, size in zip(axes, array.shape, strict=True) if isinstance(axis, Dim)}
    return sizes | {group.rank.name: rank for group in groups}


def _pinned(target: Target, space: Space, example: Example, dtype: str, seed: int) -> Pinned:
    dims = {
        name: dim.sizes[min(1, len(dim.sizes) - 1)] if dim.lo == 0 else dim.lo
        for name, dim in space.dims.items()
    }
    for name in example.dims:
        one_of(name, dims, "dim in an Example:")
    recipe = plain_recipe(
        space, dtype, (dims if space.possible(dims) else space.smallest) | example.dims, seed
    )
    raises = example.raises.__name__ if example.raises else None
    case = with_inputs(target, Case(recipe, pinned=True, raises=raises), example.inputs)
    case = case.with_recipe(dims=case.recipe.dims | example.dims)
    if not space.possible(case.recipe.dims):
        raise DeclarationError(
            f"the sizes of an Example do not fit together: {space.active(case.recipe.dims)}"
        )
    for name, array in case.literals.items():
        declared = space.slots[name].shape
        if not raises and declared is not None and array.shape != shape_of(declared, case.recipe.dims):
            raise DeclarationError(
                f"an Example gives {name!r} the shape {array.shape}, but its dims make it "
                f"{shape_of(declared, case.recipe.dims)}"
            )
    calls = [Call(target.name, case)]
    if example.after is not None:
        other = space_of(example.after)
        sizes = {name: case.recipe.dims.get(name, size) for name, size in other.smallest.items()}
        first = plain_recipe(
            other,
            dtype if dtype in other.dtypes else other.dtypes[0],
            sizes if other.possible(sizes) else other.smallest,
            seed + 2**16,
        )
        calls.insert(0, Call(example.after.name, Case(first, pinned=True)))
    return Pinned(tuple(calls), example.repeats)


def _signature(spec: AnyInput) -> str:
    """What must stay the same about an input for saved cases to mean what they meant. Bounds may change."""
    if isinstance(spec, Tensor | Indices):
        axes = ", ".join("..." if isinstance(axis, Shape) else "_" for axis in spec.shape)
        fixed = spec.dtype if isinstance(spec, Tensor) else None
        return f"{type(spec).__name__}({axes}){f' {fixed}' if fixed else ''}"
    return type(spec).__name__


def profile_of(target: Target, memory_limit: int = DEFAULT_MEMORY_LIMIT) -> Profile:
    if target.grads and target.backend == "numpy" and target.declared_backward is None:
        raise DeclarationError("numpy has no autodiff, so grads= needs a function under @<target>.backward")
    space = space_of(target, memory_limit)
    examples = tuple(
        _pinned(target, space, example, dtype, seed)
        for seed, example in enumerate(target.examples)
        for dtype in ([example.dtype] if example.dtype else target.dtypes)
    )
    for pinned in examples:
        if space.elements(pinned.calls[-1].case.recipe.dims) * BYTES_PER_ELEMENT > memory_limit:
            raise DeclarationError(f"an Example is beyond the memory limit of {memory_limit / 2**30:.3g} GiB")
    strict = target.deterministic or any(rule.deterministic for rule in target.output_rules.values())
    signature = {name: _signature(spec) for name, spec in target.inputs.items()}
    demands = tuple(_demands(target))
    profile = Profile(
        target.name, target.op.name, target.file, target.backend, signature, space, examples, strict, demands
    )
    profile = attrs.evolve(profile, computes_narrow=_computes_narrow(target))
    paired, gaps = target.paired, tuple(_wide_state(target))
    if paired is None:
        return attrs.evolve(profile, gaps=gaps)
    return attrs.evolve(profile, announcement=paired.announcement(target.name), gaps=paired.gaps + gaps)
