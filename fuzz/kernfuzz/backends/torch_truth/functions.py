"""A `torch.autograd.Function` in a reference. Its own `backward` is followed, as its `forward` is."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from kernfuzz.backends.torch_truth import autograd, dtypes, tensors
from kernfuzz.backends.torch_truth.tensors import Traced
from kernfuzz_oracles import DeclarationError
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.declared_gradient import with_backward
from kernfuzz_oracles.following.operands import nominal

# Under it, torch's ops are followed.
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


class _Context(FunctionCtx):
    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """Copies, as `backward` may write to them, and runs once for each upstream gradient."""
        return tuple(each if each is None else each.clone() for each in self.to_save)


def _real(tensor: Any) -> Any:
    """Its values, with a last axis for the two parts of complex ones."""
    return tensors.as_stored(tensors.read(tensor))


def _needs_gradient(thing: Any) -> bool:
    return isinstance(thing, Traced) and autograd.is_active(_real(thing))


def _is_among(thing: Any, others: Sequence[Any]) -> bool:
    return any(thing is other for other in others)


def _like(tensor: Any, real: Any) -> Any:
    array = Complex(real[..., 0], real[..., 1]) if tensor.is_complex() else real
    return tensors.fresh(array, tensor.dtype, tensors.order_of(tensor))


def _several(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _forward(function: Any, context: _Context, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(context, *arguments, **options)
        else:
            returned = function.forward(*arguments, **options)
            function.setup_context(context, (*arguments, *options.values()), returned)
        return returned


def _backward(function: Any, context: _Context, upstream: Sequence[Any]) -> tuple[Any, ...]:
    backward = function.backward if function.vjp is _SingleLevelFunction.vjp else function.vjp
    grads, count = _several(backward(context, *upstream)), len(context.needs_input_grad)
    if len(grads) < count or any(grad is not None for grad in grads[count:]):
        raise DeclarationError(
            f"{function.__name__}.backward returned {len(grads)} gradients for {count} arguments"
        )
    return grads


def _as_autograd_takes(grad: Any, operand: Any) -> Any:
    if grad is None:
        return torch.zeros_like(operand)
    return grad.sum_to_size(operand.shape).to(operand.dtype).clone()


def _applied(
    scope: Scope, function: Any, context: _Context, arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    given = (*arguments, *options.values())
    wanted = [at for at, needs in enumerate(context.needs_input_grad) if needs]
    operands = [_real(given[at]) for at in wanted]
    returned = _forward(function, context, arguments, options)
    outputs = list(_several(returned))
    floats = [
        at
        for at, each in enumerate(outputs)
        if isinstance(each, torch.Tensor) and dtypes.in_numpy(each.dtype).kind in "fc"
    ]

    def backward(parts: list[Any]) -> list[Any]:
        with scope(), torch.no_grad():
            filled = context.materialize_grads
            upstream = [
                torch.zeros_like(each) if filled and torch.is_tensor(each) else None for each in outputs
            ]
            for at, part in zip(passed, parts, strict=True):
                # An output that nothing used has zeros here. The first is taken to be used.
                if filled or at == passed[0] or nominal(part).any():
                    upstream[at] = _like(outputs[at], part)
            grads = _backward(function, copy.copy(context), upstream)
            return [_real(_as_autograd_takes(grads[at], given[at])) for at in wanted]

    passed = [at for at in floats if not _is_among(outputs[at], context.non_differentiable)]
    with torch.no_grad():
        held = [each.clone() if at in floats else each for at, each in enumerate(outputs)]
    results = with_backward([_real(held[at]) for at in passed], operands, backward)
    for at, result in zip(passed, results, strict=True):
        held[at] = _like(outputs[at], result)
        if _is_among(outputs[at], context.dirty_tensors):
            held[at] = outputs[at].copy_(held[at])
    return tuple(held) if isinstance(returned, tuple) else held[0]


@contextlib.contextmanager
def followed(scope: Scope) -> Iterator[None]:
    """`Function.apply` calls its base class's, so this also reaches one that was bound long before."""

    def apply(function: Any, *arguments: Any, **options: Any) -> Any:
        if function is CheckpointFunction:  # it only saves memory, and its backward pass calls autograd
            return arguments[0](*arguments[2:])
        if any(needs := tuple(map(_needs_gradient, (*arguments, *options.values())))):
            return _applied(scope, function, _Context(needs), arguments, options)
        return super(_SingleLevelFunction, function).apply(*arguments, **options)

    former = inspect.getattr_static(_SingleLevelFunction, "apply")
    _SingleLevelFunction.apply = classmethod(apply)
    try:
        yield
    finally:
        _SingleLevelFunction.apply = former
