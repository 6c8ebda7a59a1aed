"""Kernels that group a product otherwise than its truth, on values that cancel in the truth's order only."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.truths.attention import varlen_attention


def bf16(x):
    return oracles.round_to(x, "bfloat16").astype(np.float64)


def test_a_term_that_dwarfs_the_rest_of_a_long_product_may_swallow_them(expect, passes):
    x, y = np.float32([2**26, *[3.9] * 1000, -(2**26)]), np.ones(1002, np.float32)
    expected = expect(lambda x, y: (x[None] + 0.0) @ y[:, None] + 1e6, x, y)
    assert np.cumsum(x)[-1] == 0
    assert passes(1e6, expected) and not passes(1e6 - 2e4, expected)


def test_a_merged_low_rank_weight_may_be_applied_factor_by_factor(expect, passes):
    x, w, a, b = map(bf16, ([[1.13]], [[2.0**-9]], [[3, 1]], [[1], [-3]]))
    expected = expect(lambda x, w, a, b: x @ (w + a @ b), x, w, a, b, dtype="bfloat16")
    apart = x @ w + bf16(x @ a) @ b
    assert abs(apart - expected.value) > abs(expected.value)
    assert passes(apart, expected, "bfloat16") and not passes(apart + 0.5, expected, "bfloat16")


def test_a_product_of_one_term_is_a_scale_that_may_go_in_first(expect, passes):
    a, b, w = map(bf16, ([[3, -1]], [[1], [3]], [[0.0835]]))
    expected = expect(lambda a, b, w: a @ b @ w, a, b, w, dtype="bfloat16")
    assert (got := a @ bf16(b @ w)) != 0
    assert passes(got, expected, "bfloat16") and not passes(got + 0.05, expected, "bfloat16")


@pytest.mark.parametrize("mask", [lambda x: x, np.tril, lambda x: np.where(np.tri(1) > 0, x, 0)])
def test_two_scores_that_cancel_keep_the_roundings_of_a_state(mask, expect):
    q, k, v, g = map(bf16, ([[3, -1]], [[1, 3]], [[1.13, 1.77]], [[1.77, -1.13]]))
    expected = expect(lambda q, k, v, g: mask(q @ k.T) * (g @ v.T), q, k, v, g, dtype="bfloat16")
    assert (got := q @ bf16(k.T @ v) @ g.T) != 0
    assert oracles.compare(oracles.round_to(got, "bfloat16"), expected).allowances == ("unformed scores",)
    assert oracles.compare(oracles.round_to(got + 1, "bfloat16"), expected).failed


@pytest.mark.parametrize(("matmul", "legal"), [("float16", True), ("bfloat16", False)])
def test_an_operand_may_underflow_in_float16_before_its_scale(matmul, legal, expect, passes):
    x, w = np.float32([[1.4 * 2.0**-24] * 2]), np.ones((2, 2), np.float32)
    expected = expect(lambda x, w: (x * 30) @ w, x, w, matmul=matmul)
    assert passes(x.astype(np.float16) @ w * 30, expected) == legal
    assert not passes(expected.value * 5, expected)


def test_a_factor_may_go_into_the_other_operand_and_underflow_there(expect, passes):
    p, x = np.ones((2, 16), np.float32), np.full((16, 2), 22 * 2.0**-24, np.float32)
    expected = expect(lambda p, x: (p / 15) @ x, p, x, matmul="float16")
    assert passes(p @ (x / 15).astype(np.float16), expected) and not passes(expected.value * 5, expected)


def test_a_gate_in_log_space_has_the_roundings_of_its_running_sum():
    def min_gru(gates, new):
        state, share = new[0], 1 / (1 + np.exp(-gates))
        for t in range(len(gates)):
            state = (1 - share[t]) * state + share[t] * new[t]
        return state

    inputs = {"gates": np.full((17, 1), 2, np.float32), "new": np.full((17, 1), 3.1, np.float32)}
    evaluation = oracles.evaluate(min_gru, inputs, dtype="float32", wrt=["gates"])
    expected = evaluation.gradients({"out": np.float32([2])})["gates"]
    near, far = (oracles.compare(np.float32(expected.value + error), expected) for error in (2e-5, 1e-3))
    assert near.allowances == ("summed gates",) and not near.failed and far.failed


def test_a_rotary_embedding_is_no_turning_state_though_each_layer_has_it(expect, passes):
    def layers(a, b, angles):
        cos, sin = np.cos(angles), np.sin(angles)
        for _ in range(3):
            a, b = a * cos - b * sin, b * cos + a * sin
        return b

    assert not passes(1e-3, expect(layers, [1.1], [0], [0], dtype="float16"), "float16")


def test_a_merged_weight_that_cancels_beside_a_sum_that_does(expect):
    g, x, w, a, b = map(bf16, ([[0.875, 0.625]], [[1.75], [-2.45]], [[0.19]], [[-1]], [[0.1875]]))
    expected = expect(lambda g, x, w, a, b: (g @ x) * (w + a @ b), g, x, w, a, b, dtype="bfloat16")
    got = g @ (bf16(x @ w) + bf16(x @ a @ b))
    assert oracles.compare(oracles.round_to(got, "bfloat16"), expected).allowances == ("unformed scores",)
    assert oracles.compare(oracles.round_to(got + 0.1, "bfloat16"), expected).failed


@pytest.mark.parametrize("centre", [lambda y: y.mean(), lambda y: 3000.0])
def test_a_one_pass_variance_of_a_product_is_still_found(centre, expect, passes):
    x, w = np.float32(1000 + np.random.default_rng(0).normal(size=(8, 2))), np.float32([[1], [2]])
    expected = expect(lambda x, w: np.square(x @ w - centre(x @ w)).mean(), x, w)
    y = x @ w
    middle = np.float32(centre(y))
    assert passes(np.square(y - middle).mean(), expected)
    assert not passes((y * y).mean() - 2 * middle * y.mean() + middle * middle, expected)


@pytest.mark.parametrize("seed", range(4))
def test_scores_that_are_computed_again_may_all_be_off_one_way(seed):
    """On such whole numbers, torch's attention on a CPU is off by about that in every weight of a key."""
    q, k = (np.float32(np.random.default_rng(seed).integers(1, 4, (14, heads, 115))) for heads in (4, 1))
    inputs = {"q": q, "k": k[::-1].copy(), "v": k * 0, "offsets": np.int32([0, 13, 14]), "causal": False}
    evaluation = oracles.evaluate(varlen_attention, inputs, dtype="float32", wrt=["v"])
    expected = evaluation.gradients({"out": np.ones_like(q)})["v"]
    near, far = (np.float32(expected.value * (1 + share)) for share in (5e-5, 1e-3))
    assert not oracles.compare(near, expected).failed and oracles.compare(far, expected).failed


@pytest.mark.parametrize(
    "unit", [lambda w: w / np.sqrt(w * w), lambda w: w * (3 / (np.linalg.norm(w) + 1e-6) / 3)]
)
def test_a_low_rank_weight_may_be_applied_apart_from_its_norm(unit, expect, passes):
    a, b = np.float32([[7, -7] * 100 + [1]]), np.float32([[7]] * 200 + [[3]])
    expected = expect(lambda x, w, a, b: x @ unit(w + a @ b), [[1.1]], [[0]], a, b)
    got = np.float32(expected.value * (1 + 1e-4))  # half a rounding of the terms' sizes, over their sum
    assert oracles.compare(got, expected).allowances == ("unformed scores",)
    assert not passes(expected.value * 1.01, expected)


MASKS = {"tril": np.tril, "decay": lambda s: s * np.tril(1 - 2.0**-20 * np.indices(s.shape[-2:])[0])}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("turned", [False, True])
def test_a_chunk_may_round_the_state_where_the_truth_has_exact_scores(mask, turned, expect):
    def truth(q, k, v):
        return (v.T @ mask(q @ k.T).T).T if turned else mask(q @ k.T) @ v

    random = np.random.default_rng(0)
    q, k = bf16(np.tile([3, -1], (64, 1))), bf16(random.integers(1, 30, (64, 1)) * [1, 3])
    v = bf16(random.uniform(1, 2, (64, 4)))
    expected = expect(truth, q, k, v, dtype="bfloat16", compute="float32", matmul="bfloat16")
    got = np.stack([q[t] @ bf16(k[: t + 1].T @ v[: t + 1]) for t in range(64)])
    assert oracles.compare(oracles.round_to(got, "bfloat16"), expected).allowances == ("unformed scores",)
    assert oracles.compare(oracles.round_to(got * 10, "bfloat16"), expected).failed
    wide = expect(truth, q, k, v, dtype="bfloat16", compute="float32")
    assert oracles.compare(oracles.round_to(got, "bfloat16"), wide).failed


def test_a_polynomial_of_the_scores_may_be_multiplied_out_into_features(expect, passes):
    def based(q, k, v):
        weights = 1 + (scores := q @ k.T) + scores * scores / 2
        return weights @ v / weights.sum(-1, keepdims=True)

    def features(x):
        return np.concatenate(
            [x[:, :1] * 0 + 1, x, np.einsum("ni,nj->nij", x, x).reshape(len(x), -1) / 2**0.5], 1
        )

    q, k = np.float32([[300.3, -100.1, -200.7]] * 2), np.ones((9, 3), np.float32)
    v = np.float32(np.random.default_rng(0).uniform(1, 2, (9, 8)))
    got = features(q) @ (features(k).T @ v) / (features(q) @ features(k).sum(0)[:, None])
    expected = expect(based, q, k, v)
    assert oracles.compare(got, expected).allowances == ("unformed scores",)
    assert not passes(expect(based, q / 300, k, v).value * 1.001, expect(based, q / 300, k, v))


@pytest.mark.parametrize("spelled", [False, True])
def test_a_backward_pass_may_take_soft_labels_to_sum_to_one(spelled):
    def log_softmax(x):
        shifted = x - x.max()
        return shifted - np.log(np.exp(shifted).sum())

    def loss(s, t):
        labels = np.exp(t - t.max()) / np.exp(t - t.max()).sum() if spelled else np.exp(log_softmax(t))
        return -(labels * log_softmax(s)).sum()

    for level in np.linspace(520, 1000, 12):
        s, t = np.float32([0.2, 0.201]), np.float32([level, level])
        evaluation = oracles.evaluate(loss, {"s": s, "t": t}, dtype="float32", wrt=["s"])
        expected = evaluation.gradients({"out": np.float32(1)})["s"]
        got = np.exp(s - np.logaddexp(*s)) - np.exp(t - np.logaddexp(*t))
        assert not oracles.compare(got, expected).failed
        assert oracles.compare(got + np.float32(2e-3), expected).failed
