"""The Triton kernels of liger-kernel as it ships, forward and backward. With no GPU, they are simulated.

kernfuzz run benchmarks/hunt/liger.py
"""

import importlib

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

# liger is not meant for an empty batch. Each power of two of a row's length is one more compilation.
ROWS, COLS = kf.Dim("rows", 1, 33), kf.Dim("cols", 1, 1100)
MATRIX, ROW, SIZES = kf.Tensor(ROWS, COLS), kf.Tensor(COLS), {"rows": ROWS, "cols": COLS}
IGNORED = -100


def liger(op, *grads, dims=SIZES, dtypes=("float32", "bfloat16"), **options):
    needs = ["cuda", "liger_kernel"]
    return kf.target(op, backend="torch", dtypes=dtypes, grads=grads, dims=dims, requires=needs, **options)


def function(module, name):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


@liger(ops.softmax, "x")
def liger_softmax(x):
    return function("softmax", "Softmax")(x)


@liger(ops.rms_norm, "x", "weight", mutates="grad_out")  # `in_place` is its default
def liger_rms_norm(x, weight):
    return function("rms_norm", "RMSNorm")(x, weight, EPSILON)


@liger(ops.layer_norm, "x", "weight", "bias")
def liger_layer_norm(x, weight, bias):
    return function("layer_norm", "LayerNorm")(x, weight, bias, EPSILON)


GROUPS, GROUP_SIZE = kf.Dim("groups", 1, 3), kf.Dim.of("group_size", 1, 3)
CHANNELS = kf.Tensor(GROUPS * GROUP_SIZE)


@kf.op(
    x=kf.Tensor(kf.Dim("batch", 1, 4), GROUPS * GROUP_SIZE, kf.Dim.of("length", 1, 8, 17)),
    weight=CHANNELS,
    bias=CHANNELS,
    groups=GROUPS,
)
def one_pass_group_norm(x, weight, bias, groups):
    """With the kernel's variance, whose lost digits are known: see `faulty_liger_group_norm`."""
    grouped = x.reshape(len(x), groups, -1)
    mean = grouped.mean(-1, keepdims=True)
    variance = (grouped * grouped).mean(-1, keepdims=True) - mean * mean
    return ((grouped - mean) / np.sqrt(variance + EPSILON)).reshape(x.shape) * weight[:, None] + bias[:, None]


@liger(one_pass_group_norm, "x", "weight", "bias", dims={}, dtypes=["float32"])
def liger_group_norm(x, weight, bias, groups):
    return function("group_norm", "GroupNorm")(x, weight, bias, x.shape[1], groups, EPSILON)


# Its backward pass sums in 16 bits, which is known too: see `faulty_liger_group_norm_sums`.
NARROW_SUMS = {"dtypes": ["bfloat16"], "precision": kf.Precision(accumulate="bfloat16")}


@liger(one_pass_group_norm, "x", "weight", "bias", dims={}, **NARROW_SUMS)
def liger_group_norm_bfloat16(x, weight, bias, groups):
    return liger_group_norm(x, weight, bias, groups)


# The backward passes of these two write the gradients into the inputs.
@liger(ops.swiglu, "gate", "up", mutates=["gate", "up"])
def liger_swiglu(gate, up):
    return function("swiglu", "SiLUMul")(gate, up)


@liger(ops.geglu, "gate", "up", mutates=["gate", "up"])
def liger_geglu(gate, up):
    return function("geglu", "GELUMul")(gate, up)


@kf.op(
    logits=MATRIX,
    labels=kf.Indices(ROWS, below=COLS, sentinel=IGNORED),
    smoothing=kf.Choice(0.0, 0.125),
    cap=kf.Choice(None, 30.0),
)
def cross_entropy(logits, labels, smoothing, cap):
    """The loss of each row. `smoothing` is the share of the label that is spread over all classes."""
    logits = logits if cap is None else cap * np.tanh(logits / cap)
    loss = ops.cross_entropy(logits, labels)
    if not smoothing:
        return loss
    return (1 - smoothing) * loss - smoothing * np.where(
        labels == IGNORED, 0, ops.log_softmax(logits).mean(-1)
    )


# It keeps the gradient in the logits. Strided ones are `faulty_liger_cross_entropy`.
@liger(cross_entropy, "logits", mutates="logits", inputs={"logits": kf.Input(contiguous=True)})
def liger_cross_entropy(logits, labels, smoothing, cap):
    return function("cross_entropy", "CrossEntropy")(
        logits, labels, None, IGNORED, 0.0, smoothing, "none", cap
    )[0]


HIDDEN, CLASSES = kf.Dim("hidden", 1, 40), kf.Dim("classes", 1, 300)


@kf.op(
    x=kf.Tensor(ROWS, HIDDEN, low=-4, high=4),
    weight=kf.Tensor(
        CLASSES, HIDDEN, low=-1, high=1
    ),  # larger ones saturate the softmax, and little is judged
    labels=kf.Indices(ROWS, below=CLASSES, sentinel=IGNORED),
)
def linear_cross_entropy(x, weight, labels):
    return ops.cross_entropy(x @ weight.T, labels).sum()


@liger(linear_cross_entropy, "x", "weight", dims={})
def liger_linear_cross_entropy(x, weight, labels):
    fused = function("fused_linear_cross_entropy", "FusedLinearCrossEntropy")
    return fused(x, weight, labels, None, None, IGNORED, 0.0, 0.0, "sum")[0]


BATCH, LENGTH, HALF = kf.Dim("batch", 1, 3), kf.Dim("length", 1, 9), kf.Dim("half", 1, 20)
TABLE = kf.Tensor(LENGTH, HALF, low=-1, high=1)


@kf.op(
    q=kf.Tensor(BATCH, kf.Dim("heads", 1, 4), LENGTH, 2 * HALF),
    k=kf.Tensor(BATCH, kf.Dim("kv_heads", 1, 2), LENGTH, 2 * HALF),
    cos=TABLE,
    sin=TABLE,
)
def rotary_pair(q, k, cos, sin):
    return ops.rotary(q, cos, sin), ops.rotary(k, cos, sin)


@liger(rotary_pair, "q", "k", dims={}, mutates=["q", "k", "grad_out"])  # it rotates in place where it can
def liger_rotary(q, k, cos, sin):
    return function("rope", "Rope")(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))


@kf.op(x=MATRIX)
def relu_squared(x):
    return np.maximum(x, 0) ** 2


@liger(relu_squared, "x")
def liger_relu_squared(x):
    return function("relu_squared", "ReLUSquared")(x)


@kf.op(x=MATRIX, residual=MATRIX, weight=ROW)
def add_rms_norm(x, residual, weight):
    return ops.rms_norm(x + residual, weight), x + residual


@liger(add_rms_norm, "x", "residual", "weight")
def liger_add_rms_norm(x, residual, weight):
    return function("fused_add_rms_norm", "FusedAddRMSNorm")(x, residual, weight, EPSILON)


@kf.op(x=MATRIX, alpha=kf.Tensor(1), gamma=ROW, beta=ROW)
def dynamic_tanh(x, alpha, gamma, beta):
    return np.tanh(alpha * x) * gamma + beta


@liger(dynamic_tanh, "x", "alpha", "gamma", "beta")
def liger_dynamic_tanh(x, alpha, gamma, beta):
    return function("dyt", "DyT")(x, alpha, gamma, beta)


@kf.op(x=MATRIX, weight=kf.Tensor(3), bias=kf.Tensor(1))
def poly_norm(x, weight, bias):
    return sum(weight[index] * ops.rms_norm(x ** (3 - index), 1.0) for index in range(3)) + bias


@liger(poly_norm, "x", "weight", "bias", mutates="grad_out")  # `in_place` is its default
def liger_poly_norm(x, weight, bias):
    return function("poly_norm", "PolyNorm")(x, weight, bias[0], EPSILON)


@kf.op(x=MATRIX)
def sparsemax(x):
    x = x - x.max(-1, keepdims=True)  # as the kernel does, which costs small values some digits
    ranked = -np.sort(-x, axis=-1)
    threshold = ((ranked.cumsum(-1) - 1) / np.arange(1, x.shape[-1] + 1)).max(-1, keepdims=True)
    return np.maximum(x - threshold, 0)


@liger(sparsemax, "x")
def liger_sparsemax(x):
    return function("sparsemax", "Sparsemax")(x, -1)


PROBABILITIES, LOGS = kf.Tensor(ROWS, COLS, low=0, high=1), kf.Tensor(ROWS, COLS, low=-30, high=0)


@kf.op(p=PROBABILITIES, q=PROBABILITIES)
def total_variation(p, q):
    return abs(p - q).sum() / 2


@liger(total_variation, "p")
def liger_total_variation(p, q):
    return function("tvd", "TVDLoss")(p, q, None, "sum")


@kf.op(log_q=LOGS, log_p=LOGS)
def kl_divergence(log_q, log_p):
    return (np.exp(log_p) * (log_p - log_q)).sum()


@liger(kl_divergence, "log_q")
def liger_kl_divergence(log_q, log_p):
    return function("kl_div", "KLDivLoss")(log_q, log_p, "sum", True)


@kf.op(log_q=LOGS, log_p=LOGS)
def jensen_shannon(log_q, log_p):
    """The mean over the rows."""
    p, q = np.exp(log_p), np.exp(log_q)
    log_mean = np.log((p + q) / 2)
    return (p * (log_p - log_mean) + q * (log_q - log_mean)).sum() / (2 * len(p))


@liger(jensen_shannon, "log_q")
def liger_jensen_shannon(log_q, log_p):
    return function("jsd", "JSD")(log_q, log_p)
