"""References in torch."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only

from kernfuzz.backends.references import Framework, Inputs, Ran, changed
from kernfuzz.backends.torch_backend import TorchBackend

HOST = torch.device("cpu")


class Confined(TorchFunctionMode):
    """Every tensor is made on one device and stays there, whichever the code asks for.

    A bad index raises on the host, where on a GPU it would spoil the context for every later kernel.
    """

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device = device
        self._copies: dict[Any, Any] = {}  # of the tensors that the code holds on a GPU

    def _brought(self, value: Any) -> Any:
        """This runs for every op, where torch's own walk over arguments would cost several times the op."""
        if type(value) in (tuple, list):
            return type(value)(map(self._brought, value))
        if not isinstance(value, torch.Tensor) or value.is_cpu or value.is_meta:
            return value
        if value.device == self._device:
            return value
        if value not in self._copies:
            self._copies[value] = value.to(self._device)
        return self._copies[value]

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), options: dict[str, Any] | None = None
    ) -> Any:
        args, options = self._brought(args), {key: self._brought(v) for key, v in (options or {}).items()}
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        if function is torch.Tensor.to and isinstance((*args, None)[1], str | int | torch.device):
            args = (args[0], self._device, *args[2:])
        elif function in _device_constructors() or options.get("device") is not None:
            options = options | {"device": self._device}
        return function(*args, **options)


def tensor_of(array: np.ndarray) -> Any:
    """A dense copy on the host."""
    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _through_numpy(first: Any, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    """How `kf.assume`, `kf.opaque` and their kin take real tensors: as they take a truth's, in float64."""

    def as_array(tensor: Any) -> Any:
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)

    def as_tensor(array: Any) -> Any:
        tensor = tensor_of(np.asarray(array))
        return tensor.to(first.dtype) if tensor.is_floating_point() and first.is_floating_point() else tensor

    arguments, options = tree_map_only(torch.Tensor, as_array, (arguments, options))
    return tree_map_only((np.ndarray, np.generic), as_tensor, function(*arguments, **options))


def _written(inputs: Inputs, given: Inputs) -> tuple[str, ...]:
    """By torch's count of writes, which a change of shape in place also raises."""
    counted = {name: each for name, each in given.items() if getattr(each, "_version", 0)}
    return tuple(
        name for name, each in counted.items() if each.shape == inputs[name].shape and each.is_contiguous()
    )


class _Torch(Framework):
    name, decorator = "torch", "from_torch"

    def as_truth(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from kernfuzz.backends.torch_truth import from_torch

        return from_torch(function)

    def to_numpy(self, array: Any) -> np.ndarray:
        return TorchBackend(HOST).to_numpy(array)

    def wants_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad)

    def is_on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def parameters(self, function: Any) -> dict[str, Any] | None:
        return dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else None

    def buffers(self, function: Any) -> dict[str, np.ndarray]:
        named = function.named_buffers() if isinstance(function, torch.nn.Module) else ()
        return {name: self.to_numpy(buffer) for name, buffer in named}

    def on_host(self, function: Any) -> Any:
        return copy.deepcopy(function).cpu() if isinstance(function, torch.nn.Module) else function

    @contextlib.contextmanager
    def vocabulary(self) -> Iterator[None]:
        torch.Tensor.__through_numpy__ = _through_numpy
        try:
            yield
        finally:
            del torch.Tensor.__through_numpy__

    def _call(self, function: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
        given = {name: tensor_of(v) if isinstance(v, np.ndarray) else v for name, v in inputs.items()}
        with torch.no_grad(), Confined(HOST), self.vocabulary():
            return function(**given), given

    def run(self, function: Callable[..., Any], inputs: Inputs) -> Ran:
        result, given = self._call(function, inputs)
        result, after = tree_map_only(torch.Tensor, self.to_numpy, (result, given))
        # A write may leave the values as they were, and one through `.data` is not counted.
        written = {*_written(inputs, given), *changed(inputs, after)}
        mutated = {name: after[name] for name in inputs if name in written}
        return Ran(result, tuple(mutated), mutated)

    def try_out(self, function: Callable[..., Any], inputs: Inputs) -> tuple[str, ...]:
        return _written(inputs, self._call(function, inputs)[1])


FRAMEWORK = _Torch()
