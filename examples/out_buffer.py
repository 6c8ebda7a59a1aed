"""A kernel with `out=`. The buffer arrives poisoned and between guard bands, and is no part of the op."""

import numpy as np
import torch

import kernfuzz as kf

ROWS, HALF = kf.Dim("rows", 0, 64), kf.Dim("half", 1, 1024)
VECTOR = 8


@kf.op(x=kf.Tensor(ROWS, 2 * HALF))
def silu_and_mul(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def gate_into(out, x, columns):
    if x.shape[-1] % 2:
        raise ValueError("x must hold two halves")
    gate, up = x.float().tensor_split(2, -1)
    out[:, :columns] = (torch.nn.functional.silu(gate) * up)[:, :columns]


OPTIONS = {
    "backend": "torch",
    "dtypes": ["float32", "bfloat16"],
    "buffers": {"out": kf.Out(ROWS, HALF)},
    "examples": [
        kf.Example(inputs={"x": [[-100.0, 0.0, 2.0, 3.0]]}, dims={"half": 2}, repeats=3),
        kf.Example(inputs={"x": [[1.0, 2.0, 3.0]]}, raises=ValueError),
    ],
}


@kf.target(silu_and_mul, **OPTIONS)
def gated_into_out(x, out):
    gate_into(out, x, out.shape[1])


@kf.target(silu_and_mul, **OPTIONS)
def faulty_gated_into_out(x, out):
    """Once a row holds a whole vector, it stores only whole vectors."""
    half = out.shape[1]
    gate_into(out, x, half // VECTOR * VECTOR or half)
