"""Conversions between types."""

import numpy as np

from kernfuzz.simulator.memory import addresses_of
from kernfuzz.simulator.numbers import (
    directed,
    nearest,
    saturated,
    signed,
    unsigned,
    widened,
    wrapped,
)
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.arithmetic import lanewise
from kernfuzz.simulator.ttir.ops.table import Function

_TOWARDS_ZERO = 0


@lanewise("arith.extsi", "arith.trunci", "arith.extui")
def _between_integers(op: Op) -> Function:
    dtype, read = op.type.dtype, unsigned if op.name == "arith.extui" else signed
    return lambda x: wrapped(read(x), dtype)


@lanewise("arith.extf", "arith.truncf", "tt.fp_to_fp")
def _between_floats(op: Op) -> Function:
    source, dtype = op.operand(0).dtype, op.type.dtype
    if op.attributes.get("rounding") == _TOWARDS_ZERO:
        return lambda x: directed(widened(x), dtype, "rz")
    if dtype.itemsize >= 4 and source.itemsize > 1:
        return lambda x: x.astype(dtype)
    return lambda x: nearest(widened(x), dtype)


@lanewise("arith.sitofp", "arith.uitofp")
def _to_floats(op: Op) -> Function:
    dtype, read = op.type.dtype, signed if op.name == "arith.sitofp" else unsigned
    if dtype.itemsize >= 4:
        return lambda x: read(x).astype(dtype)
    return lambda x: nearest(read(x).astype(float), dtype)


@lanewise("arith.fptosi", "arith.fptoui")
def _to_integers(op: Op) -> Function:
    dtype = op.type.dtype
    # A GPU has no conversion to fewer than 16 bits, and drops the upper ones.
    size = max(dtype.itemsize, 2)
    through = np.dtype(f"i{size}") if op.name == "arith.fptosi" else BITS[size]
    return lambda x: wrapped(saturated(x, through), dtype)


@lanewise("tt.bitcast", "arith.bitcast", "tt.int_to_ptr")
def _reinterpret(op: Op) -> Function:
    dtype = op.type.dtype
    return lambda x: x.view(dtype)


@lanewise("tt.ptr_to_int")
def _address(op: Op) -> Function:
    return addresses_of if op.operand(0).is_pointer else np.asarray
