"""Triton kernels of the liger-kernel package, against the ready-made ops and a few more.

kernfuzz run benchmarks/hunt/liger.py
"""

import importlib

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

# The interpreter runs one program at a time, and liger is not meant for an empty batch.
ROWS, COLS = kf.Dim("rows", 1, 9), kf.Dim("cols", 1, 8192)
FEW_ROWS, MATRIX, ROW = {"rows": ROWS}, kf.Tensor(ROWS, COLS), kf.Tensor(COLS)


def liger(op, *grads, dims=FEW_ROWS, **options):
    dtypes, needs = ["float32", "float16"], ["triton", "liger_kernel"]
    return kf.target(op, backend="torch", dtypes=dtypes, grads=grads, dims=dims, requires=needs, **options)


def function(module, name):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


@liger(ops.softmax, "x")
def liger_softmax(x):
    return function("softmax", "Softmax")(x)


@liger(ops.rms_norm, "x", "weight", mutates=["grad_out"])
def liger_rms_norm(x, weight):
    return function("rms_norm", "RMSNorm")(x, weight, EPSILON)


@liger(ops.layer_norm, "x", "weight", "bias")
def liger_layer_norm(x, weight, bias):
    return function("layer_norm", "LayerNorm")(x, weight, bias, EPSILON)


@liger(ops.swiglu, "gate", "up")
def liger_swiglu(gate, up):
    return function("swiglu", "SiLUMul")(gate.clone(), up.clone())  # the backward pass writes to both


@liger(ops.cross_entropy, "logits", mutates=["logits"], contiguous=True)
def liger_cross_entropy(logits, labels):
    return function("cross_entropy", "CrossEntropy")(logits, labels, None, -100, 0.0, 0.0, "none")[0]


@liger(ops.rotary, "x", dims={"length": kf.Dim("length", 1, 9)}, mutates=["grad_out"])
def liger_rotary(x, cos, sin):
    return function("rope", "Rope")(x.clone(), x.clone(), cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))[0]


@liger(ops.geglu, "gate", "up")
def liger_geglu(gate, up):
    return function("geglu", "GELUMul")(gate.clone(), up.clone())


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


@liger(dynamic_tanh)  # its backward pass asks a GPU for its size
def liger_dynamic_tanh(x, alpha, gamma, beta):
    return function("dyt", "DyT")(x, alpha, gamma, beta)


@kf.op(x=MATRIX, weight=kf.Tensor(3), bias=kf.Tensor(1))
def poly_norm(x, weight, bias):
    return sum(weight[index] * ops.rms_norm(x ** (3 - index), 1.0) for index in range(3)) + bias


@liger(poly_norm, "x", "weight", "bias")
def liger_poly_norm(x, weight, bias):
    return function("poly_norm", "PolyNorm")(x, weight, bias[0], EPSILON, False)


@kf.op(x=MATRIX)
def sparsemax(x):
    x = x - x.max(-1, keepdims=True)  # as the kernel does, which costs small values some digits
    ranked = -np.sort(-x, axis=-1)
    threshold = ((ranked.cumsum(-1) - 1) / np.arange(1, x.shape[-1] + 1)).max(-1, keepdims=True)
    return np.maximum(x - threshold, 0)


@liger(sparsemax)
def liger_sparsemax(x):
    return function("sparsemax", "Sparsemax")(x, -1)


PROBABILITIES = kf.Tensor(ROWS, COLS, low=0, high=1)


@kf.op(p=PROBABILITIES, q=PROBABILITIES)
def total_variation(p, q):
    return abs(p - q).sum() / 2


@liger(total_variation, "p")
def liger_total_variation(p, q):
    return function("tvd", "TVDLoss")(p, q, None, "sum")


@kf.op(log_q=kf.Tensor(ROWS, COLS, low=-30, high=0), log_p=kf.Tensor(ROWS, COLS, low=-30, high=0))
def kl_divergence(log_q, log_p):
    return (np.exp(log_p) * (log_p - log_q)).sum()


@liger(kl_divergence, "log_q")
def liger_kl_divergence(log_q, log_p):
    return function("kl_div", "KLDivLoss")(log_q, log_p, "sum", True)
