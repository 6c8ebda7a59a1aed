"""A layer whose fast weights are trained on its own input, after LaCT (Zhang et al., arXiv 2505.23884).

Between the projections, arrays are [batch, heads, tokens, head size].
"""

import math

import numpy as np

CHUNK = 256
NORM_EPSILON, GRADIENT_EPSILON = 1e-5, 1e-7
# softplus of this is 0.01, the learning rate where a head gives zero.
RATE_BIAS = math.log(math.expm1(0.01))

Weights = list[np.ndarray]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _silu(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(x)


def _norm(x: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return np.sqrt((x * x).sum(axis, keepdims=True))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / (_norm(x, -1) + NORM_EPSILON)


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _read(q: np.ndarray, weights: Weights, gain: np.ndarray) -> np.ndarray:
    w0, w1, w2 = weights
    q = _unit(q)
    out = (_silu(q @ w0) * (q @ w2)) @ w1
    return out / np.sqrt((out * out).mean(-1, keepdims=True) + NORM_EPSILON) * gain


def update(weights: Weights, first: Weights, k: np.ndarray, v: np.ndarray, rates: np.ndarray) -> Weights:
    """One normalised step up the gradient of Σ rate · ⟨f(k), v⟩. The last axis of `rates` is the weight."""
    w0, w1, w2 = weights
    gate, linear, back = k @ w0, k @ w2, v @ w1.swapaxes(-1, -2)
    opening = _sigmoid(gate)
    factors = [
        (k, back * linear * opening * (1 + gate * (1 - opening))),
        (gate * opening * linear, v),
        (k, back * gate * opening),
    ]
    updated = []
    for index, (left, right) in enumerate(factors):
        gradient = (left * rates[..., index, None]).swapaxes(-1, -2) @ right
        moved = weights[index] + gradient / (_norm(gradient, (-2, -1)) + GRADIENT_EPSILON)
        updated.append(moved / (_norm(moved, -2) + NORM_EPSILON) * _norm(first[index], -2))
    return updated


def ttt_step(q: np.ndarray, w0: np.ndarray, w1: np.ndarray, w2: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """One token's [batch, heads, d], from its unnormalised q and a state of three [batch, heads, d, d]."""
    return _read(q[:, :, None], [w0, w1, w2], gain)[:, :, 0]


def ttt_layer(
    tokens: np.ndarray,
    context: np.ndarray,
    w0: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    to_qkv: np.ndarray,
    to_out: np.ndarray,
    token_rate: np.ndarray,
    token_rate_bias: np.ndarray,
    context_rate: np.ndarray,
    context_rate_bias: np.ndarray,
    gain: np.ndarray,
) -> np.ndarray:
    """The full forward pass. Projections are [outputs, inputs], as in torch.nn.Linear."""
    heads, first = len(w0), [w0, w1, w2]

    def rates(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return _by_head(np.logaddexp(0, x @ weight.T + bias + RATE_BIAS), heads)

    v = _by_head(_silu(context), heads)
    weights = update(first, first, _unit(v), v, rates(context, context_rate, context_rate_bias))
    q, k, v = (_by_head(part, heads) for part in np.split(_silu(tokens @ to_qkv.T), 3, axis=-1))
    outputs = []
    for start in range(0, tokens.shape[1], CHUNK):
        chunk = slice(start, start + CHUNK)
        outputs.append(_read(q[:, :, chunk], weights, gain))
        if chunk.stop < tokens.shape[1]:  # nothing reads the last update
            chunk_rates = rates(tokens[:, chunk], token_rate, token_rate_bias)
            weights = update(weights, first, _unit(k[:, :, chunk]), v[:, :, chunk], chunk_rates)
    return np.concatenate(outputs, axis=2).swapaxes(1, 2).reshape(tokens.shape) @ to_out.T
