"""Kernels that take torch tensors, on any device that torch knows."""

import contextlib
import functools
import importlib
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from kernfuzz.backends import SHARERS_VARIABLE
from kernfuzz.backends.guarded import GuardedBytes
from kernfuzz.backends.interface import Arrays, Backend, Buffer, Forward, Pullback
from kernfuzz.declare.options import skip
from kernfuzz_oracles import numpy_dtype

# numpy has no such types of its own, so they cross as integers of the same width.
_CARRIERS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}
# The caching allocator has a pool for blocks up to 1 MiB and one for larger ones, in segments of these sizes.
_POOL_BLOCKS = (2**20, 2**20, 20 * 2**20)
_LOAD_SIZE, _LOAD_LAUNCHES = 2048, 4
_HOST = torch.device("cpu")


@functools.cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


class TorchBuffer(GuardedBytes):
    def __init__(self, values: np.ndarray, layout: str, guard: int, device: torch.device) -> None:
        super().__init__(values, layout, guard)
        offset = self.placement.offset
        if device == _HOST:
            self._remote = None
            storage = torch.from_numpy(self.memory[self.band :]).untyped_storage()
        else:
            self._remote = torch.from_numpy(self.memory).to(device)
            storage, offset = self._remote.untyped_storage(), offset + self.band // values.itemsize
        self.array: Any = torch.empty(0, dtype=_torch_dtype(values.dtype), device=device)
        self.array.set_(storage, offset, values.shape, self.placement.strides)

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        same_view = (self.array.shape, self.array.stride()) == (self.shape, self.placement.strides)
        if not same_view or self.array.requires_grad or not super().refill(values, layout, guard):
            return False
        if self._remote is not None:
            self._remote.copy_(torch.from_numpy(self.memory))
        # A cache that watches the version counter is correct, so this write must count as one.
        torch.autograd.graph.increment_version(self.array)
        return True

    def current(self) -> np.ndarray:
        return self.memory if self._remote is None else self._remote.cpu().numpy()


class TorchBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self._device, self.device = device, str(device)
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._streams: list[Any] = []

    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        if self.device.startswith("mps") and values.dtype.name.startswith(("float64", "float8")):
            skip(f"mps has no {values.dtype.name}")
        return TorchBuffer(values, layout, guard, self._device)

    def to_numpy(self, value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            return super().to_numpy(value)
        tensor = value if value.layout is torch.strided else value.detach().to_dense()
        if carrier := _CARRIERS.get(tensor.dtype):
            carried = tensor.detach().resolve_neg().cpu().view(carrier).numpy().copy()
            return carried.view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))
        return tensor.numpy(force=True).copy()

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
            gradients = torch.autograd.grad(
                [outputs[name] for name in linked],
                list(leaves.values()),
                [grad_out[name] for name in linked],
                allow_unused=True,
            )
            return dict(zip(leaves, gradients, strict=True))

        return outputs, pullback

    def running(self, dtype: str, stress: bool) -> contextlib.AbstractContextManager[None]:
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
            return
        blocks = [
            torch.full((size,), byte, dtype=torch.uint8, device=self._device)
            for size in (*sizes, *_POOL_BLOCKS)
        ]
        del blocks
        if self._device.type == "cuda":
            from kernfuzz.backends.cuda.shared_memory import dirty_shared_memory

            dirty_shared_memory(byte)

    def is_busy(self, outputs: Arrays) -> bool:
        stream = getattr(self._module, "current_stream", None)
        return stream is not None and not stream().query()

    def wait(self) -> None:
        if self._module is not None:
            self._module.synchronize()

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
    if module is None or not module.is_available() or int(index or 0) >= module.device_count():
        skip(f"torch finds no {device} device")
    if index and hasattr(module, "set_device"):
        module.set_device(int(index))
    sharers = int(os.environ.get(SHARERS_VARIABLE, "1"))
    if sharers > 1 and hasattr(module, "set_per_process_memory_fraction"):
        module.set_per_process_memory_fraction(1 / sharers)
    return TorchBackend(torch.device(device))
