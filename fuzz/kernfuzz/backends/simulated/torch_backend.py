"""The torch backend under `--device sim`. It is the host's, and its tensors claim the GPU."""

import contextlib
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.interface import Buffer
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.extensions import calls
from kernfuzz.backends.simulated.torch_mode import GPU, HOST
from kernfuzz.backends.simulated.torch_places import Place, put
from kernfuzz.backends.torch_backend import TorchBackend
from kernfuzz.declare.options import Skip


class SimulatedBackend(TorchBackend):
    """`device` stays "cpu": that is where a case ran unless the simulator saw a launch."""

    simulated = True

    def __init__(self) -> None:
        super().__init__(HOST)

    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        with torch._C.DisableTorchFunction():
            buffer = super().place(values, layout, guard)
            put(buffer.array, Place.GPU)
        return buffer

    def to_numpy(self, value: Any) -> np.ndarray:
        if type(value) is not torch.Tensor:  # a subclass may need its own `__torch_function__`
            return super().to_numpy(value)
        with torch._C.DisableTorchFunction():
            return super().to_numpy(value)

    def running(self, dtype: str, stress: bool) -> contextlib.AbstractContextManager[None]:
        calls.forget()
        return super().running(dtype, stress)

    def wait(self) -> None:
        """For C++ that was entered out of our sight, as in a backward pass."""
        calls.finish()

    def has_device(self, kind: str) -> bool:
        return kind == "cuda"

    def own_device(self) -> Any:
        return GPU

    def excuse(self, error: BaseException) -> str | None:
        cause = calls.explained(error, "the extension")
        calls.forget()
        return str(cause) if isinstance(cause, Skip) else illusion.excuse(cause)
