"""Kernels that take torch tensors, on any device that torch knows."""

import contextlib
import functools
import importlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from kernfuzz.backends import sharing, torch_flags, vast
from kernfuzz.backends.guarded import GuardedBytes
from kernfuzz.backends.interface import Arrays, Backend, Buffer, Forward, Pullback
from kernfuzz.backends.launch_errors import Runtime
from kernfuzz.backends.simulated.device import STATE as SIMULATED_GPU
from kernfuzz.backends.watching import note_limits
from kernfuzz.data.recipe import DENSE, VAST
from kernfuzz.declare.options import skip
from kernfuzz.patterns.layouts import placement
from kernfuzz.simulator.regions import View
from kernfuzz_oracles import numpy_dtype

# numpy has no such types of its own, so they cross as integers of the same width.
_CARRIERS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}
# The caching allocator has a pool for blocks up to 1 MiB and one for larger ones, in segments of these sizes.
_POOL_BLOCKS = (2**20, 2**20, 20 * 2**20)
_LOAD_SIZE, _LOAD_LAUNCHES = 2048, 4
_HOST = torch.device("cpu")
# The attribute of a storage that tells the simulator which of its bytes are elements, and not guard bands.
OWN_VIEW = "kernfuzz_view"
CLEAN_SHARED_MEMORY = "reads of stale shared memory: filling it needs an NVRTC that suits this GPU and driver"


@functools.cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


def mark_own(tensor: Any) -> None:
    view = View(tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tensor.stride())
    setattr(tensor.untyped_storage(), OWN_VIEW, view)


class TorchBuffer(GuardedBytes):
    def __init__(self, values: np.ndarray, layout: str, guard: int, device: torch.device) -> None:
        super().__init__(values, layout, guard)
        offset, dtype = self.placement.offset, _torch_dtype(values.dtype)
        if device == _HOST:
            self._remote = None
            self.array: Any = torch.frombuffer(self.memory[self.band :], dtype=dtype)
        else:
            self._remote = torch.from_numpy(self.memory).to(device)
            self.array = torch.empty(0, dtype=dtype, device=device).set_(self._remote.untyped_storage())
            offset += self.band // values.itemsize
        self.array.as_strided_(values.shape, self.placement.strides, offset)  # in place, so it is no view
        self._address = self.array.data_ptr()
        mark_own(self.array)

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        same_view = (self.array.shape, self.array.stride()) == (self.shape, self.placement.strides)
        same_view &= self.array.data_ptr() == self._address  # `tensor.data = ...` gives it other memory
        if not same_view or self.array.requires_grad or not super().refill(values, layout, guard):
            return False
        if self._remote is not None:
            self._remote.copy_(torch.from_numpy(self.memory))
        # A cache that watches the version counter is correct, so this write must count as one.
        torch.autograd.graph.increment_version(self.array)
        return True

    def current(self) -> np.ndarray:
        return self.memory if self._remote is None else self._remote.cpu().numpy()


class VastBuffer(GuardedBytes):
    """The checks read a dense copy of its elements. Its gaps are the simulator's to watch."""

    def __init__(self, values: np.ndarray, guard: int) -> None:
        super().__init__(values, DENSE, guard)
        spread, dense = placement(VAST, values.shape), self.elements(self.memory)
        memory = vast.untouched(spread.span(values.shape) * values.itemsize)
        steps = [stride * values.itemsize for stride in spread.strides]
        self._spread: np.ndarray = np.ndarray(values.shape, dense.dtype, memory, 0, steps)
        self._spread[...] = dense
        self.array: Any = torch.empty(0, dtype=_torch_dtype(values.dtype), device=_HOST)
        self.array.set_(torch.from_numpy(memory).untyped_storage(), 0, values.shape, spread.strides)
        mark_own(self.array)

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        return False

    def current(self) -> np.ndarray:
        self.elements(self.memory)[...] = self._spread
        return self.memory


def _cuda_runtime() -> Runtime | None:
    """The one that torch shares with its extensions; None where it is linked in statically."""
    with contextlib.suppress(AttributeError):
        return Runtime(torch._C.__file__, "hip" if torch.version.hip else "cuda")
    return None


class TorchBackend(Backend):
    def __init__(self, device: torch.device, name: str | None = None) -> None:
        """`name` is the user's for the device, which has another number where it alone is visible."""
        self._device, self.device = device, name or str(device)
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._runtime = _cuda_runtime() if device.type == "cuda" else None
        self._streams: list[Any] = []
        self._target: str | None = None
        self._first_flags = torch_flags.current()  # as the user's imports left them
        self._flags: dict[str, torch_flags.Flags] = {}

    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        if self.device.startswith("mps") and values.dtype.name.startswith(("float64", "float8")):
            skip(f"mps has no {values.dtype.name}")
        return (
            VastBuffer(values, guard) if layout == VAST else TorchBuffer(values, layout, guard, self._device)
        )

    def to_numpy(self, value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            return super().to_numpy(value)
        tensor = value if value.layout is torch.strided else value.detach().to_dense()
        if carrier := _CARRIERS.get(tensor.dtype):
            carried = tensor.detach().resolve_neg().view(carrier).numpy(force=True).copy()
            return carried.view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))
        return tensor.numpy(force=True).copy()

    def reread(self, value: Any) -> np.ndarray | None:
        try:
            return self.to_numpy(value)
        except RuntimeError as error:
            # Until a graph is recorded, torch.compile frees its outputs, and makes the old tensors say so.
            if "CUDAGraph" in str(error) and "overwritten" in str(error):
                return None
            raise

    def is_replayed_into(self, value: Any) -> bool:
        if self._device.type != "cuda" or not isinstance(value, torch.Tensor):
            return False
        return any(
            0 <= value.data_ptr() - segment["address"] < segment["total_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )

    def differentiate(
        self, forward: Forward, arguments: Arrays, wrt: Collection[str], mutated: Collection[str]
    ) -> tuple[Arrays, Pullback]:
        leaves, arguments = {}, dict(arguments)
        for name in wrt:
            tensor = arguments[name].detach()
            if name in mutated:  # a leaf cannot be written, so the buffer becomes a copy of one
                leaves[name] = tensor.clone().requires_grad_()
                arguments[name] = tensor.copy_(leaves[name])
            else:
                leaves[name] = arguments[name] = tensor.requires_grad_()
        with torch.enable_grad():
            outputs = forward(arguments)

        def pullback(grad_out: Arrays) -> Arrays:
            linked = [name for name in grad_out if getattr(outputs[name], "requires_grad", False)]
            if not linked:
                return dict.fromkeys(leaves)
            # On a device's own thread, a build would not stop the kernel's clock, and the runtime would
            # keep a launch's error where `wait` cannot read it.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(
                    [outputs[name] for name in linked],
                    list(leaves.values()),
                    [grad_out[name] for name in linked],
                    allow_unused=True,
                )
            return dict(zip(leaves, gradients, strict=True))

        return outputs, pullback

    def switch_to(self, target: str) -> None:
        """Each target keeps its flags, and is not reset after a call: it may set them only in its first."""
        if target == self._target:
            return
        if self._target is not None:
            self._flags[self._target] = torch_flags.current()
            torch_flags.restore(self._first_flags)
            if target in self._flags:
                torch_flags.restore(self._flags[target])
        self._target = target

    def _forget_launch_error(self) -> None:
        """One that an import, a setup or a skipped call left would be raised by our own next launch."""
        if self._runtime is not None:
            self._runtime.forget()

    def running(self, dtype: str, stress: bool) -> contextlib.AbstractContextManager[None]:
        self._forget_launch_error()
        if not stress or self._module is None or not hasattr(self._module, "Stream"):
            return super().running(dtype, stress)
        self._streams = self._streams or [self._module.Stream(), self._module.Stream()]
        side, rival = self._streams
        with self._module.stream(rival):
            load = torch.ones(_LOAD_SIZE, _LOAD_SIZE, device=self._device)
            for _ in range(_LOAD_LAUNCHES):
                load @ load
        return self._module.stream(side)

    def dirty(self, byte: int, sizes: Collection[int]) -> None:
        if self._module is None:
            SIMULATED_GPU.dirty(byte)
            return
        self._forget_launch_error()
        blocks = [
            torch.full((size,), byte, dtype=torch.uint8, device=self._device)
            for size in (*sizes, *_POOL_BLOCKS)
        ]
        del blocks
        if self._device.type == "cuda":
            from kernfuzz.backends.cuda.shared_memory import dirty_shared_memory

            if not dirty_shared_memory(byte):
                note_limits(CLEAN_SHARED_MEMORY)

    def check_launches(self) -> None:
        if self._runtime is not None:
            self._runtime.check()

    def is_busy(self, outputs: Arrays) -> bool:
        stream = getattr(self._module, "current_stream", None)
        return stream is not None and not stream().query()

    def wait(self) -> None:
        if self._module is not None:
            self._module.synchronize()
        self.check_launches()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
            isinstance(error, RuntimeError)
            and any(text in str(error) for text in ("can't allocate memory", "out of memory", "ALLOC_FAILED"))
        )

    def own_dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def own_device(self) -> Any:
        return self._device

    def hardware(self) -> str:
        name = getattr(self._module, "get_device_name", None)
        return str(name(self._device)) if name else ""


def open_device(device: str | None) -> Backend:
    if device is None:
        found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        device = "cpu" if found is None else found.type
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return TorchBackend(_HOST)
    if kind == "npu":
        with contextlib.suppress(ImportError):
            importlib.import_module("torch_npu")
    module: Any = getattr(torch, kind, None)
    number = sharing.local_index(device)
    if module is None or not module.is_available() or number >= module.device_count():
        skip(f"torch finds no {device} device")
    if index and hasattr(module, "set_device"):
        module.set_device(number)
    sharers = sharing.sharers()
    if sharers > 1 and hasattr(module, "set_per_process_memory_fraction"):
        module.set_per_process_memory_fraction(1 / sharers)
    return TorchBackend(torch.device(f"{kind}:{number}" if index else kind), device)
