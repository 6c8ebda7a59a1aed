"""Autocast for "cuda", on tensors that torch's dispatcher knows to be the CPU's.

The CPU's autocast narrows the same products. CUDA's also widens some ops, and that is done here.
"""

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


def _widened(value: Any) -> Any:
    narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def call_on_gpu(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Under the state of autocast for "cuda", whatever that for "cpu" is."""
    enabled = torch.is_autocast_enabled("cuda")
    if enabled and getattr(function, "__name__", "") in _WIDENED and options.get("out") is None:
        args, options = tuple(map(_widened, args)), {name: _widened(value) for name, value in options.items()}
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set_for_cpu(enabled, torch.get_autocast_dtype("cuda"))
    try:
        return function(*args, **options)
    finally:
        _set_for_cpu(*before)


def _set_for_cpu(enabled: bool, dtype: Any) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
