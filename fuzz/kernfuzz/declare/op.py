"""An op: a meaning, written in numpy, that many kernels may share."""

import graphlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from kernfuzz.data.recipe import GRAD_OUT
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.inputs import AnyInput, ArrayInput, Derived, Tensor, axes_of
from kernfuzz.declare.sizes import Dim, Shape, named_in
from kernfuzz_oracles import DeclarationError

F = TypeVar("F", bound=Callable[..., Any])


@attrs.define(eq=False, repr=False)
class Properties:
    """Assertions beyond the truth, which an op makes of every kernel or a target of its own."""

    name: str
    inputs: dict[str, AnyInput]
    checks: list[Function] = attrs.field(factory=list, kw_only=True)
    relations: list[Function] = attrs.field(factory=list, kw_only=True)

    def check(self, function: F) -> F:
        """`function(result, **inputs)` asserts, in numpy, what a right result must satisfy."""
        self.checks.append(self._taking(function, "check", "result"))
        return function

    def relation(self, function: F) -> F:
        """`function(call, **inputs)` asserts how calls relate; `call(x=...)` reruns with `x` replaced."""
        self.relations.append(self._taking(function, "relation", "call"))
        return function

    def _taking(self, function: Any, role: str, first: str, *others: str) -> Function:
        what = f"the {role} of {self.name!r}"
        taken = Function.of(function, what).needs_only([first, *others, *self.inputs], what)
        if first in self.inputs or first not in taken.parameters:
            raise DeclarationError(f"{what} needs a parameter {first!r}, and no input may have that name")
        return taken

    def __repr__(self) -> str:
        return f"<kernfuzz {type(self).__name__.lower()} {self.name}>"


@attrs.define(eq=False, repr=False)
class Op(Properties):
    """What `@kf.op` returns. Calling it calls the truth, so one truth can be built on another."""

    truth: Function
    dims: dict[str, Dim | Shape]
    derived_order: tuple[str, ...]
    declared_vjp: Function | None = None
    # It gets a case's inputs before the truth does, and raises Discard for those that the op does not take.
    # It may return what the truth leaves unexamined of them.
    screen: Callable[[dict[str, Any]], list[str] | None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.truth.function(*args, **kwargs)

    def vjp(self, function: F) -> F:
        """`function(grad_out, **inputs)` gives the gradients, as a dict by input name."""
        self.declared_vjp = self._taking(function, "vjp", GRAD_OUT)
        return function

    def require_use(self, function: Function, what: str) -> None:
        """An array that a function never sees is a slip, unless it only feeds a derived input."""
        sources = {
            name for spec in self.inputs.values() if isinstance(spec, Derived) for name in spec.fn.parameters
        }
        for name, spec in self.inputs.items():
            if isinstance(spec, ArrayInput) and not function.takes(name) and name not in sources:
                raise DeclarationError(f"{what} has no parameter for the input {name!r}")


def _dims_of(inputs: dict[str, AnyInput]) -> dict[str, Dim | Shape]:
    dims: dict[str, Dim | Shape] = {}
    for spec in inputs.values():
        for dim in named_in(*axes_of(spec)):
            if dims.setdefault(dim.name, dim) != dim:
                raise DeclarationError(f"two different dims are named {dim.name!r}: {dims[dim.name]}, {dim}")
    return dims


def _derived_order(inputs: dict[str, AnyInput], dims: dict[str, Dim | Shape]) -> tuple[str, ...]:
    derived = {name: spec for name, spec in inputs.items() if isinstance(spec, Derived)}
    for name, spec in derived.items():
        spec.fn.needs_only([*inputs, *dims], f"the derived input {name!r}")
    graph = {name: [p for p in spec.fn.parameters if p in derived] for name, spec in derived.items()}
    try:
        return tuple(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as cycle:
        raise DeclarationError(f"derived inputs depend on each other: {' -> '.join(cycle.args[1])}") from None


def op(*misplaced: Any, **inputs: AnyInput) -> Callable[[Callable[..., Any]], Op]:
    """Declare the inputs of the function below, which is the op's truth. The op stays callable.

    The truth takes the inputs by name. It returns an array (named `out`), a tuple (`out0`, `out1`, ...) or a
    dict. It may leave out an input that is not an array, is derived, or feeds a derived one.
    """
    if misplaced or not inputs:
        raise DeclarationError("op takes its inputs by name: @kf.op(x=kf.Tensor(...))")
    for name, spec in inputs.items():
        if not isinstance(spec, AnyInput):
            raise DeclarationError(
                f"the input {name!r} must be a Tensor, Indices, Offsets, Dim, Shape, Choice, Seed, DType "
                f"or Derived, not {spec!r}"
            )
        if name == GRAD_OUT:
            raise DeclarationError(f"{GRAD_OUT!r} names the upstream gradient: call the input something else")
    dims = _dims_of(inputs)
    for name, spec in inputs.items():
        if isinstance(spec, Tensor) and isinstance(spec.scale, Function):
            spec.scale.needs_only(dims, f"the scale of {name!r}")
    order = _derived_order(inputs, dims)

    def declare(function: Callable[..., Any]) -> Op:
        if isinstance(function, Op):
            name, function = function.name, function.truth.function
        else:
            name = getattr(function, "__name__", "op")
        what = f"the truth {name!r}"
        declared = Op(name, inputs, Function.of(function, what).needs_only(inputs, what), dims, order)
        declared.require_use(declared.truth, what)
        return declared

    return declare
