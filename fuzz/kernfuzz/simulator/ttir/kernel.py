"""A compiled Triton kernel, and one launch of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.simulator.code import Block, Edge, assemble
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.memory import Finder, Memory
from kernfuzz.simulator.ordering import Ordering
from kernfuzz.simulator.races import beyond_their_scope, races_in
from kernfuzz.simulator.regions import Region
from kernfuzz.simulator.report import Report, Terms
from kernfuzz.simulator.scheduler import Scheduler
from kernfuzz.simulator.ttir.flatten import Flattener
from kernfuzz.simulator.ttir.flow import Facts
from kernfuzz.simulator.ttir.ir import Op, Type
from kernfuzz.simulator.ttir.ops.matrix import scalar_products
from kernfuzz.simulator.ttir.ops.memory import WRITING
from kernfuzz.simulator.ttir.parse import parse
from kernfuzz.simulator.ttir.pointers import ANYWHERE, keep_made_pointers_whole, origins
from kernfuzz.simulator.ttir.undefined import watch_undefined_lanes

# A scan compiles to rounds of shuffles, which come to about this many instructions for each element.
SCAN_OPS = 64
# What `tl.multiple_of`, `tl.max_contiguous`, `tl.max_constancy` and `tl.assume` leave in the text.
_HINTS = ("tt.divisibility", "tt.contiguity", "tt.constancy", "llvm.intr.assume")


def _element_ops(op: Op) -> int:
    lanes = sum(value.type.lanes for value in op.results)
    if op.name == "tt.scan":
        return SCAN_OPS * lanes
    return lanes + scalar_products(op) if op.name == "tt.dot" else lanes


def _written_arguments(blocks: Sequence[Block], facts: Facts[int]) -> frozenset[int]:
    """Loads from the others cannot race, and are not recorded."""
    writes = [step for block in blocks for step in block.steps if step.op and step.op.name in WRITING]
    return frozenset().union(*(facts[step.reads[1]] for step in writes))


def _scalar(value: Any, type: Type) -> np.ndarray:
    if type.dtype.kind == "i":  # an unsigned argument arrives by its bits
        return np.array([int(value or 0) % 2**64], np.uint64).astype(type.dtype)
    return np.array([value], type.dtype)


class Kernel:
    def __init__(self, text: str, library: str) -> None:
        """From TTIR in generic form. Files whose path starts with `library` are Triton's own."""
        functions = {op.attributes["sym_name"]: op for op in parse(text, library)}
        entry = next(op for op in functions.values() if op.attributes.get("sym_visibility") != "private")
        self.name: str = entry.attributes["sym_name"]
        flat = Flattener(functions)
        with np.errstate(all="ignore"):
            flat.function(entry.regions[0])
            pointed_into = origins(flat.blocks)
            self._written = _written_arguments(flat.blocks, pointed_into)
            keep_made_pointers_whole(flat.blocks, pointed_into)
            watch_undefined_lanes(flat)
        self._code, self._lanes = assemble(flat.blocks, flat.registers), flat.lanes
        self._types = [value.type for value in entry.regions[0][0].parameters]
        ops = [step.op for block in flat.blocks for step in block.steps if step.op]
        self._retypes_pointers = any(
            op.name in ("tt.bitcast", "tt.int_to_ptr", "tt.load") and op.type.is_pointer for op in ops
        )
        self.element_ops = sum(map(_element_ops, ops))  # each thread's code spells out its share of these
        self.has_hints = any(hint in text for hint in _HINTS)
        self._reached: dict[frozenset[Edge], tuple[Any, Any]] = {}
        # What any launch could report as run.
        self.lines = frozenset(line for block in flat.blocks for line in block.lines)
        self.branches = frozenset(edge.way for block in flat.blocks for edge in block.edges if edge.way)

    def launch(
        self,
        grid: Grid,
        arguments: Sequence[Any],
        terms: Terms,
        report: Report,
        finder: Finder | None = None,
    ) -> Memory:
        """Tensors are given as regions. The report holds what was seen even if this raises."""
        memory = Memory(grid, report, finder)
        memory.checks_alignment = self._retypes_pointers
        scheduler = Scheduler(self._code, memory)
        waves = grid.waves(self._lanes, self._code.polls, terms.schedule)
        with np.errstate(all="ignore"):  # a GPU overflows in silence, and idle lanes often do
            scheduler.run(waves, self._bound(arguments, memory))
            report.faults += races_in(memory.record, grid, terms.any_order, Ordering(memory.record))
            report.warnings.update(beyond_their_scope(memory.record, 1, "program"))
        if grid.count:
            report.ran, report.branches = self._reached_by(frozenset(scheduler.taken))
        return memory

    def as_bytes(self, arguments: Sequence[Any]) -> list[bytes]:
        values = (each.view.address if isinstance(each, Region) else each for each in arguments)
        return [_scalar(value, type).tobytes() for value, type in zip(values, self._types, strict=True)]

    def _bound(self, arguments: Sequence[Any], memory: Memory) -> list[np.ndarray]:
        regions = {position: each for position, each in enumerate(arguments) if isinstance(each, Region)}
        anywhere = ANYWHERE in self._written or not self._written <= regions.keys()
        written = {region.allocation for position, region in regions.items() if position in self._written}
        for region in regions.values():
            region.written = anywhere or region.allocation in written
        return [
            np.array([memory.add(each)]) if isinstance(each, Region) else _scalar(each, type)
            for each, type in zip(arguments, self._types, strict=True)
        ]

    def _reached_by(self, edges: frozenset[Edge]) -> tuple[Any, Any]:
        if edges not in self._reached:
            lines = frozenset(self._code.blocks[0].lines).union(*(edge.target.lines for edge in edges))
            self._reached[edges] = lines, frozenset(edge.way for edge in edges if edge.way)
        return self._reached[edges]
