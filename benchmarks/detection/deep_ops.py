"""Ops whose results pass through many dependent steps. Unless its name says otherwise, a truth is the
plain recurrence, a token or a layer at a time."""

import numpy as np

import kernfuzz as kf

from .ops import EPSILON, softmax

TOKENS, LAYERS = kf.Dim("tokens", 1, 96), kf.Dim("layers", 1, 6)
DEPTH, WIDTH, HALF = kf.Dim("depth", 4, 16), kf.Dim("width", 1, 16), kf.Dim("half", 1, 16)
HIDDEN, INNER, MODEL = kf.Dim("hidden", 2, 16), kf.Dim("inner", 4, 40), kf.Dim.of("model", 16, 32)
CHUNK, HEAD = 16, 8
# Within this bound, a state that sums a product for every token still fits in float16.
BOUND = 4.0


def _activations(*shape):
    return kf.Tensor(*shape, low=-BOUND, high=BOUND)


def _weights(*shape, scale):
    """Of a trained layer's size. Much larger ones make a recurrence chaotic, and then no kernel is right."""
    return kf.Tensor(*shape, values=("normal", "uniform", "sparse"), scale=scale)


KEYS, VALUES = _activations(TOKENS, DEPTH), _activations(TOKENS, WIDTH)
BETA, LOG_GATE = kf.Tensor(TOKENS, low=0, high=1), kf.Tensor(TOKENS, high=0)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + EPSILON)


def _rms_normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def _delta_rule(q, k, v, beta, decays=None):
    q, k = _unit(q), _unit(k)
    state, out = np.zeros((k.shape[1], v.shape[1])), []
    for t in range(len(q)):
        state = state if decays is None else state * decays[t]
        state = state + np.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        out.append(q[t] @ state)
    return np.stack(out)


@kf.op(q=KEYS, k=KEYS, v=VALUES, beta=BETA)
def delta_rule(q, k, v, beta):
    """The op normalises its queries and keys, so no step makes the old state larger."""
    return _delta_rule(q, k, v, beta)


@kf.op(q=KEYS, k=KEYS, v=VALUES, beta=BETA, g=LOG_GATE)
def gated_delta_rule(q, k, v, beta, g):
    return _delta_rule(q, k, v, beta, np.exp(g))


@kf.op(q=KEYS, k=KEYS, v=VALUES, beta=BETA)
def delta_rule_in_chunks(q, k, v, beta):
    q, k = _unit(q), _unit(k)
    state, out = np.zeros((k.shape[1], v.shape[1])), []
    for start in range(0, len(q), CHUNK):
        queries, keys, values, rates = (each[start : start + CHUNK] for each in (q, k, v, beta[:, None]))
        system = np.eye(len(keys)) + np.tril(rates * keys @ keys.T, -1)
        written = np.linalg.solve(system, rates * values) - np.linalg.inv(system) @ (rates * keys) @ state
        out.append(queries @ state + np.tril(queries @ keys.T) @ written)
        state = state + keys.T @ written
    return np.concatenate(out)


@kf.op(q=KEYS, k=KEYS, v=VALUES, g=kf.Tensor(TOKENS, DEPTH, high=0))
def gated_linear_attention(q, k, v, g):
    decays, state, out = np.exp(g), np.zeros((k.shape[1], v.shape[1])), []
    for t in range(len(q)):
        state = state * decays[t][:, None] + np.outer(k[t], v[t])
        out.append(q[t] @ state)
    return np.stack(out) / np.sqrt(q.shape[1])


@kf.op(x=VALUES, gate=kf.Tensor(TOKENS, WIDTH, low=0, high=1))
def linear_scan(x, gate):
    out = [x[0]]
    for t in range(1, len(x)):
        out.append(gate[t] * out[-1] + x[t])
    return np.stack(out)


@kf.op(
    x=VALUES,
    step=kf.Tensor(TOKENS, WIDTH, low=0, high=1),
    a=kf.Tensor(DEPTH, WIDTH, high=0),
    b=KEYS,
    c=KEYS,
    skip=_activations(WIDTH),
)
def selective_scan(x, step, a, b, c, skip):
    """Mamba's scan."""
    state, out = np.zeros(a.shape), []
    for t in range(len(x)):
        state = np.exp(step[t] * a) * state + np.outer(b[t], step[t] * x[t])
        out.append(c[t] @ state)
    return np.stack(out) + skip * x


@kf.op(x=VALUES, g=LOG_GATE, b=KEYS, c=KEYS, initial=_activations(DEPTH, WIDTH))
def state_space(x, g, b, c, initial):
    """Mamba-2's scan, with one decay for each token."""
    decays, state, out = np.exp(g), initial, []
    for t in range(len(x)):
        state = decays[t] * state + np.outer(b[t], x[t])
        out.append(c[t] @ state)
    return np.stack(out)


def _cell_inputs(gates):
    return {
        "x": VALUES,
        "w": _weights(WIDTH, gates * HIDDEN, scale=lambda width: width**-0.5),
        "u": _weights(HIDDEN, gates * HIDDEN, scale=lambda hidden: hidden**-0.5),
        "bias": _weights(gates * HIDDEN, scale=1.0),
    }


@kf.op(**_cell_inputs(3))
def gru(x, w, u, bias):
    h, out = np.zeros(len(u)), []
    for t in range(len(x)):
        (xr, xz, xn), (hr, hz, hn) = np.split(x[t] @ w, 3), np.split(h @ u + bias, 3)
        reset, keep = _sigmoid(xr + hr), _sigmoid(xz + hz)
        h = (1 - keep) * np.tanh(xn + reset * hn) + keep * h
        out.append(h)
    return np.stack(out)


@kf.op(**_cell_inputs(4))
def lstm(x, w, u, bias):
    h, cell, out = np.zeros(len(u)), np.zeros(len(u)), []
    for t in range(len(x)):
        i, f, g, o = np.split(x[t] @ w + h @ u + bias, 4)
        cell = _sigmoid(f) * cell + _sigmoid(i) * np.tanh(g)
        h = _sigmoid(o) * np.tanh(cell)
        out.append(h)
    return np.stack(out)


@kf.op(x=VALUES, taps=VALUES)
def long_convolution(x, taps):
    """Causal, and each channel by itself."""
    size = 2 * len(x)
    spectrum = np.fft.rfft(x, size, axis=0) * np.fft.rfft(taps, size, axis=0)
    return np.fft.irfft(spectrum, size, axis=0)[: len(x)]


@kf.op(q=KEYS, k=KEYS, v=KEYS, causal=kf.Choice(False, True))
def self_attention(q, k, v, causal):
    seen = np.tri(len(q), dtype=bool) | (not causal)
    return softmax(np.where(seen, q @ k.T / np.sqrt(q.shape[1]), -np.inf)) @ v


_MLP_INPUTS = {
    "x": _activations(TOKENS, MODEL),
    "up": _weights(LAYERS, MODEL, 2 * INNER, scale=lambda model: model**-0.5),
    "down": _weights(LAYERS, INNER, MODEL, scale=lambda inner: inner**-0.5),
}


def _mlp(x, up, down):
    gate, value = np.split(_rms_normed(x) @ up, 2, -1)
    return (gate * _sigmoid(gate) * value) @ down


@kf.op(**_MLP_INPUTS)
def mlp_stack(x, up, down):
    for layer in range(len(up)):
        x = x + _mlp(x, up[layer], down[layer])
    return x


@kf.op(
    **_MLP_INPUTS,
    qkv=_weights(LAYERS, MODEL, 3 * MODEL, scale=lambda model: model**-0.5),
    mix=_weights(LAYERS, MODEL, MODEL, scale=lambda model: model**-0.5),
)
def transformer_stack(x, up, down, qkv, mix):
    for layer in range(len(up)):
        q, k, v = (
            np.split(each, x.shape[1] // HEAD, 1) for each in np.split(_rms_normed(x) @ qkv[layer], 3, 1)
        )
        heads = [self_attention(*head, causal=True) for head in zip(q, k, v, strict=True)]
        x = x + np.concatenate(heads, 1) @ mix[layer]
        x = x + _mlp(x, up[layer], down[layer])
    return x


@kf.op(x=kf.Tensor(TOKENS, 2 * HALF), start=kf.Choice(0, 7, 1000))
def rotary_as_complex(x, start):
    half = x.shape[1] // 2
    angles = (start + np.arange(len(x)))[:, None] * 10_000.0 ** (-np.arange(half) / half)
    turned = (x[:, 0::2] + 1j * x[:, 1::2]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)
