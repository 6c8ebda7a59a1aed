"""The mode that sees every ATen op of a reference, and the route that each kind of op takes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernfuzz.backends.torch_truth import computing, dtypes, native, tensors
from kernfuzz.backends.torch_truth.native import swapped
from kernfuzz.backends.torch_truth.ops import TABLE
from kernfuzz.backends.torch_truth.spelled import SPELLED, by_compiler, for_each
from kernfuzz.backends.torch_truth.tensors import Traced, storage_of
from kernfuzz_oracles import DeclarationError, Unfollowable, format_of, numpy_dtype
from kernfuzz_oracles.following import folding, operands
from kernfuzz_oracles.following.refusal import doubt, truth_frame, unfollowable
from kernfuzz_oracles.following.tracked import Tracked
from kernfuzz_oracles.primitives.leaves import fixed, from_input

Route = Callable[["Following", Any, Any, dict[str, Any]], Any]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WINDOWS = "hann_window hamming_window blackman_window bartlett_window kaiser_window"
# The factories whose ends may be tensors. Any other looks only at a tensor's shape and dtype.
_SPACES = ("linspace", "logspace")
# The factories whose numbers a kernel has less exactly than other constants.
_MAKERS = dict.fromkeys(("arange", "linspace"), folding.stepped) | dict.fromkeys(
    _WINDOWS.split(), folding.weights
)


class Following(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # For each real storage that the reference has used: itself, and the tensor that stands for it.
        self._shadows: dict[int, tuple[Any, Any]] = {}
        # The ops whose spelling by torch's compiler is under way. One may be spelled with itself.
        self.spelling: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, and wrap each call."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return _route(op)(self, op, arguments, options or {})

    def traced(self, tensor: Any) -> Any:
        """A real tensor has a stand-in for the length of the call, which takes any writes in its place."""
        if isinstance(tensor, Traced):
            return tensor
        native.require_dense(tensor)
        storage = storage_of(tensor)
        if storage._cdata not in self._shadows:
            self._shadows[storage._cdata] = (storage, _shadow(tensor, storage))
        whole = self._shadows[storage._cdata][1]
        memory = storage_of(whole).kernfuzz_memory
        layout = {"strides": tensor.stride(), "storage_offset": tensor.storage_offset()}
        stand_in = tensors.holding(None, tensor.shape, tensor.dtype, **layout)
        storage_of(stand_in).kernfuzz_memory = memory
        return stand_in

    def all_traced(self, arguments: Any, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        named = {name: swapped(self.traced, value) for name, value in options.items()}
        return [swapped(self.traced, argument) for argument in arguments], named

    def within(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """torch takes the mode off its stack while the mode serves a call."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*arguments, **options)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _shadow(tensor: Any, storage: Any) -> Any:
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage).cpu()
    values = whole.to(dtypes.widened(whole.dtype)).numpy()
    if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and dtypes.is_followed():
        # A kernel rounds a weight before it computes with it, and a constant only afterwards.
        values = Tracked(from_input(values.astype(numpy_dtype(dtypes.name_of(tensor.dtype)))))
    return tensors.fresh(values, tensor.dtype)


def _decomposed(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """By torch's C++, which spells the op as torch runs it."""
    return mode.within(op._op_dk, _COMPOSITE, *arguments, **options)


def _spelled(spelling: Any, mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    return mode.within(spelling, *arguments, **options)


def _viewed(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    source = arguments[0]
    if not isinstance(source, Traced):
        mode.traced(source)  # its views will not say that it is a parameter
        return op(*arguments, **options)
    detached = source.detached or op is torch.ops.aten.detach.default or not torch.is_grad_enabled()
    with torch._C._DisableTorchDispatch():
        views = op(*arguments, **options)

        def traced(view: Any) -> Any:
            if view is not source:
                view = torch.Tensor._make_subclass(Traced, view)
                view.detached = detached
            return view

        return swapped(traced, views)


def _detached_in_place(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    mode.traced(arguments[0]).detached = True
    return arguments[0]


def _reinterpreted(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """`view(dtype)`. Unlike torch's, the result is a copy."""
    source, dtype = mode.traced(arguments[0]), arguments[1]
    if dtype is source.dtype:
        return arguments[0]
    array = tensors.read(source)
    if isinstance(array, Tracked):
        values, node = tensors.values_of(array), array.read()
        unsure = operands.unsure_bits(node) if tensors.is_computed(array) else operands.unsure(node)
    else:
        values, unsure = tensors.settled(source), np.asarray(False)
    real = torch.from_numpy(np.array(values)).to(source.dtype).view(dtype).to(dtypes.widened(dtype))
    if unsure.any():
        if dtype.itemsize == source.dtype.itemsize and not dtype.is_floating_point:
            return tensors.fresh(Tracked(fixed(real.numpy(), np.where(unsure, np.inf, 0.0))), dtype)
        doubt()
    return native.adopted(real, dtype)


def _made(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """A factory. It runs once for the dtype that torch gives it, and again for values in float64."""
    name, options = op.overloadpacket.__name__, native.on_the_host(options)
    operand = (lambda end: native.settled(mode.traced(end))) if name in _SPACES else native.blank
    arguments = [swapped(operand, each) for each in arguments]
    real = op(*arguments, **options)
    dtype = real.dtype
    if dtypes.widened(dtype) is not dtype:
        real = op(*arguments, **options | {"dtype": dtypes.widened(dtype)})
    if "empty" in op.__name__:
        real.zero_()
    if dtype.is_floating_point and dtypes.is_followed() and (maker := _MAKERS.get(name)):
        # Unlike the others, linspace takes its steps in 16 bits.
        in_own = name == "linspace" and dtype.itemsize == 2
        registers = format_of(dtypes.name_of(dtype)) if in_own else dtypes.registers_for(dtype)
        made = Tracked(maker(real.numpy(), registers))
        return tensors.fresh(dtypes.noted(made, dtype), dtype)
    return native.adopted(real, dtype)


def _lifted(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """What `torch.tensor` made of Python's numbers."""
    (real,) = arguments
    if isinstance(real, Traced):
        return real
    return native.adopted(real.cpu().to(dtypes.widened(real.dtype)), real.dtype)


def _to_copy(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """`clone` and `_to_copy`."""
    if not isinstance(arguments[0], torch.Tensor):  # vmap converts the numbers among an op's operands
        return _made(mode, torch.ops.aten.scalar_tensor.default, arguments, {"dtype": options["dtype"]})
    source = mode.traced(arguments[0])
    dtype, layout = options.get("dtype") or source.dtype, options.get("memory_format")
    if layout in (None, torch.preserve_format):
        order = tensors.order_of(source)
    else:
        order = tensors.order_of(torch.empty(source.shape, dtype=torch.bool, memory_format=layout))
    return tensors.fresh(dtypes.converted(tensors.read(source), source.dtype, dtype), dtype, order)


def _store(target: Any, source: Any) -> None:
    if 0 in target.stride() and any(
        n > 1 and not s for n, s in zip(target.shape, target.stride(), strict=True)
    ):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location"
        )
    if np.broadcast_shapes(source.shape, target.shape) != target.shape:
        raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the shape {[*source.shape]}")
    tensors.write(target, dtypes.converted(tensors.read(source), source.dtype, target.dtype))


def _copied(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    target, source = arguments[:2]
    if isinstance(source, torch.Tensor):
        _store(mode.traced(target), mode.traced(source))
        return target
    return _filled(mode, op, (target, source), {})


def _filled(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """`fill_` and `zero_`, which unlike other writes may go to an expanded tensor."""
    target, value = mode.traced(arguments[0]), arguments[1] if len(arguments) > 1 else 0
    if not isinstance(value, torch.Tensor):
        wide = dtypes.widened(target.dtype)
        value = native.adopted(torch.full((), value, dtype=wide), target.dtype)
    elif value.dim():
        raise RuntimeError(f"fill_ takes a tensor with no dimensions, not one with {value.dim()}")
    tensors.write(target, dtypes.converted(tensors.read(mode.traced(value)), value.dtype, target.dtype))
    return arguments[0]


def _number(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    return tensors.settled(mode.traced(arguments[0])).item()


def _unmapped(op: Any) -> Unfollowable:
    return unfollowable(f"torch's {op.name()}", "It may help to spell it with other ops.")


def _computed(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    try:
        return computing.compute(op, _entry(op), *mode.all_traced(arguments, options))
    except computing.Unmapped:
        pass
    if op not in mode.spelling and (spelled := by_compiler(op)):
        mode.spelling.add(op)
        try:
            # A refusal names the op that the reference has, and not one of its parts.
            with contextlib.suppress(Unfollowable):
                return mode.within(spelled, *arguments, **options)
        finally:
            mode.spelling.remove(op)
    raise _unmapped(op)


def _in_place(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if isinstance(arguments[0], list):
        raise _unmapped(op)
    target, result = mode.traced(arguments[0]), _computed(mode, op, arguments, options)
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the output type {target.dtype}")
    _store(target, result)
    return arguments[0]


def _into_out(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    names = [argument.name for argument in op._schema.arguments if argument.is_out]
    outs, rest = [options[name] for name in names], {k: v for k, v in options.items() if k not in names}
    results = mode.within(op.overloadpacket, *arguments, **rest)
    for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
        if out.shape != result.shape:
            raise unfollowable("an out= that torch would resize", "Give it the shape of the result.")
        _store(mode.traced(out), result)
    return tuple(outs) if len(outs) > 1 else outs[0]


def _randomness(what: str) -> DeclarationError:
    frame = truth_frame()
    place = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return DeclarationError(
        f"the reference is random: it runs {what}{place}, so no result is the right one. For dropout, "
        "call .eval() on the module or set p=0. Otherwise pass the random values in as an input."
    )


def _random(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    raise _randomness(op.name())


def _dropout(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if arguments[2] and 0 < arguments[1] < 1:
        raise _randomness(f"dropout with p={arguments[1]} in training mode")
    return _decomposed(mode, op, arguments, options)


def _attention(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if len(arguments) > 4 and arguments[4]:
        raise _randomness(f"attention with dropout_p={arguments[4]}")
    return _computed(mode, op, arguments, options)


def _resized(mode: Following, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
    raise unfollowable(f"{op.name()}, which changes a tensor's storage", "Make a new tensor instead.")


_ROUTES_BY_NAMES: dict[str, Route] = {
    "_unsafe_view unsafe_split unsafe_split_with_sizes": _viewed,
    "detach_": _detached_in_place,
    "view.dtype": _reinterpreted,
    "zeros ones full empty empty_strided eye arange linspace logspace scalar_tensor": _made,
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty": _made,
    "new_empty_strided tril_indices triu_indices": _made,
    f"fft_fftfreq fft_rfftfreq {_WINDOWS}": _made,
    "lift_fresh": _lifted,
    "clone _to_copy": _to_copy,
    "copy_": _copied,
    "fill_ zero_": _filled,
    "_local_scalar_dense": _number,
    "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_": _dropout,
    "feature_alpha_dropout feature_alpha_dropout_": _dropout,
    "scaled_dot_product_attention": _attention,
    "resize_ resize_as_ set_": _resized,
}
_ROUTES = {name: route for names, route in _ROUTES_BY_NAMES.items() for name in names.split()}


@functools.cache
def _entry(op: Any) -> Any:
    name, _, overload = op.__name__.partition(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    return (TABLE.get(f"{name}.{overload}") or TABLE.get(name)) if op.namespace == "aten" else None


@functools.cache
def _route(op: Any) -> Route:
    name = op.__name__.removesuffix(".default")
    if name in SPELLED and op.namespace in ("aten", "higher_order"):
        return functools.partial(_spelled, SPELLED[name])
    if isinstance(op, torch._ops.HigherOrderOperator):
        raise unfollowable(f"torch's higher-order op {name}", "Python's own loops and branches are followed.")
    schema = op._schema
    if any(argument.is_out for argument in schema.arguments) and op.namespace == "aten":
        return _into_out
    if name.startswith("_foreach_") and (loop := for_each(op)):
        return functools.partial(_spelled, loop)
    if op.namespace == "aten" and (
        own := _ROUTES.get(op.__name__) or _ROUTES.get(op.overloadpacket.__name__)
    ):
        return own
    if _entry(op) is None:
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            return _decomposed
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return _viewed
        if torch.Tag.nondeterministic_seeded in op.tags:
            return _random
    written = schema.arguments and schema.arguments[0].alias_info and schema.arguments[0].alias_info.is_write
    return _in_place if written else _computed
