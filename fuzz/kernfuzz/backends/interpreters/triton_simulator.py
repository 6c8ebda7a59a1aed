"""Putting the simulated GPU under Triton where there is no other. TRITON_INTERPRET=1 goes round it."""

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernfuzz.backends.interpreters.imports import when_imported, wrap

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

# What the drivers of NVIDIA, AMD, WSL and Ascend create. Asking torch would cost its import.
DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/davinci_manager")
_COMPILER_ERRORS = {"CompilationError", "PTXASError", "OutOfResources"}


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(os.path.exists(path) for path in DEVICE_FILES)


def _driver(create: Callable[[], Any]) -> Any:
    from kernfuzz.backends.simulated.triton_driver import SimulatedDriver

    return SimulatedDriver()


def _is_simulated() -> bool:
    import triton

    from kernfuzz.backends.simulated.triton_driver import SimulatedDriver

    return isinstance(triton.runtime.driver.active, SimulatedDriver)


def _compile(
    compile: Callable[..., Any], src: Any, target: Any = None, options: Any = None, **rest: Any
) -> Any:
    """Whoever sets a driver of their own, or names another target, gets the real compiler."""
    from kernfuzz.backends.simulated.triton_driver import TARGET

    for_real = functools.partial(compile, src, target, options, **rest)
    if not _is_simulated() or target not in (None, TARGET):
        return for_real()
    from kernfuzz.backends.simulated.triton_launch import SimulatedKernel

    return SimulatedKernel(src, options, for_real)


def _adapt_compiler(compiler: ModuleType) -> None:
    wrap(compiler, "compile", _compile)


def _benchmark(measure: Callable[..., Any], *args: Any, **options: Any) -> Any:
    from kernfuzz.backends.simulated.triton_driver import untimed

    if not _is_simulated():
        return measure(*args, **options)
    given = inspect.signature(measure).bind(*args, **options).arguments
    return untimed(given.pop("fn"), **given)


def _adapt_testing(testing: ModuleType) -> None:
    for name in ("do_bench", "do_bench_cudagraph"):
        wrap(testing, name, _benchmark)


@functools.cache
def _install() -> None:
    when_imported("triton.runtime.driver", lambda module: wrap(module, "_create_driver", _driver))
    when_imported("triton.compiler", _adapt_compiler)
    when_imported("triton.testing", _adapt_testing)


def simulates(device: str | None) -> bool:
    return device.partition(":")[0] in ("cpu", "sim") if device else not has_gpu()


def prepare(device: str | None) -> None:
    if simulates(device):
        _install()


def begin(watch: "Watch") -> None:
    """Each launch finds the watch itself."""


def end(watch: "Watch") -> None:
    """Its launches have ended by the time they return."""


def kind_of(error: BaseException) -> str | None:
    names = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("triton.")}
    return "lowering" if names & _COMPILER_ERRORS else None
