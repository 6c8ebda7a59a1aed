"""A kernel may regroup its products: near the ends of the range, and around a matrix product."""

import functools

import numpy as np
import pytest

import kernfuzz_oracles as oracles


@pytest.mark.parametrize(
    "truth",
    [lambda x, s, w: x / s * w, lambda x, s, w: (x / s).reshape(-1) * w, lambda x, s, w: -(x / s) * -w],
)
def test_a_weight_folded_into_a_divisor_may_leave_the_range(expect, passes, truth):
    assert passes(np.inf, expect(truth, [2.0**-20], [2.0**-10], [2.0**120]))
    assert not passes(np.inf, expect(truth, [2.0**-20], [2.0**-10], [2.0**100]))
    assert passes(0, expect(truth, [2.0**60], [2.0**60], [2.0**-100]))
    assert not passes(0, expect(truth, [2.0**60], [2.0**60], [2.0**-50]))


def test_two_factors_have_only_one_grouping(expect, passes):
    expected = expect(np.multiply, [2.0**120], [2.0**-125])
    assert passes(2.0**-5, expected)
    assert not passes(0, expected)
    assert not passes(np.nan, expected)


def test_one_extreme_element_excuses_no_other(expect, passes):
    expected = expect(lambda x, w: x / 0.001 * w, [2.0**-20, 1], [2.0**120, 1])
    assert passes([np.inf, 1000], expected)
    assert not passes([np.inf, np.inf], expected)
    assert not passes([np.inf, 1000.1], expected)


def test_a_variance_may_overflow_where_the_squares_of_its_data_do(expect, passes):
    assert passes(np.nan, expect(np.var, [2.0**65] * 2))
    assert not passes(np.nan, expect(np.var, [2.0**55] * 2))


def test_a_mask_may_be_added_to_a_score_that_has_overflowed(expect, passes):
    def masked(filler):
        return lambda q, k: np.exp(np.where(np.array([False]), q * k, filler))

    assert passes(np.nan, expect(masked(-np.inf), [32], [2.0**124]))
    assert not passes(np.nan, expect(masked(-np.inf), [32], [2.0**100]))
    assert not passes(np.nan, expect(masked(0.0), [32], [2.0**124]))


def test_attention_may_divide_last_though_its_truth_subtracts_the_logsumexp(expect, passes):
    def attend(s, v):
        return np.exp(s - np.log(np.exp(s).sum())) @ v

    assert passes(np.inf, expect(attend, [0] * 4, [2.0**126] * 4))
    assert not passes(np.inf, expect(attend, [0] * 4, [2.0**120] * 4))


def gradient(truth, inputs, grad_out, dtype):
    arrays = {name: oracles.round_to(values, dtype) for name, values in inputs.items()}
    evaluation = oracles.evaluate(truth, arrays, dtype=dtype, wrt=["x"])
    return evaluation.gradients({"out": oracles.round_to(grad_out, dtype)})["x"]


@pytest.mark.parametrize(("upstream", "excused"), [(2.0**110, True), (2.0**40, False)])
def test_a_backward_pass_may_multiply_a_huge_gradient_before_it_divides(passes, upstream, excused):
    expected = gradient(lambda x: np.logaddexp(x, 0), {"x": [15.0]}, [upstream], "float32")
    assert passes(np.inf, expected) == excused
    assert not passes(upstream / 2, expected)


def test_attentions_backward_pass_may_read_an_output_that_underflowed(passes):
    def attend(x, v):
        e = np.exp(x - x.max())
        return e / e.sum() @ v

    for scale, legal in ((2.0**-24, True), (2.0**-8, False)):
        v, upstream = np.array([[2.0], [1.0], [1.0]]) * scale, 512.0
        expected = gradient(attend, {"x": np.zeros((1, 3)), "v": v}, [[upstream]], "float16")
        # The output is 4/3 of the scale, which only among the subnormals rounds to the scale itself.
        assert passes(upstream * (v.T - scale) / 3, expected, "float16") == legal


@pytest.mark.parametrize("truth", [lambda a, b, c: a @ b @ c, lambda a, b, c: a @ b * c])
@pytest.mark.parametrize("first", [0, 2.0**-20])
def test_the_last_factors_of_a_chain_of_products_may_meet_first_and_overflow(expect, passes, truth, first):
    assert passes(np.nan, expect(truth, [[first]], [[2.0**30]], [[2.0**100]]))
    assert not passes(np.nan, expect(truth, [[first]], [[2.0**30]], [[2.0**90]]))


def bfloat16(values):
    return oracles.round_to(values, "bfloat16").astype(np.float64)


ORDERS = {
    "a scale folded into the weights": (lambda a, b, c: a @ b * c[0], lambda a, b, c: a @ bfloat16(b * c[0])),
    "a divisor folded in": (lambda a, b, c: a @ b / c[0], lambda a, b, c: a @ bfloat16(b / c[0])),
    "a chain from its end": (lambda a, b, c: a @ b @ c, lambda a, b, c: a @ bfloat16(b @ c)),
    "rows summed first": (lambda a, b, c: (a @ b).sum(-1), lambda a, b, c: a @ bfloat16(b.sum(-1))),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("inner", "levels"), [(2, 1000), (40, 1000), (600, 2)])
def test_a_product_may_be_scaled_or_summed_before_it_is_formed(expect, passes, order, inner, levels):
    truth, kernel = ORDERS[order]
    for seed in range(10):
        random = np.random.default_rng(seed)
        shapes = ((50, inner), (inner, 3), (3, 3))
        arrays = [bfloat16(random.choice(random.normal(size=levels), shape)) for shape in shapes]
        assert passes(kernel(*arrays), expect(truth, *arrays, dtype="bfloat16"), "bfloat16")
    # Where nothing cancels, the terms are no larger than the result.
    arrays = [abs(array) for array in arrays]
    assert not passes(kernel(*arrays) * 1.05, expect(truth, *arrays, dtype="bfloat16"), "bfloat16")


def test_a_factor_that_fits_no_operand_is_not_folded_in(expect, passes):
    a, b = [[1.5, -1.5]] * 2, [[1.25] * 2, [1.2578125] * 2]
    gate = np.full((2, 2), 1.1015625)
    off = np.array(a) @ b * gate * 1.25
    assert passes(off, expect(lambda a, b, c: a @ b * c[0], a, b, gate, dtype="bfloat16"), "bfloat16")
    assert not passes(off, expect(lambda a, b, c: a @ b * c, a, b, gate, dtype="bfloat16"), "bfloat16")


@pytest.mark.parametrize(
    "masked", [np.tril, lambda s: np.where(np.tri(1, dtype=bool), s, 0), lambda s: s * np.tri(1, dtype=bool)]
)
def test_factors_may_meet_across_a_causal_mask(expect, passes, masked):
    def truth(q, k, v):
        return masked(q @ k.T) @ v

    assert passes(np.nan, expect(truth, [[0.0]], [[2.0**30]], [[2.0**100]]))
    assert not passes(np.nan, expect(truth, [[0.0]], [[2.0**30]], [[2.0**90]]))


@pytest.mark.parametrize("small", ["q", "k"])
def test_a_chunk_may_put_a_decay_into_a_subnormal_float16_factor(expect, passes, small):
    def recall(q, k, v, decay):
        state = np.zeros(1)
        for key, value in zip(k, v, strict=True):
            state = state * decay + key * value
        return q * state

    def verdicts(factor):
        q, k = (factor, 1) if small == "q" else (1, factor)
        expected = expect(recall, [q], [[k], [0]], [[1000], [0]], [0.3], dtype="float16")
        return [passes(expected.value * share, expected, "float16") for share in (1 / 1.2, 4)]

    # 0.3 · 2⁻²² is 1.2 of float16's least steps, and is rounded to one.
    assert verdicts(2.0**-22) == [True, False]
    assert verdicts(2.0**-10) == [False, False]


def test_two_normal_float16_factors_may_meet_first_and_underflow(expect, passes):
    def may_vanish(small):
        return passes(
            0, expect(lambda x, y, z: x * y * z, [small], [2.0**10], [small], dtype="float16"), "float16"
        )

    assert may_vanish(2.0**-13) and not may_vanish(2.0**-10)


@pytest.mark.parametrize("precision", [None, oracles.Precision(compute="float32", matmul="float16")])
def test_a_subnormal_float16_input_does_not_excuse_a_chain_of_matrices(passes, precision):
    random = np.random.default_rng(0)
    x, w = np.float16(random.normal(size=(8, 64))), np.float16(random.normal(size=(6, 64, 64)) / 8)
    x[0, 0] = 2.0**-20
    expected = oracles.evaluate(
        lambda x, w: functools.reduce(np.matmul, w, x), {"x": x, "w": w}, dtype="float16", precision=precision
    ).outputs["out"]
    right = functools.reduce(lambda x, w: np.float16(np.float32(x) @ np.float32(w)), w, x)
    assert passes(right, expected, "float16")
    assert not passes(right * 1.1, expected, "float16")


def test_a_scale_folded_into_float16_weights_loses_a_step_in_each_term(expect, passes):
    x, w, scale = np.ones((1, 256)), np.full((256, 1), 0.35), [2.0**-22]
    expected = expect(lambda x, w, scale: x @ w * scale, x, w, scale, dtype="float16")
    assert passes(x @ np.float16(w * scale), expected, "float16")
    assert not passes(expected.value * 4, expected, "float16")


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("decay", [None, 0.5])
def test_a_query_may_meet_a_key_before_its_value(expect, passes, tokens, decay):
    def recall(q, k, v):
        state = np.zeros((1, 2))
        for key, value in zip(k, v, strict=True):
            state = (state if decay is None else state * decay) + np.outer(key, value)
        return q @ state

    def may_vanish(exponent):
        k = [[2.0**exponent]] + [[0]] * (tokens - 1)
        return passes(0, expect(recall, [2.0**-60], k, [[2.0**30] * 2] * tokens))

    assert may_vanish(-80) and not may_vanish(-50)


def test_a_sum_that_overflows_both_ways_may_end_with_either_sign(expect, passes):
    def capped(q, k):
        return np.tanh(q @ k)

    q = [[2.0**70] * 2]
    assert passes(-1, expect(capped, q, [[-(2.0**60)], [2.0**62]]))
    assert not passes(-1, expect(capped, q, [[2.0**60], [2.0**62]]))


def by_steps(q, k, v, decay):
    state, out = np.zeros((1, 1)), []
    for query, key, value in zip(q, k, v, strict=True):
        state = state * decay + key[:, None] * value
        out.append(query @ state)
    return np.stack(out)


def by_cumsum(q, k, v, decay):
    return np.einsum("td,tde->te", q, np.cumsum(k[:, :, None] * v[:, None], 0))


@pytest.mark.parametrize("truth", [by_steps, by_cumsum])
def test_a_value_may_meet_the_upstream_gradient_before_the_query(passes, truth):
    def may_vanish(exponent):
        def column(*values):
            return np.array(values, np.float32)[:, None]

        inputs = {"q": column(0, 0, 2.0**30), "k": column(1, 1, 1), "v": column(2.0**exponent, 0, 0)}
        evaluation = oracles.evaluate(truth, inputs | {"decay": 0.5}, dtype="float32", wrt=["k"])
        return passes(0, evaluation.gradients({"out": column(0, 0, 2.0**-30)})["k"])

    assert may_vanish(-110) and not may_vanish(-80)


@pytest.mark.parametrize(
    "truth",
    [
        lambda x, y, w: (x * w * y).sum(),
        lambda x, y, w: (x * w) @ y,
        lambda x, y, w: (x * w * y)[0] + x[1] * w * y[1],
    ],
)
def test_a_sum_may_cancel_to_a_subnormal_before_its_factor(expect, passes, truth):
    x, w = np.array([1, -1 + 2.0**-9]) * 2.0**-60, 64
    assert passes(0, expect(truth, x, [2.0**-58] * 2, w))
    assert not passes(0, expect(truth, x, [2.0**-50] * 2, w))
