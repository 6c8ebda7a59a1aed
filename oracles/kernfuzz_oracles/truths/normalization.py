"""Softmax, its kin, and the norms. All but `group_norm` work along the last axis."""

import numpy as np

EPSILON = 1e-5
# The label of a row that has no loss.
IGNORED = -100


def softmax(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def log_softmax(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def logsumexp(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return np.logaddexp.reduce(x, axis=-1)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The loss of each row, which is 0 for the label −100."""
    counted = labels != IGNORED
    return np.where(counted, -log_softmax(logits)[np.arange(len(labels)), labels * counted], 0.0)


def _over_rms(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON)


def _standardized(x: np.ndarray) -> np.ndarray:
    return _over_rms(x - x.mean(axis=-1, keepdims=True))


def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """With the biased variance, and an epsilon of 1e-5."""
    return _standardized(x) * weight + bias


def rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """With an epsilon of 1e-5 inside the root."""
    return _over_rms(x) * weight


def group_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, groups: int) -> np.ndarray:
    """`x` is [batch, channels, height, width]. The epsilon is 1e-5."""
    standardized = _standardized(x.reshape(len(x), groups, -1)).reshape(x.shape)
    return standardized * weight[:, None, None] + bias[:, None, None]
