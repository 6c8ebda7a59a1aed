"""Elementwise activations, and the gated units made of them."""

import kernfuzz as kf
from kernfuzz_oracles.truths import activations as truths
from kernfuzz_targets.ops.normalization import MATRIX

_elementwise, _gated = kf.op(x=MATRIX), kf.op(gate=MATRIX, up=MATRIX)

relu = _elementwise(truths.relu)
leaky_relu = _elementwise(truths.leaky_relu)
elu = _elementwise(truths.elu)
sigmoid = _elementwise(truths.sigmoid)
tanh = _elementwise(truths.tanh)
softplus = _elementwise(truths.softplus)
silu = _elementwise(truths.silu)
gelu = _elementwise(truths.gelu)
gelu_tanh = _elementwise(truths.gelu_tanh)
swiglu = _gated(truths.swiglu)
geglu = _gated(truths.geglu)
