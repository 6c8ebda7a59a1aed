"""What each input holds: floats in a range, indices below a dim, offsets, or a choice."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.references import Inputs
from kernfuzz.data.recipe import json_text
from kernfuzz.declare.inputs import AnyInput, Choice, Derived, Indices, Offsets, Tensor
from kernfuzz.declare.sizes import Size
from kernfuzz.pairing.dims import Dims, Group
from kernfuzz.pairing.effects import outputs_of
from kernfuzz.pairing.probe import Axis, Probe, Sizes, offsets_name, sizes_in
from kernfuzz_oracles import is_float

# With fewer elements, one sign or an ascending order may be chance.
TELLING_ELEMENTS = 12
# Narrower integers are quantised data, and not indices.
INDEX_BYTES = 4
# Beyond every size that is tried.
ANY_LENGTH = 2**20
# Values from 0 to 1 are also tried this much larger. Their exponentials still fit float16.
LARGER = 8


def case_dtype(example: Inputs) -> str:
    """The narrowest float of 16 bits or more. Wider ones beside it are statistics or states, and stay so."""
    floats = [v.dtype for v in example.values() if isinstance(v, np.ndarray) and is_float(v.dtype)]
    wide = [dtype for dtype in floats if dtype.itemsize > 1]
    return min(wide, key=lambda dtype: dtype.itemsize).name if wide else "float32"


def _is_finite(result: Any) -> bool:
    if isinstance(result, Mapping | tuple | list):
        return all(map(_is_finite, result.values() if isinstance(result, Mapping) else result))
    return result is None or bool(np.isfinite(np.asarray(result).astype(complex)).all())


def _gives_numbers(dims: Dims, name: str, factors: Any, usual: float = 1) -> bool:
    """Whether the reference's results and writes are finite for the input times `factors`, taken in turn.

    It counts as so too if they are not finite at the `usual` factor either.
    """
    probe, inputs = dims.search.probe, dims.search.probe.inputs(dims.search.sizes)

    def finite(factors: Any) -> bool:
        scaled = inputs[name].astype(float) * np.resize(factors, inputs[name].shape)
        try:
            ran = probe.framework.run(probe.reference, inputs | {name: scaled.astype(inputs[name].dtype)})
        except Exception:
            return False
        return _is_finite([ran.result, ran.after])

    return finite(factors) or not finite(usual)


def _bounds(dims: Dims, name: str, values: np.ndarray) -> dict[str, Any]:
    """`rand` gives values from 0 to 1 for no reason, so those bounds stay only if the reference needs them.

    Nothing common gives only negative values: they are the logarithms of gates or of probabilities.
    """
    if values.size >= TELLING_ELEMENTS and values.max() <= 0 and values.min() < 0:
        return {"high": 0}
    if not values.size or values.min() < 0:
        return {}
    # A running mean of squares may outweigh a small negative value, and a ratio may cancel a common sign.
    if _gives_numbers(dims, name, -1) and _gives_numbers(dims, name, (-LARGER, 1), LARGER):
        return {}
    capped = 0 < values.max() <= 1 and not _gives_numbers(dims, name, 2 / values.max())
    return {"low": 0, "high": 1} if capped else {"low": 0}


def _takes(dims: Dims, name: str, index: int, sizes: Sizes) -> bool:
    inputs = dims.search.probe.inputs(sizes)
    inputs[name].flat[-1] = min(index, np.iinfo(inputs[name].dtype).max)
    return dims.search.probe.rejection(inputs) is None


def _pairs_beside(dims: Dims, name: str) -> list[tuple[Axis, Axis]]:
    """Of the other inputs' axes. Those of one array come first."""
    example = sizes_in(dims.search.probe.example)
    axes = [axis for axis in example if axis.position is not None and axis.input != name]
    return sorted(itertools.combinations(axes, 2), key=lambda pair: pair[0].input != pair[1].input)


def _grown(dims: Dims, group: Group) -> Sizes:
    return dims.search.sizes | group.at(dims.search.sizes[group.first] + group.step)


def _result(probe: Probe, inputs: Inputs) -> list[bytes] | None:
    if probe.rejection(inputs):
        return None
    outputs = outputs_of(probe.framework.run(probe.reference, inputs).result)
    return [each.tobytes() for each in outputs.values()]


def _capacity(dims: Dims, name: str, most: int) -> Size | int | None:
    """A slice or a mask takes any length, and means the same from pages times their size on."""
    search, probe, example = dims.search, dims.search.probe, sizes_in(dims.search.probe.example)

    @functools.cache
    def result(length: int, grown: int | None) -> list[bytes] | None:
        inputs = probe.inputs(search.sizes if grown is None else _grown(dims, search.groups[grown]))
        for other, value in inputs.items():
            # With one page over and over, a mean is the same at each page's end.
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and not probe.partitions(other):
                value += np.random.default_rng(0).integers(0, 2, value.shape).astype(value.dtype)
        inputs[name].fill(length)
        return _result(probe, inputs)

    def is_all(length: int, grown: int | None = None) -> bool:
        return result(length, grown) == result(ANY_LENGTH, grown)

    if is_all(1) or not is_all(ANY_LENGTH // 2):
        return None
    for first, second in _pairs_beside(dims, name):
        size = search.sizes[first] * search.sizes[second]
        changing = [at for at, group in enumerate(search.groups) if {first, second} & group.axes.keys()]
        if len(changing) != 2 or example[first] * example[second] < most:
            continue
        if is_all(size) and not is_all(size // 2) and not any(is_all(size, at) for at in changing):
            return dims.sizes[first] * dims.sizes[second] + 1
    return None


def _below(dims: Dims, name: str, most: int) -> Size | int | None:
    """The size that the input indexes: the one at which an index is first rejected."""
    search, example = dims.search, sizes_in(dims.search.probe.example)

    takes = functools.partial(_takes, dims, name)
    grown = functools.partial(_grown, dims)

    def as_product() -> Size | int:
        """A slot of a paged cache is below two sizes' product, and a length is at most that.

        Any other bound only the reference knows.
        """
        for (first, second), extra in itertools.product(_pairs_beside(dims, name), (0, 1)):
            size = search.sizes[first] * search.sizes[second] + extra
            if takes(size - 1, search.sizes) and not takes(size, search.sizes):
                changing = [group for group in search.groups if {first, second} & group.axes.keys()]
                if all(takes(size, grown(group)) for group in changing):
                    product = dims.sizes[first] * dims.sizes[second]
                    return product + extra if extra else product
        return most + 1

    fitting = [axis for axis, size in example.items() if size > most]
    for size in sorted({search.sizes[axis] for axis in fitting}):
        if takes(size, search.sizes):
            continue
        if not takes(size - 1, search.sizes):
            return as_product()
        for group in search.groups:
            equal = [axis for axis in group.axes if search.sizes[axis] == size]
            if equal and takes(size, grown(group)):
                return dims.sizes[equal[0]]
        return size
    if not takes(ANY_LENGTH + most, search.sizes):
        return as_product()
    # Any value passes, as a length or a position does. A kernel may still read memory by it.
    if capacity := _capacity(dims, name, most):
        return capacity
    others = [a for a, size in example.items() if a.input != name and a in dims.sizes and size >= most > 1]
    if not others:
        return None
    axis = min(others, key=lambda axis: example[axis])
    return dims.sizes[axis] + 1 if example[axis] == most else dims.sizes[axis]


def _integers(dims: Dims, name: str, shape: list[Size | int], arrays: Sequence[np.ndarray]) -> AnyInput:
    values, dtype = np.concatenate([array.ravel() for array in arrays]), arrays[0].dtype.name
    if total := dims.search.probe.totals.get(name):
        empty = any((array[1:] == array[:-1]).any() for array in arrays)
        tie = dims.search.probe.ties.get(Axis(name, 0))
        segments = dims.sizes[tie.factors[0]] if tie and tie.offset else shape[0] - 1
        return Offsets(segments, dims.sizes[total], dtype, min_length=0 if empty else 1)
    negative = np.unique(values[values < 0])
    indexes = arrays[0].itemsize >= INDEX_BYTES and len(negative) <= 1 and arrays[0].size
    if not indexes or (below := _below(dims, name, max(int(arrays[0].max()), 0))) is None:
        low, high = (int(values.min()), int(values.max())) if values.size else (None, None)
        return Tensor(*shape, dtype=dtype, low=low, high=high)
    rises = np.concatenate([np.diff(np.atleast_1d(array)).ravel() for array in arrays])
    # Without a repeat it is an `arange`, which is in order for no reason.
    in_order = rises.size >= TELLING_ELEMENTS and rises.min() == 0 < rises.max()
    sentinel = int(negative[0]) if len(negative) else None
    return Indices(*shape, below=below, dtype=dtype, sorted=bool(in_order), sentinel=sentinel)


def longest_segment(probe: Probe, name: str, examples: Sequence[Inputs]) -> Derived | None:
    """A `max_seqlen` beside offsets, which the reference does not read and the kernel's grid rests on."""
    if "max" not in name or any(type(each[name]) is not int for each in examples):
        return None
    # Those of queries and of keys may be equal in the example. The longest of either is a safe bound.
    offsets = [
        key for key in probe.totals if all(each[name] == np.diff(each[key]).max() for each in examples)
    ]
    if not offsets or _result(probe, probe.example) != _result(probe, {**probe.example, name: 0}):
        return None
    lengths = ", ".join(f"*({key}[1:] - {key}[:-1])" for key in offsets)
    return _derived(f"lambda {', '.join(offsets)}: int(max([0, {lengths}]))")


def _derived(source: str) -> Derived:
    function = eval(source, {})
    function.kernfuzz_source = source
    return Derived(function)


def _group_sizes(dims: Dims, name: str, examples: Sequence[Inputs]) -> dict[str, AnyInput]:
    """Sizes that add up to a dim are the steps of offsets, which neither function is given."""
    offsets, total = offsets_name(name), dims.sizes[dims.search.probe.sums[name]]
    least, dtype = int(all(each[name].all() for each in examples)), examples[0][name].dtype.name
    return {
        offsets: Offsets(dims.sizes[Axis(name, 0)], total, dtype, min_length=least),
        name: _derived(f"lambda {offsets}: {offsets}[1:] - {offsets}[:-1]"),
    }


def not_finite(values: Inputs) -> list[str]:
    """The arrays that hold NaN or an infinity, as a mask or the log-sum-exp of nothing does."""
    return [name for name, each in values.items() if isinstance(each, np.ndarray) and not _is_finite(each)]


def infer_inputs(dims: Dims, examples: Sequence[Inputs]) -> dict[str, AnyInput]:
    inputs: dict[str, AnyInput] = {}
    for name in examples[0]:
        is_sizes = name in dims.search.probe.sums
        inputs |= _group_sizes(dims, name, examples) if is_sizes else {name: _input(dims, name, examples)}
    return inputs


def _input(dims: Dims, name: str, examples: Sequence[Inputs]) -> AnyInput:
    given = [example[name] for example in examples]
    if not isinstance(first := given[0], np.ndarray):
        size = dims.sizes.get(Axis(name, None))
        return size if isinstance(size, Size) else Choice(*{json_text(v): v for v in given}.values())
    shape = [dims.sizes[Axis(name, position)] for position in range(first.ndim)]
    if first.dtype.kind in "iu":
        return _integers(dims, name, shape, given)
    if not is_float(first.dtype):
        return Tensor(*shape, dtype=first.dtype.name)
    varies = all(example[name].dtype.name == case_dtype(example) for example in examples)
    values = np.concatenate([array.ravel().astype(np.float32) for array in given])
    return Tensor(*shape, dtype=None if varies else first.dtype.name, **_bounds(dims, name, values))


def kept_range(dims: Dims, name: str, spec: AnyInput) -> str | None:
    """What a pass leaves unexamined, for integers whose range is only the example's."""
    if isinstance(spec, Indices) and isinstance(spec.below, int):
        search = dims.search
        own = search.probe.with_quotients(sizes_in(search.probe.example))
        larger = (own | group.at(own[group.first] + group.step) for group in search.groups)
        if any(_takes(dims, name, spec.below, sizes) for sizes in (own, *larger)):
            return f"{name} above {spec.below - 1}: kf.pair kept the range of the example"
    if isinstance(spec, Offsets) and spec.min_length:
        return f"an empty segment in {name}: no example has one"
    if not isinstance(spec, Tensor) or spec.dtype is None or is_float(spec.dtype) or spec.low is None:
        return None
    limits = np.iinfo(spec.dtype)
    if (spec.low, spec.high) == (limits.min, limits.max):
        return None
    return f"{name} outside {spec.low:.0f} to {spec.high:.0f}: kf.pair kept the range of the example"
