"""`kf.CudaKernel` on the simulated GPU: NVRTC makes its PTX."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from kernfuzz.backends.cuda import compiler
from kernfuzz.backends.cuda.arguments import pack
from kernfuzz.backends.cuda.kernel import CudaKernel, Extent
from kernfuzz.backends.simulated import device, launches, ptx_launch, tensors
from kernfuzz.phase import building
from kernfuzz.simulator.ptx.kernel import Kernel, Launch
from kernfuzz.simulator.report import Stopped


@functools.cache
def _loaded(kernel: CudaKernel) -> tuple[compiler.Compiled, Kernel, list[str]]:
    with building():
        compiled = compiler.compile_source(kernel.source, kernel.name, ptx_launch.ARCHITECTURE)
    # NVRTC writes the working folder before the name, where there is no such file.
    ptx = compiled.ptx.replace(f'"{os.path.abspath(compiler.FILE)}"', f'"{compiler.FILE}"')
    name = kernel.name.partition("<")[0].rpartition("::")[2].strip()
    names = ptx_launch.parameter_names(kernel.source, name, len(compiled.parameters))
    return compiled, ptx_launch.kernel_of(ptx_launch.module_of(ptx), compiled.symbol), names


def dispatch(
    kernel: CudaKernel, grid: Extent, block: Extent, arguments: Sequence[Any], shared: int, cooperative: bool
) -> None:
    compiled, simulated, names = _loaded(kernel)
    parameters = pack(kernel.name, arguments, compiled.parameters)
    if 0 in grid:
        return
    # As on a GPU, a launch first asks for as much shared memory as it needs.
    shape = Launch(grid, block, shared, allowed=shared, cooperative=cooperative)
    if refusal := simulated.refusal(shape, device.STATE):
        raise Stopped(f"CUDA refuses to launch {kernel.name}: {refusal}")
    given = [
        (name, each) for name, each in zip(names, arguments, strict=True) if isinstance(each, torch.Tensor)
    ]
    for name, tensor in given:
        tensors.require_reachable(name, tensor, "a CUDA kernel")
    with launches.ours():
        regions = [tensors.region_of(name, tensor) for name, tensor in given]
    ptx_launch.launch(simulated, shape, parameters, ptx_launch.among(regions))
