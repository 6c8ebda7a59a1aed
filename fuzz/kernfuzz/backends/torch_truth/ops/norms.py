"""Normalisations, each with a variance of two passes. `rms_norm` is left to torch's own formula and eps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import stopped
from kernfuzz.backends.torch_truth.ops.reductions import norm
from kernfuzz.backends.torch_truth.table import maps


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def _standardized(x: Any, mean: Any, variance: Any, eps: float) -> Any:
    return (x - mean) / np.sqrt(variance + eps)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [None if each is None else each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors]


@maps("layer_norm")
def _layer_norm(
    x: Any, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    return _affine(_standardized(x, *_moments(x, tuple(range(-len(shape), 0))), eps), weight, bias)


@maps("group_norm")
def _group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    rows = x.reshape(len(x), groups, -1)
    standardized = _standardized(rows, *_moments(rows, (-1,)), eps).reshape(x.shape)
    return _affine(standardized, *_by_channel(x, weight, bias))


def _with_running_statistics(over_batch: bool) -> Any:
    def normalize(
        x: Any,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_variance: Any,
        training: bool,
        momentum: float,
        eps: float,
        cudnn: bool,
    ) -> Any:
        if training:
            mean, variance = _moments(x, (0, *range(2, x.ndim)) if over_batch else (*range(2, x.ndim),))
            count = x.size // mean.size
            unbiased = variance * (count / (count - 1) if count > 1 else np.nan)
            # The one exception to the rule that an entry changes no argument.
            for running, seen in ((running_mean, mean), (running_variance, unbiased)):
                if running is not None:
                    seen = stopped(seen if over_batch else seen.mean(0)).reshape(-1)
                    running[...] = running * (1 - momentum) + seen * momentum
        else:
            mean, variance = _by_channel(x, stopped(running_mean), stopped(running_variance))
        return _affine(_standardized(x, mean, variance, eps), *_by_channel(x, weight, bias))

    return normalize


maps("batch_norm")(_with_running_statistics(over_batch=True))
maps("instance_norm")(_with_running_statistics(over_batch=False))


@maps("_weight_norm")
def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    others = [axis for axis in range(v.ndim) if axis != dim]
    sizes = norm(v, 2, others) if others else abs(v)
    return v * (g / sizes.reshape([1 if axis in others else size for axis, size in enumerate(v.shape)]))
