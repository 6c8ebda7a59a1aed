"""A launch's arguments as the bytes that the kernel's parameters take."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.cuda.compiler import Parameter

_POINTER_BYTES = 8
_FLOAT_CODES = {4: "<f", 8: "<d"}


def _pack_one(value: Any, parameter: Parameter) -> bytes | None:
    """None where the value does not suit the parameter."""
    kind, size = parameter.kind, parameter.size
    if value is None or hasattr(value, "data_ptr"):
        address = 0 if value is None else value.data_ptr()
        return address.to_bytes(size, "little") if size == _POINTER_BYTES and kind != "f" else None
    if isinstance(value, np.generic):
        if kind == "b" and value.nbytes == size:
            return value.tobytes()
        value = value.item()
    if isinstance(value, float) or (isinstance(value, int) and kind == "f"):
        return struct.pack(_FLOAT_CODES[size], value) if kind in "fb" and size in _FLOAT_CODES else None
    if isinstance(value, int) and -(2 ** (8 * size - 1)) <= value < 2 ** (8 * size):
        return value.to_bytes(size, "little", signed=value < 0)
    return None


def pack(name: str, arguments: Sequence[Any], parameters: Sequence[Parameter]) -> list[bytes]:
    """The driver reads as many bytes as each parameter has, so a slip here would be silent garbage."""
    if len(arguments) != len(parameters):
        raise TypeError(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
    packed = []
    for position, (value, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        content = _pack_one(value, parameter)
        if content is None:
            given = "a tensor" if hasattr(value, "data_ptr") else repr(value)
            wanted = {"f": "float", "b": "value"}.get(parameter.kind, "integer")
            raise TypeError(
                f"argument {position} of {name} is a {8 * parameter.size}-bit {wanted}, not {given}"
            )
        packed.append(content)
    return packed
