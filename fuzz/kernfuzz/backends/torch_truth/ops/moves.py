"""Ops that only move elements. Most need no formula: torch's own op is run on the elements' numbers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.torch_truth.table import Form, Function, add, maps
from kernfuzz_oracles.following.complex_array import Complex, as_complex
from kernfuzz_oracles.following.operands import promoted, settle
from kernfuzz_oracles.following.tracked import Tracked, track, wrap
from kernfuzz_oracles.following.windows import padded
from kernfuzz_oracles.primitives import moves


def picked(sources: Sequence[Any], numbers: np.ndarray) -> Any:
    """The sources' elements are numbered in turn from 1, and 0 stands for a zero."""
    if any(isinstance(source, Complex) for source in sources):
        parts = [(each.real, each.imag) for each in map(as_complex, sources)]
        return Complex(*(picked(part, numbers) for part in zip(*parts, strict=True)))
    nodes = promoted(sources)
    if len(nodes) == 1 and numbers.all():
        return wrap(moves.gather(nodes[0], numbers - 1))

    def lay_out(parts: list[Any]) -> Any:
        return np.concatenate([np.zeros(1, np.asarray(parts[0]).dtype), *map(np.ravel, parts)])[numbers]

    return wrap(moves.assemble(nodes, lay_out, moves.Places(numbers)))


def _moving(*data: int) -> Function:
    """For an op that moves the elements of the arguments in these places. Any other tensor says how."""

    def move(op: Any, *arguments: Any, **options: Any) -> Any:
        sources = [arguments[place] for place in data]
        starts = dict(zip(data, itertools.accumulate([1, *(each.size for each in sources)]), strict=False))

        def numbered(place: int, argument: Any) -> Any:
            if place in starts:  # as floats, which every op takes
                return torch.arange(argument.size, dtype=torch.float64).view(argument.shape) + starts[place]
            is_array = isinstance(argument, np.ndarray | Tracked)
            return torch.from_numpy(np.array(settle(argument))) if is_array else argument

        numbers = op(*itertools.starmap(numbered, enumerate(arguments)), **options)
        return picked(sources, np.array(numbers.numpy(), np.intp, order="C"))

    return move


@maps("cat")
def _cat(arrays: Sequence[Any], dim: int = 0) -> Any:
    # torch lets an empty vector stand among tensors of any shape.
    return np.concatenate([track(array) for array in arrays if array.shape != (0,)], dim)


@maps("constant_pad_nd")
def _pad(x: Any, pad: Sequence[int], value: Any = 0) -> Any:
    widths = [(*ends, 0) for ends in zip(pad[::2], pad[1::2], strict=True)]
    return padded(x, [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1], value)


add(
    Form.CHECKED,
    {
        "stack": lambda arrays, dim=0: np.stack([*map(track, arrays)], dim),
        "tril": np.tril,
        "triu": np.triu,
    },
)
add(
    Form.MOVING,
    {
        "flip roll rot90 repeat diag_embed diagonal_copy im2col masked_select": _moving(0),
        "pixel_shuffle pixel_unshuffle channel_shuffle": _moving(0),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _moving(0),
        "replication_pad1d replication_pad2d replication_pad3d": _moving(0),
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _moving(0),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _moving(0),
        "slice_scatter select_scatter diagonal_scatter": _moving(0, 1),
        "masked_scatter": _moving(0, 2),
    },
)
