"""`tl.device_print`, in a GPU's format. A lane is printed once, where a GPU repeats it for each thread."""

from collections.abc import Iterator

import numpy as np

from kernfuzz.simulator.group import Group
from kernfuzz.simulator.memory import addresses_of
from kernfuzz.simulator.numbers import unsigned
from kernfuzz.simulator.probes import PROBE
from kernfuzz.simulator.ttir.ir import Op, Type
from kernfuzz.simulator.ttir.ops.device import effect
from kernfuzz.simulator.ttir.ops.table import Function, whole


def _values(x: np.ndarray, type: Type, in_hex: bool, has_sign: bool) -> Iterator[str]:
    if type.is_pointer:
        x, form = addresses_of(x), "#x"
    elif in_hex:
        x, form = unsigned(x), f"#0{2 + 2 * x.itemsize}x"
    elif x.dtype.kind in "ib":
        x, form = x if has_sign else unsigned(x), "d"
    else:
        x, form = x.astype(float), "f"
    return (format(value, form) for value in x.reshape(-1).tolist())


def _places(tile: tuple[int, ...]) -> Iterator[str]:
    widths = [len(str(size - 1)) for size in tile]
    return (", ".join(map(str.rjust, map(str, place), widths)) for place in np.ndindex(tile))


@effect("tt.print")
def _print(op: Op) -> Function:
    prefix, in_hex, signs = (op.attributes[name] for name in ("prefix", "hex", "isSigned"))
    if prefix.startswith(PROBE):
        number = int(prefix.removeprefix(PROBE))
        return lambda group, *operands: group.scheduler.memory.report.readings.note(number, *operands)

    def show(group: Group, *operands: np.ndarray) -> None:
        sizes, count = group.scheduler.memory.grid.sizes, len(group.programs)
        for row, program in enumerate(group.programs.tolist()):
            name = f"pid {tuple(map(int, np.unravel_index(program, sizes, order='F')))}"
            if not operands:
                print(name + prefix)
            for position, (x, sign) in enumerate(zip(operands, signs, strict=True)):
                type, label = op.operand(position), f"(operand {position}) " if len(operands) > 1 else ""
                values = _values(whole(x, type.shape, count)[row : row + 1], type, in_hex, sign)
                for place, value in zip(_places(type.shape), values, strict=True):
                    print(f"{name} idx ({place}){prefix}{label}{value}")

    return show
