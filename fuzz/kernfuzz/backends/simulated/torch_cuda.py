"""`torch.cuda` and `torch.accelerator`, as they answer on a machine with one GPU.

Work is done by the time that a call returns, so streams and events have nothing to wait for.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn, Self

import attrs
import torch

from kernfuzz.backends.simulated import device as gpu
from kernfuzz.backends.simulated.torch_mode import GPU, as_device, named_place
from kernfuzz.backends.simulated.torch_places import Place, usage
from kernfuzz.backends.simulated.torch_random import DEFAULT, Generator
from kernfuzz.declare.options import skip

# For libraries that parse `torch.version.cuda`, where torch was built without it.
CUDA_VERSION = "12.8"
# The modules that define what `torch.cuda` and `torch.accelerator` export.
_CUDA_MODULES = ("torch.cuda", "torch.cuda.memory", "torch.cuda.random", "torch.cuda.streams")
_ACCELERATOR_MODULES = ("torch.accelerator", "torch.accelerator.memory")


@attrs.frozen
class Properties:
    name: str = gpu.NAME
    major: int = gpu.CAPABILITY[0]
    minor: int = gpu.CAPABILITY[1]
    total_memory: int = gpu.MEMORY_BYTES
    multi_processor_count: int = gpu.MULTIPROCESSORS
    warp_size: int = gpu.WARP_SIZE
    regs_per_multiprocessor: int = gpu.REGISTERS
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = gpu.SHARED_BYTES
    shared_memory_per_multiprocessor: int = gpu.SHARED_BYTES + 2**10  # the driver keeps a KiB of each block's
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 1536
    L2_cache_size: int = 48 * 2**20
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = gpu.NAME
    uuid: Any = attrs.field(default=uuid.UUID(int=0))


def _require_the_gpu(device: Any = None) -> None:
    """None and a negative number mean the current device."""
    if device is None or isinstance(device, _Device) or (isinstance(device, int) and device < 0):
        return
    if named_place(device) is not Place.GPU:
        raise ValueError(f"expected a GPU, not {as_device(device)}")


def _about_the_gpu(answer: Callable[[], Any]) -> Callable[..., Any]:
    def ask(device: Any = None) -> Any:
        _require_the_gpu(device)
        return answer()

    return ask


def _nothing(*args: Any, **options: Any) -> None:
    """For what only tunes or drains a real device."""


def _not_modelled(what: str) -> Callable[..., NoReturn]:
    return lambda *args, **options: skip(f"the simulated GPU does not model {what}")


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        _require_the_gpu(device)
        self.idx = 0


class Event:
    """It times the host."""

    device = GPU

    def __init__(self, *args: Any, **options: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("both events must be recorded before the time between them is asked for")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing


class Stream(torch.Stream):
    device, device_index, stream_id = GPU, 0, 0
    _numbers = itertools.count()  # the default stream is made first, and CUDA calls it 0
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __new__(cls, *args: Any, **options: Any) -> Any:
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, priority: int = 0, **options: Any) -> None:
        _require_the_gpu(device)
        self.priority = priority
        self.cuda_stream = self.stream_id = next(self._numbers)
        self._outer: list[Stream] = []

    def __enter__(self) -> Self:
        self._outer.append(_thread.stream)
        _thread.stream = self
        return self

    def __exit__(self, *details: object) -> None:
        _thread.stream = self._outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = _nothing


_DEFAULT_STREAM = Stream()


class _Thread(threading.local):
    stream = _DEFAULT_STREAM


_thread = _Thread()


def _set_stream(stream: Stream | None) -> None:
    _thread.stream = stream or _thread.stream


def _reset_peak() -> None:
    usage.peak = usage.now


def _statistics() -> dict[str, int]:
    return {"num_ooms": 0, "num_alloc_retries": 0} | {
        f"{kind}_bytes.all.{when}": size
        for kind in ("allocated", "reserved", "active", "requested")
        for when, size in (("current", usage.now), ("peak", usage.peak))
    }


_free_and_total = _about_the_gpu(lambda: (max(gpu.MEMORY_BYTES - usage.now, 0), gpu.MEMORY_BYTES))
# `torch.cuda` and `torch.accelerator` have these under the same names.
_SHARED: dict[str, Any] = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "synchronize": _require_the_gpu,
    "current_stream": _about_the_gpu(lambda: _thread.stream),
    "set_stream": _set_stream,
    "empty_cache": _nothing,
    "memory_allocated": _about_the_gpu(lambda: usage.now),
    "memory_reserved": _about_the_gpu(lambda: usage.now),
    "max_memory_allocated": _about_the_gpu(lambda: usage.peak),
    "max_memory_reserved": _about_the_gpu(lambda: usage.peak),
    "memory_stats": _about_the_gpu(_statistics),
    "reset_peak_memory_stats": _about_the_gpu(_reset_peak),
    "reset_accumulated_memory_stats": _require_the_gpu,
}
_ACCELERATOR: dict[str, Any] = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: 0,
    "current_device_idx": lambda: 0,
    "set_device_index": _require_the_gpu,
    "set_device_idx": _require_the_gpu,
    "device_index": _Device,
    "get_memory_info": _free_and_total,
}
_CUDA: dict[str, Any] = {
    "init": _nothing,
    "is_initialized": lambda: True,
    "current_device": lambda: 0,
    "set_device": _require_the_gpu,
    "device": _Device,
    "device_of": lambda tensor: _Device(None),
    "get_device_properties": _about_the_gpu(Properties),
    "get_device_name": _about_the_gpu(lambda: gpu.NAME),
    "get_device_capability": _about_the_gpu(lambda: gpu.CAPABILITY),
    "get_arch_list": lambda: ["sm_{}{}".format(*gpu.CAPABILITY)],
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_tf32_supported": lambda: True,
    "Stream": Stream,
    "Event": Event,
    "stream": lambda stream: stream or contextlib.nullcontext(),
    "default_stream": _about_the_gpu(lambda: _DEFAULT_STREAM),
    "is_current_stream_capturing": lambda: False,
    "default_generators": (DEFAULT,),
    "manual_seed": DEFAULT.manual_seed,
    "manual_seed_all": DEFAULT.manual_seed,
    "seed": DEFAULT.seed,
    "seed_all": DEFAULT.seed,
    "initial_seed": DEFAULT.initial_seed,
    "get_rng_state": _about_the_gpu(DEFAULT.get_state),
    "get_rng_state_all": lambda: [DEFAULT.get_state()],
    "set_rng_state": lambda new_state, device=None: DEFAULT.set_state(new_state),
    "set_rng_state_all": lambda new_states: DEFAULT.set_state(*new_states),
    "mem_get_info": _free_and_total,
    "reset_max_memory_allocated": _about_the_gpu(_reset_peak),
    "set_per_process_memory_fraction": _nothing,
    "set_sync_debug_mode": _nothing,
    "ipc_collect": _nothing,
    "memory_summary": _not_modelled("the caching allocator"),
    "graph": _not_modelled("CUDA graphs"),
    "make_graphed_callables": _not_modelled("CUDA graphs"),
}


def _no_real_device() -> NoReturn:
    """torch calls this before it first touches a real GPU, so whatever is not modelled ends here."""
    caller = sys._getframe(1)
    inside = caller.f_globals.get("__name__", "").startswith("torch.")
    what = f"{caller.f_globals['__name__']}.{caller.f_code.co_name}" if inside else "this call of torch"
    skip(f"the simulated GPU does not model {what}, which needs a real CUDA device")


def _in_place_of(original: Any, ours: Any) -> Any:
    """A function of its own for each name: Dynamo, which optimizers import, keeps its rules by identity."""
    if not inspect.isroutine(ours):
        return ours
    return functools.wraps(original, updated=())(lambda *args, **options: ours(*args, **options))


def _replace(modules: tuple[str, ...], table: dict[str, Any]) -> None:
    for module in filter(None, map(sys.modules.get, modules)):
        for name in table.keys() & vars(module).keys():
            setattr(module, name, _in_place_of(getattr(module, name), table[name]))


def install() -> None:
    _replace(_CUDA_MODULES, _SHARED | _CUDA)
    torch.cuda._lazy_init = torch.cuda.memory._lazy_init = _no_real_device
    _replace(_ACCELERATOR_MODULES, _SHARED | _ACCELERATOR)
    # The class stays, since libraries name it in their annotations.
    torch.cuda.CUDAGraph.__new__ = _not_modelled("CUDA graphs")
    for mark in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, mark, _nothing)
    torch.Generator = Generator
    torch.version.cuda = torch.version.cuda or CUDA_VERSION
    torch._C._cuda_getCurrentRawStream = lambda index: _thread.stream.cuda_stream
