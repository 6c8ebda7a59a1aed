"""The benchmark's ops. They are its own, so that its figures do not move with the op library."""

import numpy as np

import kernfuzz as kf

ROWS, COLS = kf.Dim("rows", 1, 256), kf.Dim("cols", 1, 4096)
M, K, N = kf.Dim("m", 1, 256), kf.Dim("k", 0, 1024), kf.Dim("n", 1, 256)
COUNT, WIDTH = kf.Dim("count", 0, 2048), kf.Dim("width", 1, 64)
LENGTH, SEGMENTS = kf.Dim("length", 1, 512), kf.Dim("segments", 1, 32)
QUERIES, PAST, DEPTH = kf.Dim("queries", 1, 128), kf.Dim("past", 0, 128), kf.Dim.of("depth", 16, 32)
HEADS, GROUP = kf.Dim("heads", 1, 4), kf.Dim("group", 1, 4)
HEIGHT, HALF = kf.Dim("height", 1, 32), kf.Dim("half", 1, 64)
MATRIX = kf.Tensor(ROWS, COLS)
EPSILON, IGNORED = 1e-5, -100


@kf.op(x=MATRIX)
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _standardized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + EPSILON)


@kf.op(x=MATRIX, weight=kf.Tensor(COLS))
def layer_norm(x, weight):
    return _standardized(x) * weight


@kf.op(x=kf.Tensor(kf.Dim("batch", 1, 4), HEADS * GROUP, HEIGHT, WIDTH), groups=HEADS)
def group_norm(x, groups):
    return _standardized(x.reshape(len(x), groups, -1)).reshape(x.shape)


@kf.op(x=MATRIX, eps=kf.Choice(1e-5, 1e-6))
def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@kf.op(x=MATRIX)
def row_sum(x):
    return x.sum(-1)


@kf.op(x=kf.Tensor(kf.Dim("rows", 1, 2**20), COLS))
def vast_row_sum(x):
    """Its declared sizes pass 2**31 elements."""
    return x.sum(-1)


@kf.op(x=MATRIX)
def running_sum(x):
    return np.cumsum(x, -1)


@kf.op(x=MATRIX)
def differences(x):
    return np.diff(x, append=0)


@kf.op(x=MATRIX, reverse=kf.Choice(False, True), exclusive=kf.Choice(False, True))
def cumsum(x, reverse, exclusive):
    x = x[:, ::-1] if reverse else x
    sums = np.cumsum(np.pad(x, ((0, 0), (1, 0)))[:, :-1] if exclusive else x, -1)
    return sums[:, ::-1] if reverse else sums


@kf.op(x=MATRIX, labels=kf.Indices(ROWS, below=COLS, sentinel=IGNORED), smoothing=kf.Choice(0.0, 0.1))
def cross_entropy(x, labels, smoothing):
    top = x.max(-1)
    lse = top + np.log(np.exp(x - top[:, None]).sum(-1))
    picked = x[np.arange(len(x)), np.maximum(labels, 0)]
    return np.where(labels == IGNORED, 0.0, lse - (1 - smoothing) * picked - smoothing * x.mean(-1))


@kf.op(gate=MATRIX, up=MATRIX)
def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@kf.op(x=MATRIX, k=kf.Choice(1, 2, 8))
def top_values(x, k):
    return np.sort(x, -1)[:, ::-1][:, :k]


@kf.op(a=kf.Tensor(M, K), b=kf.Tensor(K, N))
def matmul(a, b):
    return a @ b


@kf.op(x=kf.Tensor(M, K), weight=kf.Tensor(N, K), bias=kf.Tensor(N), relu=kf.Choice(False, True))
def linear(x, weight, bias, relu):
    y = x @ weight.T + bias
    return np.maximum(y, 0) if relu else y


@kf.op(
    q=kf.Tensor(QUERIES, DEPTH),
    k=kf.Tensor(PAST + QUERIES, DEPTH),
    v=kf.Tensor(PAST + QUERIES, DEPTH),
    causal=kf.Choice(False, True),
    window=kf.Choice(0, 64),
)
def attention(q, k, v, causal, window):
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = ((behind >= 0) | (not causal)) & ((behind < window) | (not window))
    return softmax(np.where(seen, q @ k.T / np.sqrt(q.shape[-1]), -np.inf)) @ v


@kf.op(
    q=kf.Tensor(HEADS * GROUP, QUERIES, DEPTH),
    k=kf.Tensor(HEADS, LENGTH, DEPTH),
    v=kf.Tensor(HEADS, LENGTH, DEPTH),
)
def grouped_attention(q, k, v):
    k, v = (np.repeat(each, len(q) // len(each), 0) for each in (k, v))
    return softmax(q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])) @ v


@kf.op(x=kf.Tensor(LENGTH, 2 * HALF), base=kf.Choice(10_000, 500_000), interleaved=kf.Choice(False, True))
def rotary(x, base, interleaved):
    half = x.shape[1] // 2
    angles = np.arange(len(x))[:, None] * float(base) ** (-np.arange(half) / half)
    a, b = (x[:, 0::2], x[:, 1::2]) if interleaved else (x[:, :half], x[:, half:])
    turned = [a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)]
    return np.stack(turned, -1 if interleaved else 1).reshape(x.shape)


@kf.op(x=kf.Tensor(ROWS, LENGTH), mode=kf.Choice("mean", "max"), stride=kf.Choice(1, 2), pad=kf.Choice(0, 1))
def pool(x, mode, stride, pad):
    """Windows of three. Padding takes no part in a mean or a maximum."""
    kf.assume(x.shape[1] + 2 * pad >= 3)
    places = np.arange(-pad, x.shape[1] + pad - 2, stride)[:, None] + np.arange(3)
    inside = (places >= 0) & (places < x.shape[1])
    windows = x[:, np.clip(places, 0, x.shape[1] - 1)]
    return windows.max(-1) if mode == "max" else np.where(inside, windows, 0.0).sum(-1) / inside.sum(-1)


@kf.op(table=kf.Tensor(ROWS, WIDTH), index=kf.Indices(COUNT, below=ROWS), updates=kf.Tensor(COUNT, WIDTH))
def scatter_add(table, index, updates):
    out = table.copy()
    np.add.at(out, index, updates)
    return out


@kf.op(table=kf.Tensor(ROWS, WIDTH), ids=kf.Indices(COUNT, below=ROWS), padding=kf.Choice(None, 0, -1))
def embedding(table, ids, padding):
    return table[ids]


@embedding.vjp
def _(grad_out, table, ids, padding):
    gradient = np.zeros(table.shape)
    np.add.at(gradient, ids, grad_out)
    if padding is not None:
        gradient[padding] = 0
    return {"table": gradient}


@kf.op(x=kf.Tensor(COUNT, WIDTH), offsets=kf.Offsets(SEGMENTS, COUNT), mode=kf.Choice("sum", "mean", "max"))
def segment_reduce(x, offsets, mode):
    """An empty segment gives zeros."""
    out = np.zeros((len(offsets) - 1, x.shape[1]))
    for segment in np.flatnonzero(np.diff(offsets)):
        out[segment] = getattr(np, mode)(x[offsets[segment] : offsets[segment + 1]], axis=0)
    return out


@kf.op(keys=kf.Indices(COUNT, below=ROWS, dtype="int32"), bins=ROWS)
def histogram(keys, bins):
    return np.bincount(keys, minlength=bins)


@kf.op(experts=kf.Indices(COUNT, below=SEGMENTS), total=SEGMENTS)
def expert_slots(experts, total):
    """For each token, how many before it chose its expert."""
    chose = experts[:, None] == np.arange(total)
    return (np.cumsum(chose, 0) - 1)[chose]
