"""Tensor cores: a warp holds a matrix in its registers. Products are summed in float64, and rounded once."""

import functools
import re

import numpy as np

from kernfuzz.simulator.accesses import Action
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.numbers import as_tf32
from kernfuzz.simulator.ptx.gates import WarpGate
from kernfuzz.simulator.ptx.ir import TYPES, U32, Op, Type, flat
from kernfuzz.simulator.ptx.machine import machine_of
from kernfuzz.simulator.ptx.ops.memory import port_of
from kernfuzz.simulator.ptx.ops.table import Form, models
from kernfuzz.simulator.ptx.ops.warp import warps_of
from kernfuzz.simulator.ptx.threads import WARP, Warps
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.report import NotModelled

_SHAPE = re.compile(r"m(\d+)n(\d+)(?:k(\d+))?")
_ROW_BYTES = 16  # of a matrix that `ldmatrix` loads


def _sizes(op: Op) -> tuple[int, int, int]:
    match = next(filter(None, map(_SHAPE.fullmatch, op.words)))
    op.word(match[0])
    return int(match[1]), int(match[2]), int(match[3] or 0)


@functools.cache
def _places(rows: int, columns: int, run: int, count: int) -> np.ndarray:
    """For each lane, the flat positions of its `count` elements, which repeat if there are too many.

    Four lanes share a row, and each has `run` neighbours of it. Such tiles of 8 rows go down, then across.
    """
    lane, element = np.arange(WARP)[:, None], np.arange(count) % (rows * columns // WARP)
    across, down = np.divmod(element // run, rows // 8)
    return (8 * down + lane // 4) * columns + (4 * across + lane % 4) * run + element % run


class _Fragment:
    """One operand: a matrix of `type`. The right-hand one is held as its transpose."""

    def __init__(self, shape: tuple[int, int], name: str, registers: int, accumulates: bool) -> None:
        self.shape, self.dtype, self._name = shape, TYPES[name].dtype, name
        self.register = Type(BITS[max(self.dtype.itemsize, 4)])
        packed = self.register.size // self.dtype.itemsize
        self.registers = registers
        self.places = _places(*shape, 2 if accumulates else packed, registers * packed)

    def elements(self, registers: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*registers), 1).view(self.dtype)

    def packed(self, elements: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.ascontiguousarray(elements).view(self.register.dtype).T)

    @functools.cached_property
    def _holders(self) -> np.ndarray:
        return np.unique(self.places, return_index=True)[1]

    def matrix(self, warps: Warps, registers: tuple[np.ndarray, ...]) -> np.ndarray:
        table = warps.table(self.elements(registers)).reshape(len(warps.numbers), -1)
        values = table.take(self._holders, 1).reshape(-1, *self.shape)
        return (as_tf32(values) if self._name == "tf32" else values).astype(float)


def _whole_warps(op: Op, group: Group) -> Warps:
    warps = warps_of(group)
    if len(group.programs) < WARP * len(warps.numbers):
        raise NotModelled(f"the simulator does not model {op.name} at {op.line} in a warp that lacks threads")
    return warps


def _count(op: Op, position: int) -> int:
    return len(list(flat([op.operands[position]])))


@models("mma")
def _multiply(op: Op) -> Form:
    (m, n, k), names = _sizes(op), [word for word in op.words if word in TYPES]
    saturates, layouts = op.word("satfinite"), [word for word in op.words if word in ("row", "col")]
    op.word("row", "col", "rn")
    if op.name == "wmma" and len(names) == 2:
        names[1:1] = ["f16", "f16"]
    # The one form in which a warp makes four products is of Volta's time.
    if len(names) != 4 or (op.name == "mma" and (layouts != ["row", "col"] or (m, names[1]) == (8, "f16"))):
        raise op.refused()
    shapes = ((m, n), (m, k), (n, k), (m, n))
    d, a, b, c = (_Fragment(shapes[i], names[i], _count(op, i), i in (0, 3)) for i in range(4))

    def multiply(group: Group, *registers: np.ndarray) -> np.ndarray:
        warps, cut = _whole_warps(op, group), a.registers + b.registers
        left, right = a.matrix(warps, registers[: a.registers]), b.matrix(warps, registers[a.registers : cut])
        total = left @ right.mT + c.matrix(warps, registers[cut:])
        if d.dtype.kind == "i":
            total = (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int64)
        return d.packed(warps.each(total.astype(d.dtype).reshape(len(total), -1)[:, d.places]))

    takes = [each.register for each in (a, b, c) for _ in range(each.registers)]
    return Form(multiply, takes, [d.register] * d.registers, True, True, WarpGate(op))


def _met(group: Group) -> None:
    """The lanes touch memory as one, so they are still together after it."""
    machine = machine_of(group)
    machine.note(machine.history.whole_warps, group.programs)


@models("wmma")
def _opaque(op: Op) -> Form:
    """Which lane holds which element is unspecified. Here it is as for `mma`."""
    action = op.word("load", "store", "mma")
    if action == "mma":
        return _multiply(op)
    (m, n, k), part, stores = _sizes(op), op.word("a", "b", "c", "d"), action == "store"
    shape, width = {"a": (m, k), "b": (n, k)}.get(part, (m, n)), op.type.size
    fragment = _Fragment(shape, op.words[-1], _count(op, stores), part in "cd")
    across = (op.word("row", "col") == "row") != (part == "b")
    major, minor = np.divmod(fragment.places, shape[1])[:: 1 if across else -1]
    port = port_of(op, Action.STORE if stores else Action.LOAD, width)
    alignment = min(_ROW_BYTES, shape[across] * width)

    def pointers(group: Group, base: np.ndarray, *stride: np.ndarray) -> np.ndarray:
        lane = _whole_warps(op, group).lane
        pitch = stride[0][:, None].astype(np.int64) if stride else shape[across]
        port.require_aligned(group, base, alignment)
        if stride:  # every row must be aligned, and so the second
            port.require_aligned(group, base + stride[0] * width, alignment)
        return base[:, None] + ((major[lane] * pitch + minor[lane]) * width).astype(base.dtype)

    def load(group: Group, base: np.ndarray, *stride: np.ndarray) -> np.ndarray:
        bits = port.load(group, pointers(group, base, *stride))
        _met(group)
        return fragment.packed(bits)

    def store(group: Group, base: np.ndarray, *rest: np.ndarray) -> None:
        elements = fragment.elements(rest[: fragment.registers]).view(BITS[width])
        port.store(group, pointers(group, base, *rest[fragment.registers :]), elements)
        _met(group)

    registers = [fragment.register] * fragment.registers
    if stores:
        return Form(store, [None, *registers, U32], [], True, True, WarpGate(op))
    return Form(load, [None, U32], registers, True, True, WarpGate(op))


def _transposed(warps: Warps, words: np.ndarray) -> np.ndarray:
    """Each column of `words` is an 8 × 8 matrix of 16 bits."""
    count = words.shape[1]
    halves = np.ascontiguousarray(warps.table(words).transpose(0, 2, 1)).view(np.uint16)
    turned = np.ascontiguousarray(halves.reshape(-1, count, 8, 8).mT).reshape(-1, count, 2 * WARP)
    return warps.each(turned.view(np.uint32).transpose(0, 2, 1))


@models("ldmatrix")
def _load_matrices(op: Op) -> Form:
    count, turns = int(op.word("x1", "x2", "x4")[1:]), op.word("trans")
    if not op.word("m8n8") or op.type.size != 2:
        raise op.refused()
    port = port_of(op, Action.LOAD, U32.size)

    def load(group: Group, base: np.ndarray) -> np.ndarray:
        warps = _whole_warps(op, group)
        # Eight lanes give the rows of each matrix, and four lanes take each row.
        rows = warps.table(base)[warps.row[:, None], warps.lane[:, None] // 4 + np.arange(0, 8 * count, 8)]
        port.require_aligned(group, rows, _ROW_BYTES)
        words = port.load(group, rows + (warps.lane[:, None] % 4 * U32.size))
        _met(group)
        result = np.ascontiguousarray((_transposed(warps, words) if turns else words).T)
        return result if count > 1 else result[0]

    return Form(load, [None], [U32] * count, True, True, WarpGate(op))


@models("movmatrix")
def _move_matrix(op: Op) -> Form:
    op.word("m8n8", "trans")

    def turn(group: Group, words: np.ndarray) -> np.ndarray:
        return _transposed(_whole_warps(op, group), words[:, None])[:, 0]

    return Form(turn, [U32], [U32], True, True, WarpGate(op))
