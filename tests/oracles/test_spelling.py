"""Properties of random truths: the verdict does not depend on their spelling, nor on what was worked out."""

import math

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.comparison import is_close
from kernfuzz_oracles.expected import budget_of


def written(a, b):
    out = np.zeros((6, 6))
    out[:] = a
    out += b
    return out


def softmax(a, top):
    e = np.exp(a - top)
    return e / e.sum(-1, keepdims=True)


# Each step in several spellings.
STEPS = [
    [lambda a, b: a + b, np.add, written],
    [lambda a, b: a - b, lambda a, b: a.T.T - b[:]],
    [lambda a, b: a * b, lambda a, b: a.reshape(-1).reshape(6, 6) * b.copy()],
    [lambda a, b: a * a, lambda a, b: a**2, lambda a, b: np.square(a)],
    [lambda a, b: a @ b.T, lambda a, b: np.dot(a, np.transpose(b)), lambda a, b: a @ b.swapaxes(0, 1)],
    [lambda a, b: a / np.sqrt(b * b + 0.1), lambda a, b: a / (b**2 + 0.1) ** 0.5],
    [lambda a, b: a - a.mean(1, keepdims=True), lambda a, b: a - np.mean(a, -1)[:, None]],
    [lambda a, b: softmax(a, a.max(1)[:, None]), lambda a, b: softmax(a, np.amax(a, -1, keepdims=True))],
    [lambda a, b: a * (math.floor(6 * 0.9) / 7), lambda a, b: a * (int(6 * 0.9) / 7)],
    [lambda a, b: a * np.floor(4096 * 0.9), lambda a, b: a * float(int(4096 * 0.9))],
    [lambda a, b: np.maximum(a, 0), lambda a, b: a.clip(0, None)],
    [lambda a, b: np.where(a > b, a, 0.0), lambda a, b: np.where(np.greater(a, b), a, 0)],
    [lambda a, b: 1 / (1 + np.exp(-a)), lambda a, b: 1.0 / (1.0 + np.exp(np.negative(a)))],
    [lambda a, b: np.tril(a), lambda a, b: np.tril(a.copy())],
]


def program(seed, respelled):
    """Respelled, it also computes each subexpression again wherever it is used, and has a dead end."""
    random, spelling = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    steps = [
        (random.integers(len(STEPS)), random.integers(count + 2)) for count in range(random.integers(1, 6))
    ]

    def truth(x, y):
        named = {0: x, 1: y}

        def result(index):
            if index > 1 and (respelled or index not in named):
                kind, other = steps[index - 2]
                step = STEPS[kind][spelling.integers(len(STEPS[kind])) if respelled else 0]
                named[index] = step(result(index - 1), result(other))
            return named[index]

        if respelled:
            (x @ y.T * 0.3).sum()
        return result(len(steps) + 1)

    return truth


def results(seed, respelled=False):
    random = np.random.default_rng(seed)
    dtype = str(random.choice(["float32", "bfloat16", "float16"]))
    values = random.normal(size=(3, 6, 6)) * 2.0 ** random.integers(-3, 4)
    x, y, upstream = oracles.round_to(np.rint(values) if seed % 4 == 0 else values, dtype)
    evaluation = oracles.evaluate(program(seed, respelled), {"x": x, "y": y}, dtype=dtype, wrt=["x", "y"])
    return dtype, evaluation.outputs | evaluation.gradients({"out": upstream})


@pytest.mark.parametrize("batch", range(4))
def test_every_spelling_of_a_truth_has_the_same_budget(batch):
    for seed in range(50 * batch, 50 * batch + 50):
        (_, first), (_, second) = results(seed), results(seed, respelled=True)
        for name, expected in first.items():
            np.testing.assert_array_equal(expected.value, second[name].value, f"{seed} {name}")
            for radius in ("bound", "confirmed"):
                radii = [getattr(budget_of(each), radius) for each in (expected, second[name])]
                np.testing.assert_array_equal(*radii, f"{seed} {name} {radius}")


def test_a_result_that_needs_no_budget_passes_with_it_too():
    verdicts = set()
    for seed in range(200):
        dtype, expectations = results(seed)
        unit = oracles.format_of(dtype).unit_roundoff
        for name, expected in expectations.items():
            for roundings in (0, 1.5, -2.5, 4, -9, 30, 200):
                got = oracles.round_to(expected.value * (1 + roundings * unit), dtype)
                verdict = is_close(got, expected), oracles.compare(got, expected).failed
                assert verdict != (True, True), (seed, name, roundings)
                verdicts.add(verdict)
    assert verdicts == {(True, False), (False, False), (False, True)}


def test_a_result_within_a_few_roundings_takes_no_reading_of_the_graph(expect):
    x = np.random.default_rng(0).normal(size=(32, 256)).astype(np.float32)
    expected = expect(lambda x: softmax(x, x.max(-1, keepdims=True)), x)
    assert is_close(softmax(x, x.max(-1, keepdims=True)), expected)
    assert "radii" not in vars(budget_of(expected).results)


PRODUCTS = {
    "np.outer": lambda a, b: np.outer(a[:, 0], b[0]),
    "a column times a row": lambda a, b: a[:, :1] * b[0],
    "a sum of products": lambda a, b: (a[:, :, None] * b).sum(1),
    "einsum": lambda a, b: np.einsum("i,j->ij", a[:, 0], b[0]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_declared_matmul_format_covers_a_product_however_it_is_spelled(name, expect, passes):
    a, b = np.float32(np.random.default_rng(5).normal(size=(2, 8, 8)))
    got = PRODUCTS[name](*(np.float32(oracles.round_to(x, "bfloat16")) for x in (a, b)))
    declared = expect(PRODUCTS[name], a, b, matmul="bfloat16")
    assert passes(got, declared) and not passes(got * 1.1, declared)
    assert not passes(got, expect(PRODUCTS[name], a, b))


def test_a_declared_matmul_format_leaves_an_elementwise_product_and_a_norm_tight(expect, passes):
    a, b = np.float32(np.random.default_rng(5).normal(size=(2, 8, 8)))
    for truth in (lambda a, b: a * b, lambda a, b: a * b[0], lambda a, b: (a * a).sum(1)):
        assert not passes(truth(a, b) * 1.0001, expect(truth, a, b, matmul="bfloat16"))


def _weights(x, exp=np.exp):
    scores = np.where(np.tri(len(x), dtype=bool), x @ x.T, -np.inf)
    return exp(scores - scores.max(-1, keepdims=True))


SOFTMAXES = {
    "usual": lambda x: (e := _weights(x)) / e.sum(-1, keepdims=True) @ x,
    "reciprocal": lambda x: (e := _weights(x)) * (1 / e.sum(-1))[:, None] @ x,
    "exp2": lambda x: (e := _weights(x, lambda t: np.exp2(t / math.log(2)))) / e.sum(-1, keepdims=True) @ x,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["reciprocal", "exp2"])
def test_a_masked_softmaxs_gradient_has_much_the_same_budget_in_another_spelling(name, dtype):
    x = oracles.round_to(np.random.default_rng(0).normal(size=(12, 8)) / 2, dtype)
    usual, other = (
        oracles.evaluate(truth, {"x": x}, dtype=dtype, wrt=["x"]).gradients({"out": x[::-1]})["x"].radius
        for truth in (SOFTMAXES["usual"], SOFTMAXES[name])
    )
    assert np.array_equal(usual, other) if name == "reciprocal" else 0.5 < np.median(other / usual) < 2
