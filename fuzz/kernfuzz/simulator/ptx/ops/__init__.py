"""What each PTX opcode does. Importing a module here lists its opcodes in the table."""

from kernfuzz.simulator.ptx.ops import (  # noqa: F401
    arrivals,
    bits,
    conversions,
    copies,
    device,
    floats,
    integers,
    matrix,
    memory,
    moves,
    warp,
)
from kernfuzz.simulator.ptx.ops.table import Form, form_of

__all__ = ["Form", "form_of"]
