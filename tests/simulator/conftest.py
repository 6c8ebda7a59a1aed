import pytest

from kernfuzz.backends import interpreters
from kernfuzz.backends.interpreters import triton_simulator


@pytest.fixture(scope="session")
def simulated_triton(tmp_path_factory):
    """Puts the simulator under this process's Triton, with a cache of its own."""
    triton = pytest.importorskip("triton")
    triton_simulator.prepare("cpu")
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
        yield


@pytest.fixture
def launch(simulated_triton):
    """Runs a kernel on host tensors, and gives the watch with what the simulator saw."""

    def run(kernel, grid, *arguments, schedule=0, any_order=False, **options):
        with interpreters.Watch("cpu", False, schedule=schedule, any_order=any_order) as watch:
            run.watch = watch
            kernel[grid if isinstance(grid, tuple) else (grid,)](*arguments, **options)
        return watch

    return run
