"""Ops of `torch.library` with a kernel in Python. torch's dispatcher sees CPU tensors, so we choose."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.torch_mode import seeing_the_gpu
from kernfuzz.backends.simulated.torch_places import Place, highest_place
from kernfuzz.backends.watching import note_limits

_Kernels = dict[str, Callable[..., Any]]  # by dispatch key
_FOR_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
_KEYS = {Place.HOST: ["CPU"], Place.PINNED: ["CPU"], Place.UNKNOWN: ["CUDA", "CPU"], Place.GPU: ["CUDA"]}
_TORCH_OWN = ("aten", "prims")
NOT_OVERRIDDEN = "some overrides of aten ops for CUDA: torch's own code runs for composite ops and factories"
_kernels: dict[str, _Kernels] = {}  # by op


def _choosing(op: str, kernels: _Kernels) -> Callable[..., Any]:
    def choose(*args: Any, **options: Any) -> Any:
        place = highest_place((*args, *options.values()))
        # An op without tensors is told its device, and by now that always reads "cpu".
        keys = _KEYS[Place.UNKNOWN if place is None else place]
        for key in (*keys, *_FOR_ANY_DEVICE):
            if key in kernels:
                return kernels[key](*args, **options)
        raise illusion.as_on_a_gpu(NotImplementedError(f"{op} has no kernel for {keys[0]} tensors"))

    return choose


def _overriding(register: Callable[..., Any], library: Any, name: str, fn: Any, with_keyset: bool) -> None:
    """In place of torch's own kernel for CUDA, as FlagGems does it. Host tensors keep the CPU's."""
    op, kernel = f"aten::{name}", seeing_the_gpu(fn)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op)
    # A kernel for the CPU would take a composite op's gradient from host tensors too.
    if not hasattr(torch.library, "get_kernel") or has_kernel("CompositeImplicitAutograd"):
        note_limits(NOT_OVERRIDDEN)
        return
    try:
        original = torch.library.get_kernel(op, "CPU")
    except RuntimeError:  # it is an op for GPUs alone
        original = None

    def choose(keys: Any, *args: Any, **options: Any) -> Any:
        place = highest_place((*args, *options.values()))
        if place is Place.GPU or original is None:
            return kernel(*((keys,) if with_keyset else ()), *args, **options)
        if place in (None, Place.UNKNOWN):
            note_limits(NOT_OVERRIDDEN)
        return original.call_boxed(keys, *args, **options)

    register(library, name, choose, "CPU", with_keyset=True, allow_override=True)


def _register(
    register: Callable[..., Any], library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> Any:
    key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
    name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
    op = f"{library.ns}::{name}"
    is_torch_own = (getattr(fn, "__module__", None) or "").partition(".")[0] == "torch"
    if (library.ns, key) == ("aten", "CUDA") and not is_torch_own and torch._C._dispatch_has_kernel(op):
        return _overriding(register, library, name, fn, options.get("with_keyset", False))
    if library.ns in _TORCH_OWN or key == "Meta" or fn is torch.library.fallthrough_kernel:
        return register(library, op_name, fn, dispatch_key, **options)
    kernels, kernel = _kernels.setdefault(op, {}), seeing_the_gpu(fn)
    kernels[key] = kernel
    if key not in ("CPU", "CUDA"):
        return register(library, op_name, kernel, dispatch_key, **options)
    if torch._C._dispatch_has_kernel(op) and torch._C._dispatch_has_kernel_for_dispatch_key(op, "CPU"):
        return None  # ours, for the op's other device
    return register(library, op_name, _choosing(op, kernels), "CPU", **options)


def install() -> None:
    wrap(torch.library.Library, "impl", _register)
