"""Running torch's own op in float64, on the truth's values.

It raises what torch would raise, and says what shape, strides and dtype a result has. Where no operand has a
radius, as with integers, its values are the result too.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from kernfuzz.backends.torch_truth import dtypes, tensors
from kernfuzz.backends.torch_truth.tensors import Traced
from kernfuzz_oracles.following.refusal import unfollowable

_HOST = torch.device("cpu")


@attrs.frozen
class Like:
    """What a result will be."""

    shape: tuple[int, ...]
    dtype: Any


def swapped(step: Callable[[Any], Any], thing: Any) -> Any:
    """An argument with each of its tensors replaced. ATen nests them only in lists."""
    if isinstance(thing, torch.Tensor):
        return step(thing)
    if type(thing) in (list, tuple) and thing and type(thing[0]) is not int:
        return [swapped(step, item) for item in thing]
    return thing


def _real(tensor: Traced) -> Any:
    """A copy, with its axes laid out alike."""
    values, order = tensors.values_of(tensors.read(tensor)), tensors.order_of(tensor)
    if order is None:
        return torch.from_numpy(np.array(values, order="C"))
    return torch.from_numpy(np.array(values.transpose(order), order="C").transpose(np.argsort(order)))


def settled(tensor: Traced) -> Any:
    """A copy for an op that is not followed. If a kernel may hold other values, the case is not judged."""
    return torch.from_numpy(np.array(tensors.settled(tensor)))


def blank(tensor: Traced) -> Any:
    """For an op that looks only at a tensor's shape, layout and dtype."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _widened(argument: Any) -> Any:
    return dtypes.widened(argument) if isinstance(argument, torch.dtype) else swapped(_real, argument)


def on_the_host(options: dict[str, Any]) -> dict[str, Any]:
    ours = {"device": _HOST, "pin_memory": False}
    return {name: ours.get(name, value) for name, value in options.items()}


def run(op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    named = {name: _widened(value) for name, value in on_the_host(options).items()}
    return op(*map(_widened, arguments), **named)


def require_dense(real: Any) -> None:
    if real.layout is not torch.strided:
        raise unfollowable("a sparse tensor", "Use a dense one, or index_add over its entries.")


def adopted(real: Any, dtype: Any) -> Any:
    require_dense(real)
    values = dtypes.noted(real.resolve_conj().resolve_neg().numpy(), dtype)
    return tensors.fresh(values, dtype, tensors.order_of(real))
