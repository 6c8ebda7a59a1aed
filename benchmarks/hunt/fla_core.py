"""The Triton kernels of fla-core, as it ships, forward and backward. Without a GPU they run in the simulator.

pip install fla-core
kernfuzz run benchmarks/hunt/fla_core.py --corpus benchmarks/hunt/corpus

This file is not named fla.py, which would hide the package.
"""

import importlib

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

# Every size but the batch and the length is a constexpr there, so each combination is compiled anew.
BATCH, TOKENS, HEADS = kf.Dim("batch", 1, 2), kf.Dim("tokens", 1, 70), kf.Dim.of("heads", 2)
DEPTH, WIDTH = kf.Dim.of("depth", 20), kf.Dim.of("width", 12)
FEW_TOKENS = {"tokens": kf.Dim("tokens", 1, 20)}  # enough for a kernel that takes one at a time
# The chunked kernels leave `tl.dot` at its default, which rounds float32 operands to tf32.
CHUNKED = kf.Precision(matmul="tf32")
CHUNK, L2_EPSILON = 64, 1e-6


def fla(op, *grads, dtypes=("float32", "bfloat16"), **options):
    return kf.target(op, backend="torch", dtypes=dtypes, grads=grads, requires=["cuda", "fla"], **options)


def function(module, name):
    return getattr(importlib.import_module(f"fla.{module}"), name)


def activations(*shape, dtype=None):
    return kf.Tensor(*shape, dtype=dtype, low=-4, high=4)


def log_gates(*shape):
    return kf.Tensor(*shape, low=-2, high=0)


PER_HEAD = (BATCH, TOKENS, HEADS)
ATTENTION = {
    "q": activations(*PER_HEAD, DEPTH),
    "k": activations(*PER_HEAD, DEPTH),
    "v": activations(*PER_HEAD, WIDTH),
    "h": activations(BATCH, HEADS, DEPTH, WIDTH, dtype="float32"),
}
BETA = kf.Tensor(*PER_HEAD, low=0, high=1)


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + L2_EPSILON)


def linear_attention(q, k, v, h, decays=None, beta=None):
    """The outputs and the last state. With `beta`, a token writes only what the state lacks of its value."""
    outputs = []
    for t in range(q.shape[1]):
        if decays is not None:
            h = h * decays[:, t, :, :, None]
        written = v[:, t, :, None]
        if beta is not None:
            written = beta[:, t, :, None, None] * (written - k[:, t, :, None] @ h)
        h = h + k[:, t, :, :, None] @ written
        outputs.append((q[:, t, :, None] @ h)[:, :, 0])
    return np.stack(outputs, 1) / np.sqrt(q.shape[-1]), h


@kf.op(**ATTENTION, g=log_gates(*PER_HEAD, DEPTH))
def gla(q, k, v, h, g):
    return linear_attention(q, k, v, h, np.exp(g))


@fla(gla, "q", "k", "v", "h", "g", precision=CHUNKED)
def fla_chunk_gla(q, k, v, h, g):
    return function("ops.gla", "chunk_gla")(q, k, v, g, initial_state=h, output_final_state=True)


@fla(gla, "q", "k", "v", "h", "g", dims=FEW_TOKENS)
def fla_recurrent_gla(q, k, v, h, g):
    return function("ops.gla", "fused_recurrent_gla")(q, k, v, g, initial_state=h, output_final_state=True)


@kf.op(**ATTENTION, g=log_gates(*PER_HEAD))
def simple_gla(q, k, v, h, g):
    return linear_attention(q, k, v, h, np.exp(g)[..., None])


@fla(simple_gla, "q", "k", "v", "h", "g", precision=CHUNKED)
def fla_chunk_simple_gla(q, k, v, h, g):
    chunked = function("ops.simple_gla", "chunk_simple_gla")
    return chunked(q, k, v, g, initial_state=h, output_final_state=True)


@kf.op(**ATTENTION, beta=BETA)
def delta_rule(q, k, v, h, beta):
    """Queries and keys are normalised, so no step makes the old state larger."""
    return linear_attention(unit(q), unit(k), v, h, beta=beta)


NORMALISING = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@fla(delta_rule, "q", "k", "v", "h", "beta", dtypes=["bfloat16"])  # it asserts against float32
def fla_chunk_delta_rule(q, k, v, h, beta):
    return function("ops.delta_rule", "chunk_delta_rule")(q, k, v, beta, initial_state=h, **NORMALISING)


@fla(delta_rule, "q", "k", "v", "h", "beta", dims=FEW_TOKENS, inputs={"h": kf.Input(contiguous=True)})
def fla_recurrent_delta_rule(q, k, v, h, beta):
    recurrent = function("ops.delta_rule", "fused_recurrent_delta_rule")
    return recurrent(q, k, v, beta, initial_state=h, **NORMALISING)


@kf.op(**ATTENTION, g=log_gates(*PER_HEAD), beta=BETA)
def gated_delta_rule(q, k, v, h, g, beta):
    return linear_attention(unit(q), unit(k), v, h, np.exp(g)[..., None], beta)


@fla(gated_delta_rule, "q", "k", "v", "h", "g", "beta", precision=CHUNKED)
def fla_chunk_gated_delta_rule(q, k, v, h, g, beta):
    chunked = function("ops.gated_delta_rule", "chunk_gated_delta_rule")
    return chunked(q, k, v, g, beta, initial_state=h, **NORMALISING)


@fla(delta_rule, "h", dtypes=["float32"], dims=FEW_TOKENS)
def faulty_fla_strided_state(q, k, v, h, beta):
    return fla_recurrent_delta_rule(q, k, v, h, beta)


CHANNELS = kf.Dim.of("channels", 1, 33)
SEQUENCE = (BATCH, TOKENS, CHANNELS)


@kf.op(x=activations(*SEQUENCE), g=log_gates(*SEQUENCE), h=activations(BATCH, CHANNELS))
def hgrn(x, g, h):
    decays, outputs = np.exp(g), []
    for t in range(x.shape[1]):
        h = h * decays[:, t] + x[:, t]
        outputs.append(h)
    return np.stack(outputs, 1), h


@fla(hgrn, "x", "g", "h", dims={"tokens": kf.Dim("tokens", 1, 140)})  # a chunk has 128 tokens
def fla_chunk_hgrn(x, g, h):
    return function("ops.hgrn", "chunk_hgrn")(x, g, h, True)


@fla(hgrn, "x", "g", "h", dims=FEW_TOKENS)
def fla_recurrent_hgrn(x, g, h):
    return function("ops.hgrn", "fused_recurrent_hgrn")(x, g, h, True)


@kf.op(x=kf.Tensor(*SEQUENCE))
def token_shift(x):
    return np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] - x


@fla(token_shift, "x")
def fla_token_shift(x):
    return function("modules.token_shift", "token_shift")(x)


@kf.op(
    x=kf.Tensor(*SEQUENCE), weight=kf.Tensor(CHANNELS, kf.Dim.of("window", 3, 4)), bias=kf.Tensor(CHANNELS)
)
def causal_conv1d(x, weight, bias):
    tokens, window = x.shape[1], weight.shape[1]
    padded = np.pad(x, [(0, 0), (window - 1, 0), (0, 0)])
    return ops.silu(sum(padded[:, tap : tap + tokens] * weight[:, tap] for tap in range(window)) + bias)


@fla(causal_conv1d, "x", "weight", "bias")
def fla_causal_conv1d(x, weight, bias):
    return function("modules.causal_conv1d", "causal_conv1d")(x, weight, bias, activation="silu")[0]


# The norms have one kernel for rows of up to 512 elements, and another for longer ones.
ROWS, COLS = kf.Dim("rows", 1, 70), kf.Dim.of("cols", 1, 33, 513)
MATRIX = kf.Tensor(ROWS, COLS)


@kf.op(x=MATRIX)
def l2_norm(x):
    return unit(x)


@fla(l2_norm, "x")
def fla_l2_norm(x):
    return function("modules.norm.l2norm", "l2norm")(x, L2_EPSILON)


@fla(ops.layer_norm, "x", "weight", "bias", dims={"rows": ROWS, "cols": COLS})
def fla_layer_norm(x, weight, bias):
    return function("modules.norm.layernorm", "layer_norm")(x, weight, bias, eps=EPSILON)


@kf.op(x=MATRIX, gate=MATRIX, weight=kf.Tensor(COLS))
def gated_rms_norm(x, gate, weight):
    return ops.rms_norm(x, weight) * ops.silu(gate)


@fla(gated_rms_norm, "x", "gate", "weight")
def fla_gated_rms_norm(x, gate, weight):
    return function("modules.norm.fused_norm_gate", "rms_norm_gated")(x, gate, weight, None, eps=EPSILON)
