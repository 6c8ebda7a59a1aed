"""The tensor that a reference sees. torch keeps its shape and strides, and we keep its storage's values.

A view is thus exactly what it is in torch: the same storage, with other strides. No bytes are allocated.
"""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernfuzz.backends.torch_truth import autograd, dtypes
from kernfuzz_oracles import numpy_dtype
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.operands import nominal, settle
from kernfuzz_oracles.following.refusal import doubt, unfollowable
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.graph.node import CURRENT, Graph, Node, given, in_order_of_use, recording
from kernfuzz_oracles.graph.patterns import core
from kernfuzz_oracles.primitives.branches import is_held
from kernfuzz_oracles.primitives.leaves import constant

storage_of = torch._C.TensorBase.untyped_storage


@attrs.define(eq=False)
class Memory:
    """A storage's elements in row-major order. A complex number is two of them, as it is in torch."""

    # A tracked array, a plain one, or a function that gives one when it is first needed.
    array: Any
    graph: Graph | None

    def current(self) -> Any:
        if _call_of(self.graph) is not _call_of(CURRENT.graph):
            self.array, self.graph = _carried_over(self), CURRENT.graph
        if callable(self.array):
            self.array = _owned(self.array())
        return self.array


def _call_of(graph: Graph | None) -> object:
    return graph and graph.call


def _carried_over(memory: Memory) -> Any:
    """What a reference cached in an earlier call, such as a mask or a table of sines, in this one."""
    if isinstance(memory.array, np.ndarray):
        return _owned(memory.array)
    # That call may have been given up for its size.
    with recording(memory.graph and attrs.evolve(memory.graph, most_bytes=math.inf, most_steps=math.inf)):
        steps = in_order_of_use([track(memory.current()).read()])
    if any(step.op == "input" for step in steps):
        raise unfollowable("a tensor that was computed in an earlier call", "A truth may keep no state.")
    if not dtypes.is_followed():
        return np.array(steps[-1].value)
    again: dict[Node, Node] = {}
    for step in steps:
        again[step] = given(step.op, step.value, tuple(again[arg] for arg in step.args), step.params)
        again[step].constant = step.constant
    return Tracked(again[steps[-1]])


def _owned(array: Any) -> Any:
    """A copy that can be written to."""
    if isinstance(array, Tracked):
        if array.ragged:  # a kernel may have another shape here, and the reference can see ours
            doubt()
        return Tracked(array.elements())
    if array.dtype.kind in "biu":
        return np.array(array, order="C")
    return Tracked(constant(array)) if dtypes.is_followed() else np.array(array, np.float64, order="C")


def is_computed(array: Any) -> bool:
    """Whether it holds real floats that depend on a float input."""
    return isinstance(array, Tracked) and array.dtype.kind == "f" and not array.elements().constant


def values_of(array: Any) -> Any:
    """The truth's own values, as a plain array."""
    if isinstance(array, Complex):
        joined = np.array(nominal(array.real), complex)
        joined.imag = nominal(array.imag)
        return joined
    return np.asarray(nominal(array))


def settled(tensor: Any) -> Any:
    """The values, for Python to act on. If a kernel may hold others, the case is not judged."""
    array = read(tensor)
    settle([array.real, array.imag] if isinstance(array, Complex) else array)
    return values_of(array)


class Traced(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    # It came from `detach` or is a view made under `no_grad`, or is a view of such a tensor.
    detached = False

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        """Only outside a truth: the reference cached this tensor, and now runs on real ones."""
        arguments, options = tree_map_only(Traced, _real_again, (arguments, options or {}))
        return op(*arguments, **options)

    def __through_numpy__(self, function: Any, arguments: Any, options: Any) -> Any:
        """How `kf.assume`, `kf.opaque` and their kin take tensors."""
        with torch._C.DisableTorchFunction():
            arguments, options = tree_map_only(Traced, read, (arguments, options))
            return tree_map_only(
                (np.ndarray, Tracked),
                lambda array: fresh(array, dtypes.of_result(array, [self])),
                function(*arguments, **options),
            )

    def item(self) -> Any:
        """A float that has a radius stays a tensor, which serves wherever torch takes a number."""
        if self.numel() != 1:
            raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
        with torch._C.DisableTorchFunction():
            array = read(self)
            if is_computed(array):
                return fresh(autograd.stopped(array.reshape(())), torch.float64, kind=Number)
            return settled(self).item()

    def tolist(self) -> Any:
        if self.dtype.is_floating_point and dtypes.is_followed():
            return [row.tolist() for row in self] if self.dim() else self.item()
        return settled(self).tolist()

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise RuntimeError(f"Boolean value of Tensor with {self.numel()} values is ambiguous")
        return bool(read(self).reshape(()))

    def __int__(self) -> int:
        return int(read(self).reshape(()))

    def __float__(self) -> float:
        return float(settled(self).item())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = read(self)
        if is_computed(array):
            raise unfollowable("a conversion of a tensor to numpy", "Stay in torch, or write a numpy truth.")
        return np.array(settled(self))

    def data_ptr(self) -> int:
        raise unfollowable("a tensor's address, as a kernel takes it", "Use only torch's ops in a reference.")

    def __repr__(self, **options: Any) -> str:
        return f"tensor({values_of(read(self))}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return repr(self) if self.dim() else format(values_of(read(self)).item(), specification)


class Number(Traced):
    """What `.item()` gives. Like a float, it is never changed in place."""

    __iadd__, __isub__, __imul__ = torch.Tensor.__add__, torch.Tensor.__sub__, torch.Tensor.__mul__
    __itruediv__, __ipow__ = torch.Tensor.__truediv__, torch.Tensor.__pow__


def _real_again(tensor: Any) -> Any:
    return torch.from_numpy(np.array(values_of(read(tensor)))).to(tensor.dtype)


def order_of(tensor: Any) -> list[int] | None:
    """Its axes from the widest stride to the narrowest, or None if they are in that order."""
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    laid = [axis for axis, size in enumerate(tensor.shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(laid, key=lambda axis: -strides[axis]))
    order = [next(ranked) if axis in laid else axis for axis in range(len(strides))]
    return None if order == sorted(order) else order


def holding(array: Any, shape: Sequence[int], dtype: Any, kind: type[Traced] = Traced, **layout: Any) -> Any:
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device="cpu", **layout)
    storage_of(tensor).kernfuzz_memory = Memory(array, CURRENT.graph)
    return tensor


def as_stored(array: Any) -> Any:
    return _owned(np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array)


def fresh(array: Any, dtype: Any, order: Sequence[int] | None = None, kind: type[Traced] = Traced) -> Any:
    """A tensor of its own with these values, and its axes laid out in this order."""
    if order is None:
        return holding(as_stored(array), array.shape, dtype, kind)
    sizes = [array.shape[axis] for axis in order]
    strides = [math.prod(sizes[order.index(axis) + 1 :]) for axis in range(len(order))]
    return holding(as_stored(array.transpose(order)), array.shape, dtype, strides=strides)


def _part(root: Any, shape: tuple[int, ...], strides: Sequence[int], offset: int) -> Any:
    def step(array: np.ndarray) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, array.dtype)
        size = array.itemsize
        return np.ndarray(shape, array.dtype, array, offset * size, [stride * size for stride in strides])

    return root.derive(step) if isinstance(root, Tracked) else step(root)


def _view(tensor: Any) -> Any:
    """The tensor's elements, as an array that writes through to its storage."""
    root, shape = storage_of(tensor).kernfuzz_memory.current(), tuple(tensor.shape)
    if tensor.dtype.is_complex:
        strides, offset = [2 * stride for stride in tensor.stride()], 2 * tensor.storage_offset()
        if isinstance(root, Tracked):
            return Complex(*(_part(root, shape, strides, offset + part) for part in (0, 1)))
        return _part(root, (*shape, 2), [*strides, 1], offset).view(complex)[..., 0]
    if root.shape == shape and tensor.is_contiguous():
        return root
    return _part(root, shape, tensor.stride(), tensor.storage_offset())


def read(tensor: Any) -> Any:
    return autograd.as_read(_view(tensor), detached=tensor.detached)


def held_as_it_is(tensor: Any) -> None:
    """A cast to the 16 bits that a tensor has already. It gives that very tensor, so we mark its storage."""
    if tensor.dtype not in (torch.float16, torch.bfloat16):
        return
    memory = storage_of(tensor).kernfuzz_memory
    if not is_computed(array := memory.current()) or array.size > tensor.numel():
        return
    node = array.elements()
    if core(node).op != "input" and not is_held(node):
        memory.array = _owned(array.astype(numpy_dtype(dtypes.name_of(tensor.dtype))))


def write(tensor: Any, array: Any) -> None:
    """The array has been converted to the tensor's dtype, and broadcasts to its shape."""
    if isinstance(array, Tracked):
        memory = storage_of(tensor).kernfuzz_memory
        memory.array = track(memory.current())  # integers that were certain so far may no longer be
    view = _view(tensor)
    if tensor.detached and autograd.is_active(array):
        raise unfollowable("a gradient into a detached tensor", "Clone that tensor before writing to it.")
    if tensor.detached or not torch.is_grad_enabled():
        array = autograd.behind_its_back(view, array)
    view[...] = array
