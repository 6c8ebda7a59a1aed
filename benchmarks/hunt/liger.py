"""Triton kernels of the liger-kernel package, against the ready-made ops.

pip install --no-deps liger-kernel; kernfuzz run benchmarks/hunt/liger.py
"""

import importlib
import os

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

# The interpreter runs one program at a time, and liger is not meant for an empty batch.
FEW_ROWS = {"rows": kf.Dim("rows", 1, 9)}


def liger(op, *grads, dims=FEW_ROWS, **options):
    dtypes, needs = ["float32", "float16"], ["triton", "liger_kernel"]
    return kf.target(op, backend="torch", dtypes=dtypes, grads=grads, dims=dims, requires=needs, **options)


def function(module, name):
    import triton.language as tl

    module = importlib.import_module(f"liger_kernel.ops.{module}")
    if os.environ.get("TRITON_INTERPRET") == "1":  # the interpreter has no libdevice
        module.rsqrt = lambda x: tl.rsqrt(x)
    return getattr(module, f"Liger{name}Function").apply


@liger(ops.softmax, "x")
def liger_softmax(x):
    return function("softmax", "Softmax")(x)


@liger(ops.rms_norm, "x", "weight", mutates=["grad_out"])
def liger_rms_norm(x, weight):
    return function("rms_norm", "RMSNorm")(x, weight, EPSILON)


@liger(ops.layer_norm, "x", "weight", "bias")
def liger_layer_norm(x, weight, bias):
    return function("layer_norm", "LayerNorm")(x, weight, bias, EPSILON)


FEW_GROUPS = {name: kf.Dim(name, 1, 4) for name in ("batch", "groups", "group_size")}


@liger(ops.group_norm, "x", "weight", "bias", dims=FEW_GROUPS)
def liger_group_norm(x, weight, bias, groups):
    return function("group_norm", "GroupNorm")(x, weight, bias, x.shape[1], groups, EPSILON)


@liger(ops.swiglu, "gate", "up")
def liger_swiglu(gate, up):
    return function("swiglu", "SiLUMul")(gate.clone(), up.clone())  # the backward pass writes to both


@liger(ops.cross_entropy, "logits", mutates=["logits"])  # it keeps the gradient there
def liger_cross_entropy(logits, labels):
    return function("cross_entropy", "CrossEntropy")(logits, labels, None, -100, 0.0, 0.0, "none")[0]


@liger(ops.rotary, "x", dims={"length": kf.Dim("length", 1, 9)}, mutates=["grad_out"])
def liger_rotary(x, cos, sin):
    return function("rope", "Rope")(x.clone(), x.clone(), cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))[0]
