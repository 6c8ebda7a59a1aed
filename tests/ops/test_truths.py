"""Each ready-made truth, and its derivative, is what torch computes in float64."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz.declare.target import DECLARED
from kernfuzz_targets import ops, stock_torch

torch = pytest.importorskip("torch")
TARGETS = {target.name: target for target in getattr(stock_torch, DECLARED)}

MATRIX, OFFSETS = (3, 7), np.array([0, 2, 2, 3, 7])
ROTARY = {"x": (2, 3, 5, 8), "cos": (5, 4), "sin": (5, 4)}
SEGMENTS = {"x": (7, 3), "offsets": OFFSETS}
POOLING = [
    {"x": (2, 3, 6, 7), "window": 3, "stride": 2, "padding": 1},
    {"x": (1, 2, 4, 5), "window": 2, "stride": 1, "padding": 0},
]
STEPS = [{"stride": 1, "padding": 0, "dilation": 1}, {"stride": 2, "padding": 2, "dilation": 2}]
BAGS = {"weight": (5, 3), "ids": np.array([0, 4, 4, 1, 0, 0, 2]), "offsets": OFFSETS}


def masked(**inputs):
    return [inputs | {"causal": causal} for causal in (False, True)]


# A tuple stands for normals of that shape. An op that is not listed takes one matrix for each input.
INPUTS = {
    "matmul": [{"a": (3, 5), "b": (5, 2)}],
    "batched_matmul": [{"a": (2, 3, 5), "b": (2, 5, 4)}],
    "cross_entropy": [{"logits": MATRIX, "labels": np.array([6, -100, 0])}],
    "layer_norm": [{"x": MATRIX, "weight": (7,), "bias": (7,)}],
    "rms_norm": [{"x": MATRIX, "weight": (7,)}],
    "group_norm": [{"x": (2, 6, 2, 3), "weight": (6,), "bias": (6,), "groups": 2}],
    "attention": masked(q=(2, 6, 5, 4), k=(2, 2, 5, 4), v=(2, 2, 5, 4)),
    "cross_attention": masked(q=(2, 6, 3, 4), k=(2, 2, 5, 4), v=(2, 2, 5, 4)),
    "varlen_attention": masked(q=(7, 6, 4), k=(7, 2, 4), v=(7, 2, 4), offsets=OFFSETS),
    "rotary": [ROTARY],
    "rotary_interleaved": [ROTARY],
    "embedding": [{"weight": (5, 3), "ids": BAGS["ids"]}],
    "embedding_bag": [BAGS | {"mode": mode, "scale_grad_by_freq": False} for mode in ("sum", "mean")],
    "gather": [{"x": MATRIX, "index": np.array([[0, 0], [6, 1], [3, 3]])}],
    "scatter_add": [{"table": (5, 3), "rows": BAGS["ids"], "updates": (7, 3)}],
    "segment_sum": [SEGMENTS],
    "segment_mean": [SEGMENTS],
    "segment_max": [SEGMENTS],
    "top_k": [{"x": MATRIX, "k": 3}],
    "max_pool2d": POOLING,
    "avg_pool2d": POOLING,
    "conv1d": [{"x": (2, 4, 9), "weight": (6, 2, 3), "bias": (6,), "groups": 2} | step for step in STEPS],
    "conv2d": [
        {"x": (2, 4, 6, 7), "weight": (6, 2, 3, 2), "bias": (6,), "groups": 2} | step for step in STEPS
    ],
}


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-12, strict=True)


def true_gradients(op, evaluation, inputs, grad_out):
    if op.declared_vjp:
        return op.declared_vjp(inputs, grad_out=grad_out)
    gradients = evaluation.gradients({next(iter(evaluation.outputs)): grad_out})
    return {name: expected.value for name, expected in gradients.items()}


@pytest.mark.parametrize("name", ops.__all__)
def test_the_truth_and_its_gradients_are_torchs_in_float64(name):
    op, generator = getattr(ops, name), np.random.default_rng(0)
    kernel = TARGETS[f"torch_{name}"].kernel.function
    kernel = getattr(kernel, "__wrapped__", kernel)
    for given in INPUTS.get(name, [dict.fromkeys(op.inputs, MATRIX)]):
        floats = {key: generator.normal(size=shape) for key, shape in given.items() if type(shape) is tuple}
        inputs = given | floats
        tensors = {
            key: torch.tensor(x, requires_grad=key in floats) if isinstance(x, np.ndarray) else x
            for key, x in inputs.items()
        }
        plain, results = op(**inputs), kernel(**tensors)
        plain, results = (plain, results) if isinstance(plain, tuple) else ((plain,), (results,))
        evaluation = oracles.evaluate(op, inputs, dtype="float64", wrt=floats)
        for bare, followed, result in zip(plain, evaluation.outputs.values(), results, strict=True):
            assert_same(bare, result)
            assert_same(followed.value, result)
        grad_out = generator.normal(size=plain[0].shape)
        results[0].backward(torch.tensor(grad_out))
        gradients = true_gradients(op, evaluation, inputs, grad_out)
        for key in floats:
            assert_same(gradients[key], tensors[key].grad)


def test_scaling_by_frequency_is_what_torchs_plain_embedding_does():
    weight, ids = torch.zeros(5, 3, dtype=torch.float64, requires_grad=True), torch.tensor(BAGS["ids"])
    grad_out = np.random.default_rng(0).normal(size=(4, 3))
    rows = torch.nn.functional.embedding(ids, weight, scale_grad_by_freq=True)
    torch.segment_reduce(rows, "sum", offsets=torch.tensor(OFFSETS)).backward(torch.tensor(grad_out))
    inputs = BAGS | {"weight": np.zeros((5, 3)), "mode": "sum", "scale_grad_by_freq": True}
    assert_same(ops.embedding_bag.declared_vjp(inputs, grad_out=grad_out)["weight"], weight.grad)
