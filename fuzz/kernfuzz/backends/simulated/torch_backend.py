"""The torch backend under `--device sim`. It is the host's, and its tensors claim the GPU."""

from typing import Any

import numpy as np
import torch

from kernfuzz.backends.interface import Buffer
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.torch_mode import GPU, HOST
from kernfuzz.backends.simulated.torch_places import Place, put
from kernfuzz.backends.torch_backend import TorchBackend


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

    def has_device(self, kind: str) -> bool:
        return kind == "cuda"

    def own_device(self) -> Any:
        return GPU

    def excuse(self, error: BaseException) -> str | None:
        return illusion.excuse(error)
