"""Compilers and autotuners that run inside a kernel call. Each concern is one module, listed here."""

import functools
import importlib

# Each has `install()`, which imports no framework.
_MODULES = ("compilers", "autotuning", "recompiling", "extension_lock")


@functools.cache
def install() -> None:
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}").install()
