"""torch tensors as regions of the simulator's memory."""

import gc
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.torch_places import Place, place_of
from kernfuzz.backends.torch_backend import OWN_VIEW
from kernfuzz.backends.watching import note_warnings
from kernfuzz.simulator.regions import BITS, Region, View
from kernfuzz.simulator.report import NotModelled
from kernfuzz_oracles import Unfollowable, numpy_dtype

_SHOWN = ("bool", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
# For the values in a message. Those of other types are shown by their bits.
_DTYPES: dict[Any, np.dtype] = {getattr(torch, name): numpy_dtype(name) for name in _SHOWN}
HOST_ADDRESS = "a kernel is given the address of a CPU tensor that is not pinned, which most GPUs cannot read"


def region_of(name: str, tensor: Any) -> Region:
    """A kernel may touch all of a tensor's storage, but of one that kernfuzz made only the elements."""
    tensor = tensor if isinstance(tensor, torch.Tensor) else getattr(tensor, "base", tensor)  # reinterpreted
    if not isinstance(tensor, torch.Tensor):
        raise NotModelled(f"the simulator takes torch tensors, and {name} is a {type(tensor).__name__}")
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        if (device := torch._C.StorageBase.device.__get__(storage)).type != "cpu":
            raise NotModelled(f"the simulator takes the host's memory, and {name} is on {device}")
        view = View(tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tensor.stride())
        dtype = _DTYPES.get(tensor.dtype) or BITS.get(view.itemsize, BITS[8])
    base, own = storage.data_ptr(), getattr(storage, OWN_VIEW, None)
    if own is None:
        return Region(name, view, dtype, base, base, storage.nbytes())
    return Region(name, view, dtype, base, own.address, own.span(), own if own.has_gaps() else None)


def _is_on_the_host(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return place_of(tensor) is Place.HOST and bool(tensor.data_ptr())


def require_reachable(name: str, value: Any, language: str = "Triton") -> None:
    """Where tensors have places, a launch refuses those of the host, as on a GPU."""
    if isinstance(value, torch.Tensor) and illusion.is_active() and _is_on_the_host(value):
        raise ValueError(
            f"Pointer argument {name} cannot be accessed from {language}: "
            "a CPU tensor, which .cuda() moves to the simulated GPU"
        )


def region_at(address: int) -> Region | None:
    """For a pointer that a kernel reads from a table, or is given as an integer."""
    for tensor in gc.get_objects():
        if issubclass(type(tensor), torch.Tensor) and torch._C._has_storage(tensor):
            try:
                region = region_of("a tensor that is given by its address", tensor)
            except (NotModelled, RuntimeError, Unfollowable):  # it has no memory: a fake one, or a truth's
                continue
            if region.start <= address < region.start + region.size:
                if illusion.is_active() and _is_on_the_host(tensor):
                    note_warnings(HOST_ADDRESS)
                return region
    if not gc.get_freeze_count():
        return None
    gc.unfreeze()  # frozen objects are not listed
    return region_at(address)
