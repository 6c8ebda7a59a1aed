"""Triton and CUDA kernels to SASS. The adapter runs on host tensors, and each launch compiles instead."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from kernfuzz.backends.builds.autotuning import drops
from kernfuzz.backends.cuda import kernel as cuda_kernel
from kernfuzz.backends.cuda.arguments import pack
from kernfuzz.backends.cuda.compiler import CudaCompileError, compile_source
from kernfuzz.backends.offline.result import Lowered
from kernfuzz.backends.offline.sass import add_cubin

WARP_SIZE = 32


class _AbsentDriver:
    """What Triton asks of a driver before it launches."""

    def __init__(self, platform: str) -> None:
        self._capability = int(platform.removeprefix("sm_"))

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._capability, WARP_SIZE)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Any:
        return lambda call, quantiles: [0.0] * len(quantiles)  # so autotuning takes its first configuration


@contextlib.contextmanager
def _compiling_triton(lowered: Lowered, platform: str) -> Iterator[None]:
    import triton

    run, compile_kernel, seen = triton.JITFunction.run, triton.JITFunction._do_compile, set()
    bench, in_trial = triton.runtime.Autotuner._bench, False

    def trial(*args: Any, **options: Any) -> Any:
        """Every configuration must compile, as in a first call on a GPU. Only the chosen one is counted."""
        nonlocal in_trial
        in_trial = True
        try:
            return bench(*args, **options)
        finally:
            in_trial = False

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        compiled = run(function, *args, warmup=True, **options)
        if not in_trial and compiled.hash not in seen:
            seen.add(compiled.hash)
            add_cubin(lowered, compiled.name, compiled.name, compiled.asm["cubin"])
        return compiled

    def noting_rejection(*args: Any, **options: Any) -> Any:
        try:
            return compile_kernel(*args, **options)
        except Exception as error:
            if not (in_trial and drops(error)):
                lowered.reject(error)
            raise

    triton.runtime.driver.set_active(_AbsentDriver(platform))  # for good: a worker that lowers runs nothing
    with (
        mock.patch.multiple(triton.JITFunction, run=compile_only, _do_compile=noting_rejection),
        mock.patch.object(triton.runtime.Autotuner, "_bench", trial),
    ):
        yield


@contextlib.contextmanager
def intercepting(lowered: Lowered, platform: str) -> Iterator[None]:
    seen = set()

    def compile_only(
        kernel: cuda_kernel.CudaKernel, grid: Any, block: Any, arguments: Sequence[Any], *options: Any
    ) -> None:
        try:
            compiled = compile_source(kernel.source, kernel.name, platform)
        except CudaCompileError as error:
            lowered.reject(error)
            raise
        pack(kernel.name, arguments, compiled.parameters)
        if kernel not in seen:
            seen.add(kernel)
            add_cubin(lowered, kernel.name, compiled.symbol, compiled.cubin)

    with (
        mock.patch.object(cuda_kernel, "dispatch", compile_only),
        mock.patch(
            "torch.cuda.get_device_capability", return_value=divmod(int(platform.removeprefix("sm_")), 10)
        ),
        _compiling_triton(lowered, platform)
        if importlib.util.find_spec("triton")
        else contextlib.nullcontext(),
    ):
        yield
