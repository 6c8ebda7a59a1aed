"""Declaring a correct kernel together with its faulty twins."""

import functools
import importlib
import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import kernfuzz as kf

KERNELS = f"{__package__}.kernels"
TRIGGERS = (
    "shape",
    "values",
    "layout",
    "options",
    "duplicates",
    "dirty",
    "sums",
    "overflow",
    "order",
    "empty",
    "overlap",
)
# Recurrences and stacks of blocks; faults that only the simulator shows; CUDA C++.
# A name starts with its family.
FAMILIES = ("deep", "simulated", "cuda")
SPINNING = ("simulated_locked_sum", "simulated_chained_scan")


@attrs.frozen
class Kernel:
    target: Any
    language: str
    twin: "Kernel | None" = None  # of a faulty kernel: the same code without the fault
    triggers: tuple[str, ...] = ()
    smallest: int = 0
    when: Callable[[Any], Any] | None = None
    kinds: tuple[str, ...] = ()  # of the findings that name its fault rightly, where that is recorded

    @property
    def family(self) -> str:
        """Empty for the kernels that the usual tests are given too."""
        return next((each for each in FAMILIES if self.target.name.startswith(f"{each}_")), "")

    @property
    def suits_a_gpu(self) -> bool:
        """The shallow Triton kernels have tiles that only an interpreter has room for. And a misplaced
        barrier, or a wait for a program that has no place to run, could hang the device."""
        if self.family in ("simulated", "cuda"):
            return not self.twin and self.target.name not in SPINNING
        return self.language == "torch"


_KERNELS: dict[str, Kernel] = {}
# What kernels keep between calls. A usual test empties it first, as a new process would.
KEPT: dict[Any, Any] = {}


def size_of(dims: Mapping[str, int]) -> int:
    return math.prod(max(size, 1) for size in dims.values())


def needs(
    triggers: str, when: Callable[[Any], Any] = lambda case: True, *, kind: str = "", **dims: int
) -> tuple[Any, ...]:
    """A fault's triggers, and the least sizes at which its code can go wrong: by default, the lowest.

    `when` says whether some values, and some earlier call, make it go wrong at a case's sizes, options, dtype
    and layouts. It takes a `claims.Facts`. `kind` is what its finding should be called, and then any
    other name that is right for some of its cases.
    """
    return tuple(triggers.split()), when, tuple(kind.split()), dims


def planted(op: Any, language: str, faults: Mapping[str, Any] | None = None, **options: Any) -> Callable:
    """One target for the function as it stands, and one for each fault. All have the same declaration."""
    backend = {"triton": "torch", "cuda": "torch", "pallas": "jax"}.get(language, language)

    def declare(function: Callable) -> Callable:
        def target(name: str, kernel: Callable) -> Any:
            return kf.target(op, backend=backend, name=name, **options)(kernel)

        twin = _KERNELS[function.__name__] = Kernel(target(function.__name__, function), language)
        lowest = {name: dim.lo for name, dim in twin.target.dims.items()}
        for fault, (triggers, when, kinds, dims) in (faults or {}).items():
            name = f"{function.__name__}.{fault}"
            faulty = target(name, functools.partial(function, fault=fault))
            _KERNELS[name] = Kernel(faulty, language, twin, triggers, size_of(lowest | dims), when, kinds)
        return function

    return declare


def all_kernels(prefix: str = "") -> dict[str, Kernel]:
    """Or only those whose name, and whose module's name, starts so."""
    for module in pkgutil.iter_modules(importlib.import_module(KERNELS).__path__):
        if module.name.startswith(prefix):
            importlib.import_module(f"{KERNELS}.{module.name}")
    return {name: kernel for name, kernel in _KERNELS.items() if name.startswith(prefix)}
