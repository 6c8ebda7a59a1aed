"""The kernels and variables of a loaded extension, and launching one."""

import ctypes
import functools
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from kernfuzz.backends.simulated import device, launches, ptx_launch
from kernfuzz.backends.simulated.extensions import calls, memory
from kernfuzz.backends.simulated.extensions.calls import Error
from kernfuzz.backends.simulated.extensions.linking import parameters_of
from kernfuzz.backends.simulated.extensions.sources import Origins
from kernfuzz.backends.watching import note_warnings
from kernfuzz.simulator.memory import NULL_PAGE
from kernfuzz.simulator.ptx.kernel import USUAL_SHARED_BYTES, Kernel, Launch, Module
from kernfuzz.simulator.regions import Region, View
from kernfuzz.simulator.report import NotModelled

# What nvcc registers points to the fat binary, whose header ends with the size of the rest.
_WRAPPER, _HEADER, _POINTER = struct.Struct("8xP"), struct.Struct("8xQ"), struct.Struct("P")
# For messages about memory from cudaMalloc, which has no type but that of the kernel's parameter.
_POINTEES = {"float": "f4", "double": "f8", "int": "i4", "unsigned int": "u4", "long": "i8", "__half": "f2"}

_described: dict[str, tuple[str, Origins]] = {}  # by the library's path


class _Mapping(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (("path", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def describe(library: Path, source: str, origins: Origins) -> None:
    _described[str(library)] = source, origins


@attrs.frozen(eq=False)
class Binary:
    """The device code of one source file."""

    module: Module
    source: str
    architecture: int
    allowed: dict[str, int] = attrs.field(factory=dict)  # dynamic shared memory, by kernel

    def kernel(self, symbol: str) -> Kernel:
        return ptx_launch.kernel_of(self.module, symbol)

    def dynamic_shared(self, symbol: str) -> int:
        return self.allowed.get(symbol, max(USUAL_SHARED_BYTES - self.kernel(symbol).static_shared, 0))


_binaries: dict[int, Binary] = {}


def _read(layout: struct.Struct, address: int) -> int:
    return int(layout.unpack(ctypes.string_at(address, layout.size))[0])


def binary_at(address: int) -> Binary:
    if address not in _binaries:
        mapping, start = _Mapping(), _read(_WRAPPER, address)
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(mapping))
        source, origins = _described.get(mapping.path.decode(errors="surrogateescape"), ("", Origins({})))
        content = ctypes.string_at(start + _HEADER.size, _read(_HEADER, start))
        text = re.search(rb"\.version \d[^\0]*?\.target sm_(\d+)[^\0]*", content)
        if text is None:
            raise NotModelled("the simulator finds no PTX in the extension")
        module = ptx_launch.module_of(origins.in_ptx(text[0].decode(errors="replace")))
        _binaries[address] = Binary(module, source, int(text[1]))
    return _binaries[address]


def region_at(address: int) -> Region | None:
    """In a variable of any extension, or in its other memory."""
    variables = (binary.module.region_at(address) for binary in _binaries.values())
    return next(filter(None, variables), None) or memory.region_at(address)


@functools.cache
def _names(binary: Binary, signature: str, count: int) -> tuple[str, list[str]]:
    """Of the kernel and its parameters."""
    name = (
        re.split(r"[<(]", signature.replace("(anonymous namespace)", ""))[0].split()[-1].rpartition("::")[2]
    )
    return name, ptx_launch.parameter_names(binary.source, name, count)


def _typed(region: Region, declared: str) -> Region:
    dtype = _POINTEES.get(re.sub(r" const|\*| restrict", "", declared))
    if dtype is None or not memory.is_allocated(region):
        return region
    size = np.dtype(dtype).itemsize
    return attrs.evolve(
        region, dtype=np.dtype(dtype), view=View(region.start, size, (region.size // size,), (1,))
    )


def _given(names: list[str], signature: str, parameters: list[bytes]) -> Iterator[tuple[int, Region]]:
    """Each word that points into known memory, which takes the name of its parameter."""
    types = dict(enumerate(parameters_of(signature)))
    for position, (name, content) in enumerate(zip(names, parameters, strict=True)):
        words = np.frombuffer(content, np.int64, len(content) // _POINTER.size).tolist()
        for index, address in enumerate(words):
            if address >= NULL_PAGE and (region := region_at(address)):
                called = f"({name} at byte {index * _POINTER.size})" if index else name
                yield address, _typed(attrs.evolve(region, name=called, cells={}), types.get(position, ""))


def launch(binary: Binary, symbol: str, signature: str, shape: Launch, table: int) -> Error:
    """`table` holds the address of each argument."""
    kernel = binary.kernel(symbol)
    name, names = _names(binary, signature, len(kernel.parameter_sizes))
    shape = shape._replace(allowed=binary.allowed.get(symbol))
    if refusal := kernel.refusal(shape, device.STATE):
        launches.watched(lambda terms, report: None, ptx_launch.LIMIT)  # the verdict is the simulator's
        shaped = kernel.refusal(shape._replace(shared=0), device.STATE) is None
        error = Error.INVALID_VALUE if shaped else Error.INVALID_CONFIGURATION
        return calls.fail(error, f"CUDA refuses to launch {name}: {refusal}")
    parameters = [
        ctypes.string_at(_read(_POINTER, table + position * _POINTER.size), size)
        for position, size in enumerate(kernel.parameter_sizes)
    ]
    given = dict(reversed(list(_given(names, signature, parameters))))
    note_warnings(
        *(
            f"{name} is given {region.name}, whose tensor no longer exists:"
            " a GPU's allocator hands that memory to the next tensor that fits"
            for region in given.values()
            if memory.is_dead(region)
        )
    )
    ptx_launch.launch(kernel, shape, parameters, given.get, _elsewhere)
    return Error.NONE


def _elsewhere(address: int) -> Region | None:
    """For a pointer that the kernel reads from memory."""
    region = region_at(address)
    return region and attrs.evolve(region, cells={})
