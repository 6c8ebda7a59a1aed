"""Backends move arrays to a framework and back. Each framework is imported only by its own module."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernfuzz.backends.interface import Backend

DEVICE_TYPES = ("cpu", "cuda", "npu", "mps", "xpu", "tpu")
# Not a kind of hardware: the host, where torch sees one CUDA device and Triton runs in the simulator.
SIMULATED = "sim"
# Names the file in which the processes under `kernfuzz simulate` write what they see.
JOURNAL_VARIABLE = "KERNFUZZ_SIMULATION"
# How many workers share this worker's device, and so its memory.
SHARERS_VARIABLE = "KERNFUZZ_DEVICE_SHARERS"


def open_backend(name: str, device: str | None) -> "Backend":
    """The backend on `device`, or on the framework's accelerator if it has one and `device` is None."""
    if device == SIMULATED and name == "torch":
        simulated: Backend = importlib.import_module(f"{__name__}.simulated.torch_backend").SimulatedBackend()
        return simulated
    device = "cpu" if device == SIMULATED else device
    backend: Backend = importlib.import_module(f"{__name__}.{name}_backend").open_device(device)
    return backend
