"""Finding Pallas kernels while jax traces them. Import this only once Pallas is imported."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernfuzz.backends.interpreters.imports import wrap

# Every kernel is one of these primitives, each of which has an `interpret` parameter.
_PRIMITIVES = (("pallas_call", "pallas_call_p"), ("core", "core_map_p"), ("mpmd", "mpmd_map_p"))

Parameters = dict[str, Any]
# The innermost function here rewrites the parameters of each kernel that is traced.
rewrites: list[Callable[[Parameters], Parameters]] = []


def _bind(bind: Callable[..., Any], *args: Any, **parameters: Any) -> Any:
    return bind(*args, **(rewrites[-1](parameters) if rewrites else parameters))


@functools.cache
def intercept() -> None:
    """jax's own switch is read when a kernel is built, which may be at import. This acts when it is used."""
    for module, name in _PRIMITIVES:
        primitive = getattr(importlib.import_module(f"jax._src.pallas.{module}"), name, None)
        wrap(primitive, "bind", _bind)
    # Pipelines and some lowering rules ask which chip they are for, and jax refuses to answer on a CPU.
    chips = sys.modules[importlib.import_module("jax.experimental.pallas.tpu").ChipVersion.__module__]
    chips.registry.setdefault("cpu", lambda: chips.get_tpu_info_for_chip(chips.ChipVersion.TPU_V5E, 1))


def equations(parameters: Parameters) -> Iterator[Any]:
    """Every step of a kernel, those inside its loops and branches too."""
    for value in parameters.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            for equation in getattr(item, "eqns", ()):
                yield equation
                yield from equations(equation.params)
