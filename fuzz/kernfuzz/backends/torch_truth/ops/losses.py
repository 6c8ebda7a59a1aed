"""Losses that torch does not spell with other ops."""

from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import behind_its_back, is_active, stopped
from kernfuzz.backends.torch_truth.table import Form, add, maps
from kernfuzz_oracles.following.declared_gradient import with_backward
from kernfuzz_oracles.following.indexing import lose
from kernfuzz_oracles.following.operands import nominal, settle
from kernfuzz_oracles.following.tracked import track

# torch's numbers for `reduction=`.
NONE, MEAN, SUM = range(3)
# binary_cross_entropy holds its logarithms above this.
LEAST_LOG = -100
# The score of a state of CTC that no path reaches. With −inf, the gradient there would be NaN.
UNREACHED = -1e30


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


def _log_likelihood(scores: Any, labels: np.ndarray, blank: int) -> Any:
    """Of all the alignments of one sequence. A path may skip the blank between two labels that differ."""
    states = np.insert(labels, np.arange(len(labels) + 1), blank)
    places = np.arange(len(states))[:, None]
    sources = places - np.arange(3)
    allowed = (sources >= 0) & ((sources > places - 2) | (states[:, None] != states[sources % len(states)]))
    table = np.where(places[:, 0] < 1, track(0.0), UNREACHED)
    for row in scores[:, states]:
        table = np.logaddexp.reduce(np.where(allowed, table[sources % len(states)], UNREACHED), axis=1) + row
    return np.logaddexp.reduce(table[-2:])


def _ctc_of_one(scores: Any, labels: np.ndarray, blank: int, zeroed: bool) -> Any:
    if len(scores) < len(labels) + np.count_nonzero(labels[1:] == labels[:-1]):
        if zeroed:
            return track(0.0)
        return with_backward([track(np.inf)], [scores], lambda grads: [scores * np.nan])[0]
    loss = -_log_likelihood(scores, labels, blank)
    # torch adds the probabilities to the gradient, which a log-softmax before it takes away again.
    loss = loss + behind_its_back(np.sum(np.exp(scores)), 0.0) if is_active(scores) else loss.copy()
    lose(loss, ~(nominal(loss) < -UNREACHED * 2.0**-16))
    return loss


@maps("ctc_loss")
def _ctc(
    x: Any,
    targets: Any,
    steps: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zeroed: bool = False,
) -> Any:
    targets, steps, lengths = (np.atleast_1d(settle(each)).astype(int) for each in (targets, steps, lengths))
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(lengths)[:-1])
    x, losses = track(x).reshape(len(x), len(steps), -1), []
    for at, labels in enumerate(rows):
        losses.append(_ctc_of_one(x[: steps[at], at], labels[: lengths[at]], blank, zeroed))
    each = np.stack(losses)
    return _reduced(each / np.maximum(lengths, 1) if reduction == MEAN else each, reduction)


add(
    Form.CHECKED,
    {
        "mse_loss": lambda x, y, reduction=MEAN: _reduced(np.square(x - y), reduction),
        "soft_margin_loss": lambda x, y, reduction=MEAN: _reduced(np.logaddexp(-x * y, 0), reduction),
    },
)
