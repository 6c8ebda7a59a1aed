"""Kernels that take numpy arrays. They are on the host whatever the device."""

from typing import Any

import numpy as np

from kernfuzz.backends.guarded import GuardedBytes
from kernfuzz.backends.interface import Backend, Buffer
from kernfuzz_oracles import numpy_dtype


class NumpyBuffer(GuardedBytes):
    def __init__(self, values: np.ndarray, layout: str, guard: int) -> None:
        super().__init__(values, layout, guard)
        self.array: Any = self.elements(self.memory, self.dtype)


class NumpyBackend(Backend):
    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        return NumpyBuffer(values, layout, guard)

    def own_dtype(self, name: str) -> Any:
        return numpy_dtype(name)


def open_device(device: str | None) -> Backend:
    return NumpyBackend()
