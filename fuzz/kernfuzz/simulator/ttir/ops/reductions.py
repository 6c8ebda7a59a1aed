"""Reductions, scans and maps, with any combiner. Lanes are combined as a tree, and keep their order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.simulator.group import Group
from kernfuzz.simulator.scheduler import evaluate
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.shapes import pure
from kernfuzz.simulator.ttir.ops.table import Function, whole

Arrays = Sequence[np.ndarray]


def _lone_step(op: Op) -> Function | None:
    """The combiner, if it is one op on its two operands."""
    (block, *others), code = op.combiner.blocks, op.combiner
    if others or len(block.steps) != 1 or len(code.blocks[0].parameters) != 2:
        return None
    (step,) = block.steps
    return step.function if [*step.reads] == block.parameters and block.results == [step.write] else None


def _commutes(function: Function | None) -> bool:
    """Whether numpy's own reduction can stand in. Narrow floats have none, as their steps round."""
    bitwise = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    return function in (np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, *bitwise)


def _combiner(op: Op) -> Function:
    """A function of the group and of arrays that have one shape."""
    if lone := _lone_step(op):
        return lambda group, arrays: [lone(*arrays)]

    def combine(group: Group, arrays: Arrays) -> Arrays:
        results = evaluate(op.combiner, [array.reshape(-1) for array in arrays], group.scheduler.memory)
        return [result.reshape(arrays[0].shape) for result in results]

    return combine


def _spelled_out(arrays: Arrays, tile: tuple[int, ...]) -> Arrays:
    programs = max(map(len, arrays))
    return [whole(array, tile, programs) for array in arrays]


def _one_or_all(arrays: Arrays) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


@pure("tt.reduce")
def _reduce(op: Op) -> Function:
    axis, tile, combine = op.attributes["axis"] + 1, op.operand(0).shape, _combiner(op)
    lone: Any = _lone_step(op)
    if _commutes(lone):
        return lambda group, x: lone.reduce(whole(x, tile), axis, x.dtype)

    def reduce(group: Group, *operands: np.ndarray) -> Any:
        arrays: Arrays = [np.moveaxis(array, axis, -1) for array in _spelled_out(operands, tile)]
        while arrays[0].shape[-1] > 1:  # a tile's sizes are powers of two
            arrays = combine(group, [array[..., start::2] for start in (0, 1) for array in arrays])
        return _one_or_all([array[..., 0] for array in arrays])

    return reduce


@pure("tt.scan")
def _scan(op: Op) -> Function:
    axis, tile, combine = op.attributes["axis"] + 1, op.operand(0).shape, _combiner(op)
    order = (*[slice(None)] * axis, slice(None, None, -1 if op.attributes["reverse"] else 1))
    lone: Any = _lone_step(op)
    if _commutes(lone):
        return lambda group, x: lone.accumulate(whole(x, tile)[order], axis, x.dtype)[order]

    def scan(group: Group, *operands: np.ndarray) -> Any:
        arrays = [np.moveaxis(array[order], axis, -1).copy() for array in _spelled_out(operands, tile)]
        for distance in 2 ** np.arange(tile[axis - 1].bit_length() - 1):
            pairs = [array[..., :-distance] for array in arrays] + [array[..., distance:] for array in arrays]
            for array, combined in zip(arrays, combine(group, pairs), strict=True):
                array[..., distance:] = combined
        return _one_or_all([np.moveaxis(array, -1, axis)[order] for array in arrays])

    return scan


@pure("tt.map_elementwise")
def _map(op: Op) -> Function:
    pack, tile = op.attributes["pack"], op.type.shape

    def apply(group: Group, *operands: np.ndarray) -> Any:
        packs = [array.reshape(-1, pack) for array in _spelled_out(operands, tile)]
        flat = evaluate(op.combiner, [lane for each in packs for lane in each.T], group.scheduler.memory)
        stacks = [np.stack(flat[start : start + pack], -1) for start in range(0, len(flat), pack)]
        return _one_or_all([stack.reshape(-1, *tile) for stack in stacks])

    return apply
