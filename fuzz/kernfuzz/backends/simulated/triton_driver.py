"""What Triton asks of a GPU's driver, answered for the simulated one."""

from collections.abc import Callable, Sequence
from typing import Any

from triton.backends.compiler import GPUTarget

from kernfuzz.backends.simulated import device, illusion

TARGET = GPUTarget("cuda", 10 * device.CAPABILITY[0] + device.CAPABILITY[1], device.WARP_SIZE)


class _Utilities:
    def get_device_properties(self, number: int) -> dict[str, int]:
        return {
            "max_shared_mem": device.SHARED_BYTES,
            "max_num_regs": device.REGISTERS,
            "multiprocessor_count": device.MULTIPROCESSORS,
            "warpSize": device.WARP_SIZE,
            "sm_clock_rate": device.CLOCK_KHZ,
            "mem_clock_rate": device.MEMORY_CLOCK_KHZ,
            "mem_bus_width": device.MEMORY_BUS_BITS,
        }


def untimed(call: Callable[[], Any], quantiles: Sequence[float] | None = None, **options: Any) -> Any:
    """The simulator's time says nothing of a GPU's, so everything is equally fast."""
    call()
    if quantiles is not None:
        return [1.0] * len(quantiles) if len(quantiles) > 1 else 1.0
    return [1.0] if options.get("return_mode") == "all" else 1.0


class SimulatedDriver:
    utils = _Utilities()

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, number: int) -> None:
        """There is only one."""

    def get_current_stream(self, number: int = 0) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGET

    def get_device_capability(self, number: int = 0) -> tuple[int, int]:
        return device.CAPABILITY

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda:0" if illusion.is_active() else "cpu")

    def get_device_interface(self) -> Any:
        import torch

        return torch.get_device_module(self.get_active_torch_device())

    def get_benchmarker(self) -> Callable[..., Any]:
        return untimed
