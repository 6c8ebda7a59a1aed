"""`kf.CudaKernel`: one `__global__` function, launched on torch tensors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.cuda.arguments import pack
from kernfuzz.backends.cuda.compiler import Compiled, compile_source, unwrap
from kernfuzz.declare.options import skip
from kernfuzz_oracles import DeclarationError

Extent = tuple[int, int, int]
UNREADABLE_CUBIN = ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU")


def _extent(value: int | Sequence[int], what: str) -> Extent:
    sizes = [operator.index(size) for size in (value if isinstance(value, Sequence) else [value])]
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"{what} must be one to three sizes, none negative, not {value!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


@attrs.frozen
class CudaKernel:
    """The `__global__` function `name` in CUDA C++ `source`. `name` may instantiate a template."""

    source: str = attrs.field(repr=False)
    name: str

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.source, str) or not isinstance(self.name, str) or not self.name:
            raise DeclarationError("CudaKernel takes the text of a source and the name of a function in it")

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *arguments: Any,
        shared: int = 0,
        cooperative: bool = False,
    ) -> None:
        """Run on torch's current stream, with `shared` bytes of dynamic shared memory.

        A tensor is passed as its address and None as a null pointer. Numbers take the width of their
        parameter. An empty grid launches nothing. A kernel with a barrier for its whole grid must be
        `cooperative`.
        """
        dispatch(self, _extent(grid, "grid"), _extent(block, "block"), arguments, shared, cooperative)


@functools.cache
def _loaded(kernel: CudaKernel, device: int) -> tuple[Compiled, Any]:
    import torch

    major, minor = torch.cuda.get_device_capability(device)
    compiled = compile_source(kernel.source, kernel.name, f"sm_{major}{minor}")
    from cuda.bindings import driver

    loading = driver.cuModuleLoadData(compiled.cubin)
    if loading[0].name in UNREADABLE_CUBIN:
        skip(
            f"the driver cannot load what the installed NVRTC compiles, and may be older ({loading[0].name})"
        )
    module = unwrap(loading)
    return compiled, unwrap(driver.cuModuleGetFunction(module, compiled.symbol.encode()))


def dispatch(
    kernel: CudaKernel, grid: Extent, block: Extent, arguments: Sequence[Any], shared: int, cooperative: bool
) -> None:
    """Every launch passes through here, so this is what `kernfuzz lower` replaces."""
    import torch

    devices = {value.device for value in arguments if isinstance(value, torch.Tensor)}
    if not torch.cuda.is_available() or {device.type for device in devices} == {"cpu"}:
        skip("a CUDA kernel needs an NVIDIA GPU; `kernfuzz lower --for sm_90` compiles it without one")
    if len(devices) > 1:
        raise ValueError(f"the tensors of {kernel.name} are on several devices: {sorted(map(str, devices))}")
    index = devices.pop().index if devices else torch.cuda.current_device()
    with torch.cuda.device(index):
        stream = torch.cuda.current_stream()
        # The driver needs a current context, which the runtime binds at a thread's first call. Autograd's
        # threads may not have made one.
        stream.query()
        compiled, function = _loaded(kernel, index)
        values = [
            np.frombuffer(content, np.uint8) for content in pack(kernel.name, arguments, compiled.parameters)
        ]
        if 0 in grid:
            return
        from cuda.bindings import driver

        # Past 48 KiB a launch must ask first, and the kernel's static shared memory counts towards that.
        if shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            unwrap(driver.cuFuncSetAttribute(function, limit, shared))
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        table = addresses.ctypes.data if values else 0
        launch = (function, *grid, *block, shared, driver.CUstream(stream.cuda_stream), table)
        unwrap(
            driver.cuLaunchCooperativeKernel(*launch) if cooperative else driver.cuLaunchKernel(*launch, 0)
        )
