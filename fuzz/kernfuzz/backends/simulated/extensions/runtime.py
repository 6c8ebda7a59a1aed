"""What the C++ under `native/` asks of Python: the CUDA runtime's work, and the places of tensors."""

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kernfuzz.backends.simulated import device, launches, ptx_launch, tensors
from kernfuzz.backends.simulated.extensions import calls, kernels, memory
from kernfuzz.backends.simulated.extensions.calls import Error, fail
from kernfuzz.backends.simulated.torch_cuda import Properties
from kernfuzz.backends.simulated.torch_mode import named_place
from kernfuzz.backends.simulated.torch_places import Place, moved, place_of, put, usage
from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.declare.options import skip
from kernfuzz.simulator.ptx.kernel import Extent, Launch
from kernfuzz.simulator.report import Report, Stopped, Terms
from kernfuzz.simulator.strays import OVERRUN

MOST_BLOCKS = 24  # on one multiprocessor
_PROPERTIES = Properties()
# By `cudaMemcpyKind`: whether the target, and the source, are said to be on the device.
_ON_DEVICE = {1: (True, False), 2: (False, True), 3: (True, True)}
_ANSWERS: dict[str, Callable[..., Any]] = {"saw": memory.saw}


def _answers(function: Callable[..., Any]) -> Callable[..., Any]:
    _ANSWERS[function.__name__] = function
    return function


def answer(name: str, arguments: tuple[Any, ...]) -> Any:
    try:
        with torch._C.DisableTorchFunction(), launches.ours():
            return _ANSWERS[name](*arguments)
    except BaseException as error:
        calls.state.ending = calls.state.ending or error
        raise


@_answers
def not_modelled(what: str) -> NoReturn:
    skip(f"the simulated GPU does not model {what}")


@_answers
def throws() -> None:
    calls.state.threw = True


@_answers
def last_error(taken: bool) -> Error:
    error = calls.state.error
    calls.state.error = Error.NONE if taken else error
    return error


@_answers
def claims_gpu(tensor: Any) -> bool:
    return place_of(tensor).claims_gpu


@_answers
def is_pinned(tensor: Any) -> bool:
    return place_of(tensor) is Place.PINNED


@_answers
def placed(result: Any, source: Any, named: str, pinned: bool) -> Any:
    """`source` is the op's first tensor, if it has one, and `named` the device that it was told, or ""."""
    place = named_place(named) if named else Place.HOST if source is None else place_of(source)
    if place is None or place is Place.UNKNOWN:
        return result
    if not place.claims_gpu:
        place = Place.PINNED if pinned else Place.HOST
    return put(result, place) if source is None else moved(result, source, place)


@_answers
def other_device(index: int) -> NoReturn:
    skip(f"it asks for cuda:{index}, and there is one simulated GPU")


@_answers
def figure(name: str) -> int:
    ours = {"most_blocks": MOST_BLOCKS, "free_memory": max(device.MEMORY_BYTES - usage.now, 0)}
    return int(ours[name] if name in ours else getattr(_PROPERTIES, name))


@_answers
def write_name(to: int) -> None:
    ctypes.memmove(to, device.NAME.encode(), len(device.NAME))


@_answers
def launch(
    at: int, symbol: str, signature: str, grid: Extent, block: Extent, table: int, shared: int, together: int
) -> Error:
    if calls.state.ending:  # the extension caught it, and goes on with memory that means nothing
        raise calls.state.ending
    if not at:
        return fail(Error.INVALID_FUNCTION, "CUDA refuses to launch a function that is no kernel")
    shape = Launch(grid, block, shared, cooperative=bool(together))
    return kernels.launch(kernels.binary_at(at), symbol, signature, shape, table)


@_answers
def allow_shared(at: int, symbol: str, size: int) -> Error:
    if not at:
        return fail(Error.INVALID_FUNCTION, "cudaFuncSetAttribute is given a function that is no kernel")
    binary = kernels.binary_at(at)
    if not 0 <= size <= (most := device.SHARED_BYTES - binary.kernel(symbol).static_shared):
        reason = f"cudaFuncSetAttribute asks for {size:,} bytes of shared memory, and may have {most:,}"
        return fail(Error.INVALID_VALUE, reason)
    binary.allowed[symbol] = size
    return Error.NONE


@_answers
def kernel_figure(at: int, symbol: str, name: str) -> int:
    if not at:
        not_modelled("a query about a function that is no kernel")
    binary = kernels.binary_at(at)
    own = {"architecture": binary.architecture, "dynamic_shared": binary.dynamic_shared(symbol)}
    return int(own[name] if name in own else getattr(binary.kernel(symbol), name))


@_answers
def occupancy(at: int, symbol: str, threads: int, shared: int) -> int:
    """PTX does not say how many registers a kernel takes, so they never limit it."""
    if not 0 < threads <= kernel_figure(at, symbol, "most_threads"):
        return 0
    whole = _PROPERTIES.shared_memory_per_multiprocessor
    each = shared + kernel_figure(at, symbol, "static_shared") + whole - device.SHARED_BYTES
    warps = -(-threads // device.WARP_SIZE)
    return min(
        MOST_BLOCKS, whole // each, _PROPERTIES.max_threads_per_multi_processor // device.WARP_SIZE // warps
    )


def _give(to: int, address: int) -> Error:
    ctypes.c_void_p.from_address(to).value = address
    return Error.NONE


@_answers
def allocate(to: int, size: int) -> Error:
    if size > device.MEMORY_BYTES:
        return fail(Error.OUT_OF_MEMORY, f"cudaMalloc is out of memory for {size:,} bytes")
    try:
        return _give(to, size and memory.allocate(size))
    except RuntimeError as error:  # the host's memory, not the device's
        raise MemoryError from error


@_answers
def free(address: int) -> Error:
    if address and not memory.free(address):
        return fail(Error.INVALID_VALUE, "cudaFree is given memory that is freed, or is not from cudaMalloc")
    return Error.NONE


@_answers
def locate(to: int, at: int, symbol: str) -> Error:
    if not at:
        return fail(Error.INVALID_SYMBOL, "CUDA is given a symbol that is no variable of the device")
    return _give(to, kernels.binary_at(at).module.bytes_of(symbol).ctypes.data)


def _stop(message: str) -> None:
    def simulate(terms: Terms, report: Report) -> None:
        report.faults.append(Failure(Kind.OUT_OF_BOUNDS, OVERRUN, message, place="the host's code"))
        raise Stopped(message)

    launches.watched(simulate, ptx_launch.LIMIT)


def _refusal(action: str, address: int, size: int, on_device: bool) -> Error:
    """For one end of a copy or a fill. Stops one that would pass the end of its memory."""
    if not address:
        return fail(Error.INVALID_VALUE, f"{action} a null pointer")
    region = kernels.region_at(address)
    if not on_device and region and address == region.start + region.size:
        return Error.NONE  # the host's own memory, which happens to follow
    if region is None and on_device and (region := tensors.region_at(address)) is None:
        skip(f"{action} an address that is in no known memory of the simulated GPU")
    if region and region.unreachable == memory.FREED:
        return fail(Error.INVALID_VALUE, f"{action} memory that was freed")
    if region and size > (room := region.start + region.size - address):
        _stop(f"{action} {size:,} bytes of {region.name}, which ends after {room:,}")
    return Error.NONE


@_answers
def fill(to: int, byte: int, size: int) -> Error:
    if size and (error := _refusal("cudaMemset writes", to, size, on_device=True)):
        return error
    ctypes.memset(to, byte, size)
    return Error.NONE


@_answers
def copy(to: int, source: int, size: int, kind: int) -> Error:
    ends = _ON_DEVICE.get(kind, (False, False))
    for action, address, on_device in zip(("writes", "reads"), (to, source), ends, strict=True):
        if size and (error := _refusal(f"cudaMemcpy {action}", address, size, on_device)):
            return error
    ctypes.memmove(to, source, size)
    return Error.NONE
