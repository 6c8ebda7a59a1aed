"""Every call of torch passes through here: "cuda" becomes the host, and each result gets its place.

While a call is being served the mode is off the stack, so torch's own code sees plain CPU tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from kernfuzz.backends.simulated import illusion, torch_autocast
from kernfuzz.backends.simulated.torch_places import Place, copied, highest_place, moved, place_of, settle
from kernfuzz.declare.options import skip

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_Tensor = torch.Tensor
_Function = Callable[..., Any]
# In every call's path, so they are looked up once.
_autocasts = torch._C._is_any_autocast_enabled
_MAY_HOLD_TENSORS = (_Tensor, tuple, list)
_FACTORIES = "tensor empty zeros ones full eye arange linspace rand randn randint randperm"
# Calls that ask about devices or move tensors. A rule takes torch's function, and then its arguments.
_RULES: dict[Any, _Function] = {}


def rule(*functions: Any) -> Callable[[_Function], _Function]:
    def register(serve: _Function) -> _Function:
        _RULES.update(dict.fromkeys(functions, serve))
        return serve

    return register


def as_device(device: Any) -> Any:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def named_place(device: Any) -> Place | None:
    """None for a device that is no part of the illusion, such as "meta"."""
    device = as_device(device)
    if device.type == "cuda" and device.index:
        skip(f"it asks for {device}, and there is one simulated GPU")
    return {"cuda": Place.GPU, "cpu": Place.HOST}.get(device.type)


def _is_traced(tensor: Any) -> bool:
    """A tracer makes its own tensors on the device of such a one, and autograd aborts on a GPU's."""
    return torch._is_functional_tensor(tensor) and not torch._C._are_functorch_transforms_active()


def claims_gpu(tensor: Any) -> bool:
    return place_of(tensor).claims_gpu and tensor.is_cpu and not _is_traced(tensor)


def _device_of(tensor: Any) -> Any:
    return GPU if claims_gpu(tensor) else tensor.device


def _answering(function: Any, answer: Any) -> None:
    _RULES[function] = lambda ask, tensor: answer if claims_gpu(tensor) else ask(tensor)


_answering(_Tensor.device.__get__, GPU)
_answering(_Tensor.is_cuda.__get__, True)
_answering(_Tensor.is_cpu.__get__, False)
_answering(_Tensor.get_device, 0)


@rule(torch.device)
def _device(make: _Function, *args: Any, **options: Any) -> Any:
    return as_device(args[0]) if len(args) == 1 and not options else make(*args, **options)


@rule(torch._C._nn._parse_to)
def _parse_to(parse: _Function, *args: Any, **options: Any) -> Any:
    """`Module.to` reads its arguments with this."""
    if args and isinstance(args[0], _Tensor):
        return (_device_of(args[0]), *parse(*args, **options)[1:])
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    return parse(*args, **options)


def _convert(tensor: Any, device: Any, *args: Any, **options: Any) -> Any:
    if (place := named_place(device)) is None:
        return tensor.to(device, *args, **options)
    return moved(tensor.to(HOST, *args, **options), tensor, place)


@rule(_Tensor.to)
def _to(to: _Function, tensor: Any, *args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], _Tensor):
        return _convert(tensor, _device_of(args[0]), args[0].dtype, *args[1:], **options)
    if args and isinstance(args[0], (str, int, torch.device)):
        return _convert(tensor, *args, **options)
    if options.get("device") is not None:
        return _convert(tensor, options.pop("device"), *args, **options)
    return _ordinary(to, (tensor, *args), options)


@rule(_Tensor.cuda)
def _cuda(_: _Function, tensor: Any, device: Any = None, *args: Any, **options: Any) -> Any:
    options.pop("non_blocking", None)
    return _convert(tensor, GPU if device is None else device, **options)


@rule(_Tensor.cpu)
def _cpu(_: _Function, tensor: Any, **options: Any) -> Any:
    return _convert(tensor, HOST, **options)


@rule(_Tensor.type_as)
def _type_as(_: _Function, tensor: Any, other: Any) -> Any:
    return _convert(tensor, _device_of(other), other.dtype)


@rule(_Tensor.type)
def _type(cast: _Function, tensor: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    """The old names of types, such as "torch.cuda.FloatTensor", say where a tensor is."""
    if dtype is None:
        return cast(tensor).replace("torch.", "torch.cuda.", 1) if claims_gpu(tensor) else cast(tensor)
    if isinstance(dtype, torch.dtype):
        return _ordinary(cast, (tensor, dtype, *args), options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    result = cast(tensor, name.replace(".cuda.", "."), *args, **options)
    return moved(result, tensor, Place.GPU if ".cuda." in name else Place.HOST)


@rule(_Tensor.numpy, _Tensor.__array__)
def _numpy(export: _Function, tensor: Any, *args: Any, **options: Any) -> Any:
    if place_of(tensor) is not Place.GPU:
        return export(tensor, *args, **options)
    if options.get("force"):
        return export(tensor, *args, **options).copy()
    raise illusion.as_on_a_gpu(TypeError("a tensor on cuda:0 cannot become a numpy array: call .cpu() first"))


@rule(_Tensor.pin_memory)
def _pin_memory(_: _Function, tensor: Any, device: Any = None) -> Any:
    return tensor if place_of(tensor) is Place.PINNED else copied(tensor, Place.PINNED)


@rule(_Tensor.is_pinned)
def _is_pinned(_: _Function, tensor: Any, device: Any = None) -> bool:
    return place_of(tensor) is Place.PINNED


@rule(_Tensor.record_stream)
def _record_stream(_: _Function, tensor: Any, stream: Any) -> None:
    """Every stream is idle by the time that a call returns, so no memory needs to be held for one."""


@rule(torch._cudnn_rnn_flatten_weight)
def _flatten_weights(_: _Function, *args: Any, **options: Any) -> None:
    """A torch with cuDNN packs an RNN's weights when they reach the GPU. The CPU needs no packing."""


@rule(_Tensor.__repr__)
def _repr(show: _Function, tensor: Any, **options: Any) -> str:
    text: str = show(tensor, **options)
    return f"{text[:-1]}, device='{GPU}')" if claims_gpu(tensor) and text.endswith(")") else text


@rule(_Tensor.grad.__get__)
def _grad(read: _Function, tensor: Any) -> Any:
    settle(gradient := read(tensor), place_of(tensor))
    return gradient


@rule(torch.mm, torch.bmm, torch.addmm, torch.baddbmm)
def _product(multiply: _Function, *args: Any, **options: Any) -> Any:
    """Only a GPU takes `out_dtype`. It adds exact products in float32, as wide operands do here."""
    if options.get("out_dtype") is None or not (highest_place(args) or Place.HOST).claims_gpu:
        return _ordinary(multiply, args, options)
    dtype = options.pop("out_dtype")
    settle(result := multiply(*(operand.to(dtype) for operand in args), **options), Place.GPU)
    return result


@rule(torch.nn.functional.scaled_dot_product_attention)
def _attention(attend: _Function, *args: Any, **options: Any) -> Any:
    """Code may allow only kernels that a CPU lacks, such as cuDNN's. The plain formula stands in for them."""
    flags, allowed = torch.backends.cuda, torch.backends.cuda.math_sdp_enabled()
    flags.enable_math_sdp(allowed or (highest_place((*args, *options.values())) or Place.HOST).claims_gpu)
    try:
        return _ordinary(attend, args, options)
    finally:
        flags.enable_math_sdp(allowed)


@rule(torch.autograd.grad)
def _gradients(differentiate: _Function, outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    gradients = differentiate(outputs, inputs, *args, **options)
    for gradient, tensor in zip(gradients, inputs, strict=False):
        if isinstance(tensor, _Tensor):
            settle(gradient, place_of(tensor))
    return gradients


@rule(*(getattr(torch, name) for name in _FACTORIES.split()))
def _factory(make: _Function, *args: Any, **options: Any) -> Any:
    """A size or a value may be a scalar on the GPU. That does not put the result there."""
    source = (args[0] if args else options.get("data")) if make is torch.tensor else options.get("out")
    if options.get("device") is None and not isinstance(source, _Tensor):
        options["device"] = torch.utils._device.CURRENT_DEVICE or HOST
    return served(make, args, options)


@rule(torch._pack_padded_sequence, torch._pad_packed_sequence)
def _packing(pack: _Function, *args: Any, **options: Any) -> Any:
    data, lengths = pack(*args, **options)
    settle(lengths, Place.HOST)
    settle(data, place_of(args[0]))
    return data, lengths


def _created(function: _Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A call that is told where to put its result."""
    device, pinned = options.get("device"), options.get("pin_memory")
    place = Place.HOST if device is None else named_place(device)
    if place is None:
        return function(*args, **options)
    result = function(*args, **options | {"device": HOST} | ({"pin_memory": False} if pinned else {}))
    place = Place.PINNED if pinned and place is Place.HOST else place
    if function in (torch.as_tensor, torch.asarray):  # these hand back their argument's memory if they can
        source = args[0] if args and isinstance(args[0], _Tensor) else result
        if source is not result or (args and args[0] is result) or place_of(result) is not Place.UNKNOWN:
            return moved(result, source, place)
    settle(result, place)
    return result


def _ordinary(function: _Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _autocasts() and (highest_place((*args, *options.values())) or Place.HOST).claims_gpu:
        result = torch_autocast.call_on_gpu(function, *args, **options)
    else:
        result = function(*args, **options)
    if isinstance(result, _MAY_HOLD_TENSORS) and type(result) is not torch.Size:
        place = highest_place((*args, *options.values()) if options else args)
        settle(result, Place.HOST if place is None or place is Place.PINNED else place)
    return result


def served(function: _Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A call that has no rule."""
    # The default device's own mode lies under this one, and would name "cuda" when it is too late.
    default = torch.utils._device.CURRENT_DEVICE
    if default and options.get("device") is None and function in _constructors():
        options = options | {"device": default}
    if options and (options.get("device") is not None or options.get("pin_memory")):
        return _created(function, args, options)
    return _ordinary(function, args, options)


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), options: dict[str, Any] | None = None
    ) -> Any:
        options = options or {}
        try:
            if serve := _RULES.get(function):
                return serve(function, *args, **options)
            return served(function, args, options)
        except RuntimeError as error:
            if (highest_place((*args, *options.values())) or Place.HOST).claims_gpu or "device" in options:
                illusion.skip_if_the_cpu_lacks_it(error, getattr(function, "__name__", str(function)))
            raise


_constructors = torch.utils._device._device_constructors
_MODE = _Mode()


def enter() -> bool:
    """Put the mode in force on this thread. False if it was already."""
    if _MODE in torch.overrides._get_current_function_mode_stack():
        return False
    _MODE.__enter__()
    return True


@contextlib.contextmanager
def _entered() -> Iterator[None]:
    pushed = enter()
    try:
        yield
    finally:
        if pushed:
            _MODE.__exit__(None, None, None)


def seeing_the_host(function: _Function, *args: Any, **options: Any) -> Any:
    """For torch's own Python code that compares devices with those that its native code saw."""
    on_top = torch.overrides._get_current_function_mode() is _MODE
    with torch.overrides._pop_mode_temporarily() if on_top else contextlib.nullcontext():
        return function(*args, **options)


def seeing_the_gpu(function: _Function) -> _Function:
    """For the user's code that torch calls back while it serves a call."""

    @functools.wraps(function)
    def within(*args: Any, **options: Any) -> Any:
        with _entered():
            return function(*args, **options)

    return within
