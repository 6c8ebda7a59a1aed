"""Losses that torch does not spell with other ops."""

from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import stopped
from kernfuzz.backends.torch_truth.table import Form, add, maps
from kernfuzz_oracles.following.tracked import track

# torch's numbers for `reduction=`.
NONE, MEAN, SUM = range(3)
# binary_cross_entropy holds its logarithms above this.
LEAST_LOG = -100


def _reduced(losses: Any, reduction: int, weight: Any = None) -> Any:
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else np.mean(losses) if reduction == MEAN else np.sum(losses)


@maps("nll_loss_nd")
def _nll(x: Any, labels: Any, weight: Any = None, reduction: int = MEAN, ignored: int = -100) -> Any:
    x, labels = (x[None], labels.reshape(1)) if x.ndim == 1 else (x, labels)
    counted = labels != ignored
    labels = np.where(counted, labels, 0)
    losses = -np.take_along_axis(x, labels[:, None], 1)[:, 0]
    weights = None if weight is None else np.take(stopped(weight), labels)
    losses = np.where(counted, losses if weights is None else losses * weights, 0.0)
    if reduction != MEAN:
        return _reduced(losses, reduction)
    return np.sum(losses) / np.sum(counted if weights is None else np.where(counted, weights, 0.0))


@maps("huber_loss")
def _huber(x: Any, y: Any, reduction: int = MEAN, delta: float = 1.0) -> Any:
    distance = abs(x - y)
    losses = np.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))
    return _reduced(losses, reduction)


@maps("smooth_l1_loss")
def _smooth_l1(x: Any, y: Any, reduction: int = MEAN, beta: float = 1.0) -> Any:
    distance = abs(x - y)
    if not beta:
        return _reduced(distance, reduction)
    return _reduced(
        np.where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta), reduction
    )


@maps("binary_cross_entropy")
def _binary(p: Any, y: Any, weight: Any = None, reduction: int = MEAN) -> Any:
    hit, miss = np.maximum(np.log(p), LEAST_LOG), np.maximum(np.log1p(-p), LEAST_LOG)
    return _reduced((y - 1) * miss - y * hit, reduction, weight)


@maps("binary_cross_entropy_with_logits")
def _with_logits(x: Any, y: Any, weight: Any = None, positive: Any = None, reduction: int = MEAN) -> Any:
    softplus = np.logaddexp(-x, 0)
    softplus = softplus if positive is None else softplus * ((positive - 1) * y + 1)
    return _reduced((1 - y) * x + softplus, reduction, weight)


@maps("multi_margin_loss")
def _multi_margin(
    x: Any, labels: Any, power: int = 1, margin: float = 1, weight: Any = None, reduction: int = MEAN
) -> Any:
    x, labels = np.atleast_2d(x), labels.reshape(-1, 1)
    shortfalls = np.maximum(margin - np.take_along_axis(x, labels, 1) + x, 0) ** power
    losses = np.where(labels == np.arange(x.shape[1]), 0.0, shortfalls).mean(1)
    return _reduced(losses, reduction, None if weight is None else np.take(track(weight), labels[:, 0]))


add(
    Form.CHECKED,
    {
        "mse_loss": lambda x, y, reduction=MEAN: _reduced(np.square(x - y), reduction),
        "soft_margin_loss": lambda x, y, reduction=MEAN: _reduced(np.logaddexp(-x * y, 0), reduction),
    },
)
