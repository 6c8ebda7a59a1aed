"""Trying the reference on variations of an example."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from kernfuzz.backends.references import Framework, Inputs

# More integers that differ than a trial has use for.
DISTINCT = 4096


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

    def with_legal_integers(self) -> "Probe":
        """A reference that rejects zeros, as of lengths, would otherwise seem to reject every size."""
        probe, sizes = self, sizes_in(self.example)
        integers = {
            name: value
            for name, value in self.example.items()
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and name not in self.totals
        }
        if not integers or self.accepts(sizes):
            return self
        for name, value in integers.items():
            for filling in (0, 1, np.arange(max(value.size, DISTINCT)), value):
                probe = attrs.evolve(probe, fillings=probe.fillings | {name: np.asarray(filling)})
                if self.rejection({**self.example, name: probe.inputs(sizes)[name]}) is None:
                    break
        return probe
