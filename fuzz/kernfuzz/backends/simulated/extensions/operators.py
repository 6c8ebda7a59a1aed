"""Ops that an extension registers for CUDA. torch's dispatcher sees CPU tensors, so we send them there."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.extensions import calls
from kernfuzz.backends.simulated.torch_places import Place, highest_place

_Key = torch._C.DispatchKey
_has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
# For a kernel under each of these keys, where it is chosen. Every call passes BackendSelect last.
_CHOSEN_AT = {"CUDA": "BackendSelect", "AutogradCUDA": "AutogradCPU"}
_libraries: list[Any] = []  # a registration lasts as long as its library


def _route(op: Any, key: str, keys: Any, *args: Any, **options: Any) -> Any:
    with torch._C.DisableTorchFunction():
        place = highest_place((*args, *options.values()))
        keys = keys & torch._C._dispatch_keyset_full_after(getattr(_Key, _CHOSEN_AT[key]))
        if (Place.UNKNOWN if place is None else place).claims_gpu and not keys.has(_Key.Meta):
            keys = torch._C.DispatchKeySet(getattr(_Key, key))
        elif key == "CUDA" and keys.has(_Key.CPU) and not _has_kernel(op.name(), "CPU"):
            raise illusion.as_on_a_gpu(NotImplementedError(f"{op.name()} has no kernel for CPU tensors"))
        return op.redispatch(keys, *args, **options)


def _registered(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """Surrounds the loading of a library."""
    before = {key: _registered(key) for key in _CHOSEN_AT}
    yield
    for key, chosen_at in _CHOSEN_AT.items():
        for name in _registered(key) - before[key] - _registered(chosen_at):
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            _libraries.append(torch.library.Library(namespace, "IMPL"))
            route = calls.guarded(functools.partial(_route, op, key), name)
            _libraries[-1].impl(rest, route, chosen_at, with_keyset=True)
