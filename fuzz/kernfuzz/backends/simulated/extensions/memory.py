"""The memory that an extension can point to: tensors whose addresses it took, and its own allocations."""

import collections
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from kernfuzz.backends.simulated import device, tensors
from kernfuzz.backends.simulated.extensions import calls
from kernfuzz.backends.simulated.torch_places import Place, place_of, put
from kernfuzz.simulator.regions import Region

# Views of one storage differ only in how a message names an element.
MOST_VIEWS = 16
# Freed blocks are kept for a while, so that a use of one is not taken for a use of its successor.
MOST_FREED, LARGEST_FREED = 32, 2**22
ALIGNMENT = 256  # of cudaMalloc
FREED = "was freed"

_seen: weakref.WeakKeyDictionary[Any, dict[int, Region]] = weakref.WeakKeyDictionary()
_allocated: dict[int, tuple[Any, Region]] = {}
_freed: collections.deque[tuple[Any, Region]] = collections.deque(maxlen=MOST_FREED)


def saw(tensor: Any) -> None:
    if not (tensor.is_cpu and torch._C._has_storage(tensor)):
        return
    storage, region = tensor.untyped_storage(), tensors.region_of("a tensor", tensor)
    if place_of(tensor) is Place.HOST:
        region.unreachable = "is on the host"
    views = _seen.setdefault(storage, {})
    views.pop(region.view.address, None)
    views[region.view.address] = region
    if len(views) > MOST_VIEWS:
        del views[next(iter(views))]
    calls.state.held.append(storage)


def allocate(size: int) -> int:
    block = put(torch.full((size + ALIGNMENT,), device.STATE.undefined, dtype=torch.uint8), Place.GPU)
    region = tensors.region_of("memory from cudaMalloc", block[-block.data_ptr() % ALIGNMENT :][:size])
    region.start, region.size = region.view.address, size
    _allocated[region.start] = block, region
    return region.start


def free(address: int) -> bool:
    """False if it is no allocation's."""
    if address not in _allocated:
        return False
    block, region = _allocated.pop(address)
    if region.size <= LARGEST_FREED:
        _freed.append((block, attrs.evolve(region, unreachable=FREED)))
    return True


def is_allocated(region: Region) -> bool:
    return region.start in _allocated


def is_dead(region: Region) -> bool:
    """Whether the region's tensor is gone, so that only the call in flight keeps its memory."""
    # The storage of `from_blob` cannot be resized, and its memory is another's.
    held = (each for each in calls.state.held if each.data_ptr() == region.allocation and each.resizable())
    return any(torch._C._storage_Use_Count(each._cdata) == 1 for each in held)


def _regions() -> Iterator[Region]:
    yield from (region for _, region in (*_allocated.values(), *_freed))
    for storage, views in list(_seen.items()):
        base, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        # One that was resized has moved.
        yield from (
            each for each in views.values() if each.allocation == base and each.start + each.size <= end
        )


def region_at(address: int) -> Region | None:
    """`from_blob` makes a second tensor over part of the same memory, so the largest is taken."""

    def fit(region: Region) -> tuple[int, ...]:
        inside = address < region.start + region.size
        return inside, not region.unreachable, region.size, region.view.address == address

    # An address just past the end is still the tensor's, unless it is another's.
    return max((each for each in _regions() if 0 <= address - each.start <= each.size), key=fit, default=None)
