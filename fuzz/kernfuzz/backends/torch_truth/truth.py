"""Calling a torch function or module as a truth: arrays in, tensors inside, arrays out."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.references import with_native
from kernfuzz.backends.torch_truth import dtypes, functions, tensors
from kernfuzz.backends.torch_truth.dispatch import Following
from kernfuzz.backends.torch_truth.lists import FollowingLists
from kernfuzz_oracles import DeclarationError
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.refusal import unfollowable_in
from kernfuzz_oracles.following.tracked import Tracked

_ARRAYS = (np.ndarray, Tracked, Complex)
# By the words of torch's error: what the reference does, and what to do instead.
_REFUSALS = {
    "does not require grad": ("autograd inside a reference", "Write that gradient out as a formula."),
    "data is not allocated": (
        "a direct read of a tensor's memory, as by torch.asarray([a, b])",
        "Join tensors with torch.stack or torch.tensor.",
    ),
}


def _each(step: Callable[[Any], Any], thing: Any) -> Any:
    if isinstance(thing, dict):
        return {key: _each(step, value) for key, value in thing.items()}
    if type(thing) in (tuple, list):
        return type(thing)(_each(step, item) for item in thing)
    return step(thing)


def _as_tensor(thing: Any) -> Any:
    if isinstance(thing, _ARRAYS):
        return tensors.fresh(thing, dtypes.of_input(thing))
    return thing.item() if isinstance(thing, np.generic) else thing


def _as_array(following: Following, thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        return tensors.read(following.traced(thing)).copy()
    if isinstance(thing, tuple) and type(thing) is not torch.Size:  # such as what torch.max returns
        return _each(functools.partial(_as_array, following), tuple(thing))
    return thing


@contextlib.contextmanager
def _op_by_op() -> Iterator[None]:
    """Autograd would take `einsum` and attention apart before we see them. The rest would fuse ops."""
    mkldnn, fast_attention = torch._C._get_mkldnn_enabled(), torch.backends.mha.get_fastpath_enabled()
    with contextlib.ExitStack() as stack:
        stack.callback(torch._C._set_mkldnn_enabled, mkldnn)
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast_attention)
        torch._C._set_mkldnn_enabled(False)
        torch.backends.mha.set_fastpath_enabled(False)
        # Importing the compiler takes seconds. flex_attention does that only when it is called.
        if "torch._dynamo" in sys.modules or "torch.nn.attention.flex_attention" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Whatever the caller's state, only the reference's own `no_grad` stops a gradient.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
        yield


@contextlib.contextmanager
def _under(following: Following) -> Iterator[None]:
    try:
        with following, FollowingLists():
            yield
    except RuntimeError as error:
        for words, refusal in _REFUSALS.items():
            if words in str(error):
                raise unfollowable_in(error, *refusal) from error
        raise


@contextlib.contextmanager
def _again_under(following: Following) -> Iterator[None]:
    """For a backward pass, which runs after the reference has returned."""
    with _op_by_op(), np.errstate(all="ignore"), _under(following):
        yield


def _follow(reference: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    following = Following()
    with _op_by_op(), np.errstate(all="ignore"):
        with torch._C.DisableTorchFunction():
            arguments, options = _each(_as_tensor, (arguments, options))
        with _under(following), functions.followed(functools.partial(_again_under, following)):
            returned = reference(*arguments, **options)
        with torch._C.DisableTorchFunction():
            return _each(functools.partial(_as_array, following), returned)


def from_torch(reference: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(reference) or isinstance(reference, type):
        raise DeclarationError(f"from_torch takes a function or an instance of nn.Module, not {reference!r}")
    # Held where the numpy front end does not look: it would give the reference's module stand-ins for
    # `math`, `float` and numpy, whose results torch cannot take.
    held = SimpleNamespace(reference=reference)
    is_module = isinstance(reference, torch.nn.Module)

    @functools.wraps(reference.forward if is_module else reference, updated=())  # type: ignore[attr-defined]
    def truth(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(each, torch.Tensor) for each in (*arguments, *options.values())):
            return held.reference(*arguments, **options)
        return _follow(held.reference, arguments, options)

    if is_module:
        truth.__name__ = truth.__qualname__ = type(reference).__name__
    return with_native(truth, "torch", reference)
