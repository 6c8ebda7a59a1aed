"""Where a tensor claims to be. Its bytes are the host's, and the claim is a mark on its storage.

Views, saved tensors and `.data` share a storage, and so a place. A tensor that native code made out of our
sight, such as a gradient, has no mark. It claims the GPU, since failing a kernel's `assert x.is_cuda` would
be a false alarm, and nothing is refused on its account.
"""

import enum
from typing import Any

import attrs
import torch

_MARK = "_kernfuzz_place"
# Not the attribute of `torch.Tensor`, which a subclass may replace.
_storage_of = torch._C.TensorBase.untyped_storage


class Place(enum.IntEnum):
    """In order: a result is in the highest place of its operands."""

    HOST = 0
    PINNED = 1  # on the host, and a kernel may read it
    UNKNOWN = 2
    GPU = 3

    @property
    def claims_gpu(self) -> bool:
        return self >= Place.UNKNOWN


@attrs.define
class Usage:
    """The bytes of the storages that are marked as the GPU's."""

    now: int = 0
    peak: int = 0


usage = Usage()


class _Allocation:
    """A mark that counts a storage's bytes for as long as the storage lives."""

    __slots__ = ("_size", "_usage")

    def __init__(self, size: int) -> None:
        self._size, self._usage = size, usage
        usage.now += size
        usage.peak = max(usage.peak, usage.now)

    def __del__(self) -> None:
        self._usage.now -= self._size


def _holder(tensor: Any) -> Any:
    try:
        return _storage_of(tensor)
    except RuntimeError:  # sparse tensors and functorch's wrappers have no storage
        return tensor


def _read(holder: Any) -> Place:
    mark = getattr(holder, _MARK, None)
    if mark is None:
        # Memory that torch borrows, as in `from_numpy` and `frombuffer`, cannot be resized.
        borrowed = isinstance(holder, torch.UntypedStorage) and not holder.resizable()
        return Place.HOST if borrowed else Place.UNKNOWN
    return Place.GPU if type(mark) is _Allocation else mark


def _write(holder: Any, place: Place) -> None:
    size = holder.nbytes() if isinstance(holder, torch.UntypedStorage) else 0
    size = size if type(size) is int else 0  # a tracer's is a symbol
    setattr(holder, _MARK, _Allocation(size) if place is Place.GPU else place)


def place_of(tensor: Any) -> Place:
    return _read(_holder(tensor))


def highest_place(values: Any) -> Place | None:
    """Of the tensors among `values` and in their lists. None if there is no tensor."""
    highest = None
    for value in values:
        if isinstance(value, torch.Tensor):
            place: Place | None = place_of(value)
        elif isinstance(value, (list, tuple)):
            place = highest_place(value)
        else:
            continue
        if place is Place.GPU:
            return place
        if place is not None and (highest is None or place > highest):
            highest = place
    return highest


def put(tensor: Any, place: Place) -> Any:
    """For a tensor whose storage nothing else holds."""
    _write(_holder(tensor), place)
    return tensor


def settle(result: Any, place: Place) -> None:
    """Give the new tensors in `result` a place. A view or an operand keeps its own."""
    if isinstance(result, torch.Tensor):
        if _read(holder := _holder(result)) is Place.UNKNOWN and place is not Place.UNKNOWN:
            _write(holder, place)
    elif isinstance(result, (list, tuple)):
        for part in result:
            settle(part, place)


class _Transfer(torch.autograd.Function):
    """The gradient is copied back. That of `clone` would be one storage in two places."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any, place: Place) -> Any:
        return put(tensor.clone(), place)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, Place], output: Any) -> None:
        context.source = place_of(inputs[0])

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        with torch._C.DisableTorchFunction():
            return copied(gradient, context.source), None


def copied(tensor: Any, place: Place) -> Any:
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Transfer.apply(tensor, place)
    return put(tensor.clone(), place)


def moved(result: Any, source: Any, place: Place) -> Any:
    """`result`, which torch made of `source` on the host, as it would be had it been asked for in `place`."""
    if _holder(result) is not _holder(source):
        crosses = result.requires_grad and place_of(source).claims_gpu != place.claims_gpu
        return copied(result, place) if crosses else put(result, place)
    return result if place_of(result).claims_gpu == place.claims_gpu else copied(result, place)
