import pytest

import kernfuzz as kf
from kernfuzz.backends import interpreters
from kernfuzz.backends.cuda.compiler import has_nvrtc
from kernfuzz.backends.simulated import device


@pytest.fixture
def cuda():
    """Runs the `__global__` function k of a source on host tensors, and gives what the simulator saw."""
    if not has_nvrtc():
        pytest.skip("needs NVRTC")
    from kernfuzz.backends.simulated.cuda_kernel import dispatch

    def run(source, grid, block, *arguments, shared=0, schedule=0, name="k", fill=0xFF, cooperative=False):
        device.STATE.dirty(fill)
        grid, block = ((*(each if isinstance(each, tuple) else (each,)), 1, 1)[:3] for each in (grid, block))
        with interpreters.Watch("cpu", False, schedule=schedule) as watch:
            run.watch = watch
            try:
                dispatch(kf.CudaKernel(source, name), grid, block, arguments, shared, cooperative)
            finally:
                assert watch.broken is None, watch.broken
        return watch

    return run
