"""Trying the reference on variations of an example."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from kernfuzz.backends.references import Framework, Inputs

# More integers that differ than a trial has use for.
DISTINCT = 4096
# What the sizes of groups are called, as of the rows that each expert gets.
_GROUP_SIZES = re.compile("(size|count|split)s?($|_)|_per_")
# As many rows as groups is mostly chance, unless the name also has one of these.
_GROUPS = re.compile("group|expert")


class Axis(NamedTuple):
    input: str
    position: int | None  # None for an option that is an int, which may be a size too


Sizes = Mapping[Axis, int]


class Tie(NamedTuple):
    """A size that is the product of those of other axes, plus an offset; or the blocks that cover it."""

    factors: tuple[Axis, ...]
    offset: int
    block: int = 1

    def of(self, sizes: Mapping[Axis, Any]) -> Any:
        product = functools.reduce(operator.mul, (sizes[axis] for axis in self.factors))
        if self.block > 1:
            return (product + (self.block - 1)) // self.block
        return product + self.offset if self.offset else product


def sizes_in(values: Inputs) -> dict[Axis, int]:
    sizes: dict[Axis, int] = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            sizes |= {Axis(name, position): size for position, size in enumerate(value.shape)}
        elif type(value) is int:
            sizes[Axis(name, None)] = value
    return sizes


def total_of(name: str, values: Inputs) -> Axis | None:
    """If the input is offsets, which rise from 0 to the length of another input's axis: that axis."""
    array = values[name]
    if array.dtype.kind not in "iu" or array.ndim != 1 or array.size < 2:
        return None
    if array[0] != 0 or (array[1:] < array[:-1]).any():
        return None
    axes = (axis for axis, size in sizes_in(values).items() if size == array[-1] > 1)
    return next((axis for axis in axes if axis.input != name and axis.position is not None), None)


def offsets_name(sizes: str) -> str:
    return f"{sizes}_offsets"


@attrs.frozen
class Probe:
    framework: Framework
    reference: Callable[..., Any]  # it takes the inputs by name
    example: Inputs
    totals: dict[str, Axis]  # of the inputs that are offsets
    ties: dict[Axis, Tie] = attrs.field(factory=dict)
    # Sizes that no array has, such as the heads in a group: each is one axis over another.
    quotients: dict[Axis, tuple[Axis, Axis]] = attrs.field(factory=dict)
    # What integers repeat at other sizes, if not 0, which as an index is in range at every size.
    fillings: dict[str, np.ndarray] = attrs.field(factory=dict)
    sums: dict[str, Axis] = attrs.field(factory=dict)  # of the inputs that are the sizes of groups

    def partitions(self, name: str) -> bool:
        """Whether an input cuts an axis into parts, as offsets or as sizes."""
        return name in self.totals or name in self.sums

    def with_quotients(self, sizes: Sizes) -> dict[Axis, int]:
        return {
            **sizes,
            **{axis: sizes[whole] // sizes[part] for axis, (whole, part) in self.quotients.items()},
        }

    def tied(self, sizes: Mapping[Axis, Any]) -> dict[Axis, Any]:
        """The sizes, as numbers or as dims, with those that follow from the others put right."""
        return {**sizes, **{axis: tie.of(sizes) for axis, tie in self.ties.items()}}

    def inputs(self, sizes: Sizes) -> dict[str, Any]:
        """The example at other sizes. Its values repeat, so that they stay ones that the reference takes."""
        inputs, sizes = dict(self.example), self.tied(sizes)
        for name, value in self.example.items():
            if isinstance(value, np.ndarray):
                shape = tuple(sizes[Axis(name, position)] for position in range(value.ndim))
                if name in self.totals:
                    inputs[name] = np.linspace(0, sizes[self.totals[name]], shape[0]).astype(value.dtype)
                elif name in self.sums:
                    ends = np.linspace(0, sizes[self.sums[name]], shape[0] + 1).astype(value.dtype)
                    inputs[name] = np.diff(ends)
                elif value.dtype.kind in "iu":
                    inputs[name] = np.resize(self.fillings.get(name, 0), shape).astype(value.dtype)
                else:
                    inputs[name] = np.resize(value, shape)
            elif Axis(name, None) in sizes:
                inputs[name] = sizes[Axis(name, None)]
        return inputs

    def attempt(self, inputs: Inputs) -> tuple[tuple[str, ...], Exception | None]:
        """The inputs that the reference writes, or what it raises."""
        try:
            return self.framework.try_out(self.reference, inputs), None
        except MemoryError:
            raise
        except Exception as error:
            return (), error

    def rejection(self, inputs: Inputs) -> Exception | None:
        return self.attempt(inputs)[1]

    def accepts(self, sizes: Sizes) -> bool:
        return self.rejection(self.inputs(sizes)) is None

    def _insists_on_the_sum(self, name: str) -> bool:
        sizes = self.example[name]
        largest = np.eye(len(sizes), dtype=sizes.dtype)[sizes.argmax()]
        others = (sizes + largest, sizes - largest, sizes - largest + np.roll(largest, 1))
        return [self.rejection({**self.example, name: each}) is None for each in others] == [
            False,
            False,
            True,
        ]

    def with_group_sizes(self, examples: Sequence[Inputs]) -> "Probe":
        """Integers may add up to an axis by chance. So the reference must insist, or the name say so."""
        sums = {}
        for name, value in self.example.items():
            is_list = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim == 1
            if not is_list or name in self.totals or offsets_name(name) in self.example:
                continue
            if len(value) < 2 or value.min() < 0 or value.sum() < 2:
                continue
            axes = [
                axis for axis in sizes_in(self.example) if axis.position is not None and axis.input != name
            ]
            axes = [a for a in axes if all(sizes_in(each)[a] == each[name].sum() for each in examples)]
            is_named = _GROUP_SIZES.search(name) and (value.sum() != len(value) or _GROUPS.search(name))
            if axes and (self._insists_on_the_sum(name) or (is_named and axes[0].position == 0)):
                sums[name] = axes[0]
        return attrs.evolve(self, sums=sums)

    def with_legal_integers(self) -> "Probe":
        """A reference that rejects zeros, as of lengths, would otherwise seem to reject every size."""
        probe, sizes = self, sizes_in(self.example)
        integers = {
            name: value
            for name, value in self.example.items()
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and not self.partitions(name)
        }
        if not integers or self.accepts(sizes):
            return self
        for name, value in integers.items():
            for filling in (0, 1, np.arange(max(value.size, DISTINCT)), value):
                probe = attrs.evolve(probe, fillings=probe.fillings | {name: np.asarray(filling)})
                if self.rejection({**self.example, name: probe.inputs(sizes)[name]}) is None:
                    break
        return probe
