"""Stopping the kernel's clock while a library compiles, or Python imports."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.phase import building

# By module, the functions that build. A call that finds its program ready reaches none of them, but for
# torch's loaders. jax's tracing is left out: it runs the user's Python, whose endless loop is a hang.
_BUILDERS = {
    "importlib._bootstrap": ("_find_and_load_unlocked",),
    # From outside, as standalone scripts hold a copy of that module.
    "kernfuzz.backends.cuda.kernel": ("compile_source",),
    "triton.compiler.compiler": ("compile",),
    "triton.runtime.jit": ("JITFunction._do_compile",),
    "triton.runtime.build": ("_build",),  # the C of its driver and launchers
    "torch.utils.cpp_extension": ("load", "load_inline"),
    "torch._dynamo.convert_frame": ("_compile",),
    "torch._inductor.runtime.triton_heuristics": ("CachingAutotuner.precompile",),
    "jax._src.interpreters.mlir": ("lower_jaxpr_to_module",),
    "jax._src.compiler": ("compile_or_get_cached",),
}


def _build(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    with building():
        return function(*args, **options)


def _hook(paths: tuple[str, ...], module: ModuleType) -> None:
    for path in paths:
        owner, _, name = path.rpartition(".")
        with contextlib.suppress(AttributeError):  # this version of the library has no such class
            wrap(operator.attrgetter(owner)(module) if owner else module, name, _build)


@contextlib.contextmanager
def _announced(announce: Callable[..., Any], /, *args: Any, **options: Any) -> Iterator[None]:
    """torch.compile announces the work that it put off: compiling a backward pass, recording a CUDA graph."""
    with building(), announce(*args, **options):
        yield


def _hook_announcements(callback: ModuleType) -> None:
    # Not as a registered callback, which `torch.compiler.reset()` would drop.
    wrap(callback.CompilationCallbackHandler, "install_callbacks", _announced)


def install() -> None:
    for module, paths in _BUILDERS.items():
        when_imported(module, functools.partial(_hook, paths))
    when_imported("torch._dynamo.callback", _hook_announcements)
