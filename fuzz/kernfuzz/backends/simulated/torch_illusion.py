"""Giving torch its simulated CUDA device, for the rest of the process: in every thread, and in backward."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.simulated import torch_cuda, torch_library, torch_mode
from kernfuzz.backends.simulated.torch_places import Place, highest_place, settle
from kernfuzz.backends.watching import note_limits

NOT_COMPILED = "the code of torch.compile: on the simulated GPU, the function runs eagerly"


def _in_thread(run: Callable[..., None], thread: threading.Thread) -> None:
    torch_mode.seeing_the_gpu(run)(thread)


def _apply(apply: Callable[..., Any], function: type, *args: Any, **options: Any) -> Any:
    """The engine's gradients have no place, so a Function that ran on the host marks those that it gets."""
    result = apply(function, *args, **options)
    with torch._C.DisableTorchFunction():
        outputs = result if isinstance(result, tuple) else (result,)
        if highest_place((*args, *outputs)) is Place.HOST:
            for node in {getattr(output, "grad_fn", None) for output in outputs} - {None}:
                node.register_prehook(lambda gradients: settle(gradients, Place.HOST))  # type: ignore[union-attr]
    return result


def _constructed(tensor: Any, *args: Any, **options: Any) -> None:
    """`torch.Tensor(...)` is seen by no mode. Given a tensor, as `Parameter` is, it shares its storage."""
    if type(tensor) is torch.Tensor and highest_place(args) is None:
        settle(tensor, Place.HOST)


def _compile(model: Any = None, **options: Any) -> Any:
    """Inductor would write C++ for these tensors, and Dynamo would trace our own code."""
    if model is None:
        return _compile
    if isinstance(model, torch.nn.Module):
        model.register_forward_pre_hook(lambda module, inputs: note_limits(NOT_COMPILED))
        return model

    @functools.wraps(model)
    def eagerly(*args: Any, **keywords: Any) -> Any:
        note_limits(NOT_COMPILED)
        return model(*args, **keywords)

    return eagerly


def _compare_on_the_host(checkpoint: ModuleType) -> None:
    """A saved tensor is described inside an op, and its recomputation outside."""
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = functools.partial(torch_mode.seeing_the_host, checks["default"])


def _build_for_the_simulator(cpp_extension: ModuleType) -> None:
    from kernfuzz.backends.simulated.extensions import loading

    loading.install(cpp_extension)


def install() -> None:
    torch_cuda.install()
    torch_library.install()
    when_imported("torch.utils.cpp_extension", _build_for_the_simulator)
    when_imported("torch.utils.checkpoint", _compare_on_the_host)
    wrap(torch.library, "opcheck", torch_mode.seeing_the_host)
    torch.compile = _compile
    torch.Tensor.__init__ = _constructed
    # The engine runs each node under the modes that were in force when it was started.
    torch.autograd._engine_run_backward = torch_mode.seeing_the_gpu(torch.autograd._engine_run_backward)
    apply = torch.autograd.Function.apply.__func__
    torch.autograd.Function.apply = classmethod(functools.wraps(apply)(functools.partial(_apply, apply)))
    wrap(threading.Thread, "_bootstrap_inner", _in_thread)
    torch_mode.enter()
