"""Autocast for "cuda", on tensors that torch's dispatcher knows to be the CPU's.

The CPU's autocast narrows most of the same products. Where the two differ, that is made up for here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_WIDENED_NAMES = """
    __pow__ __rdiv__ __rpow__ __rtruediv__ acos asin binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy cumprod cumsum dist erfinv exp expm1 group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2 log_softmax logsumexp
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss norm normalize pdist
    poisson_nll_loss pow prod reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softmin
    softplus sum tan triplet_margin_loss
"""
_WIDENED = frozenset(_WIDENED_NAMES.split())
_NARROW = (torch.float16, torch.bfloat16)
_NARROWED = frozenset({"mv", "addmv", "addr"})


@functools.cache
def _only_the_cpu_casts(name: str) -> bool:
    """It widens ops that it has no 16-bit code for."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op := f"aten::{name}")
    known = name.isidentifier() and torch._C._dispatch_has_kernel(op)
    return name == "pad" or bool(known and has_kernel("AutocastCPU") and not has_kernel("AutocastCUDA"))


def _cast(dtype: Any, value: Any) -> Any:
    eligible = (*_NARROW, torch.float32)
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype in eligible else value


def call_on_gpu(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Under the state of autocast for "cuda", whatever that for "cpu" is."""
    enabled, name = torch.is_autocast_enabled("cuda"), getattr(function, "__name__", "")
    if enabled and (name in _WIDENED or name in _NARROWED) and options.get("out") is None:
        cast = functools.partial(
            _cast, torch.float32 if name in _WIDENED else torch.get_autocast_dtype("cuda")
        )
        args, options = tuple(map(cast, args)), {key: cast(value) for key, value in options.items()}
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set_for_cpu(enabled, torch.get_autocast_dtype("cuda"))
    try:
        result = function(*args, **options)
    finally:
        _set_for_cpu(*before)
    source = args[0] if args else None
    if enabled and isinstance(source, torch.Tensor) and source.dtype in _NARROW and _only_the_cpu_casts(name):
        return _cast(source.dtype, result)
    return result


def _set_for_cpu(enabled: bool, dtype: Any) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
