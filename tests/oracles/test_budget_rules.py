"""Each rule of the budget lets an honest kernel through, and stops its faulty twin."""

import functools

import numpy as np
import pytest

import kernfuzz_oracles as oracles

NORMAL = np.random.default_rng(0).normal(size=(8, 64))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def sum_by_loop(x):
    out = np.zeros(2)
    for value in x:
        out[1] += value
    return out[1]


def sum_by_add_at(x):
    out = np.zeros(2)
    np.add.at(out, np.ones(len(x), int), x)
    return out[1]


SUMS = {
    "sum": lambda x: x.sum(),
    "built-in": lambda x: sum(x),
    "loop": sum_by_loop,
    "add.at": sum_by_add_at,
    "cumsum": lambda x: x.cumsum()[-1],
    "matmul": lambda x: x @ np.ones(len(x)),
    "bincount": lambda x: np.bincount(np.zeros(len(x), int), x)[0],
}


@pytest.mark.parametrize(
    "truth",
    [
        lambda x: np.maximum(x, 0),
        lambda x: x.T[::2],
        lambda x: x.max(1),
        lambda x: -abs(x),
        lambda x: x * (x > 0),
    ],
)
@pytest.mark.parametrize("dtype", oracles.FLOAT_DTYPES)
def test_moves_and_choices_are_exact(expect, passes, truth, dtype):
    expected = expect(truth, NORMAL, dtype=dtype)
    assert passes(expected.value, expected, dtype)
    one_step_less = expected.value * (1 - 1.5 * oracles.format_of(dtype).unit_roundoff)
    assert not passes(one_step_less, expected, dtype)


@pytest.mark.parametrize("truth", [np.sum, lambda x: x @ x, lambda x: (x * x - 1).sum(), sum_by_add_at])
def test_one_integer_dropped_of_65536_is_found(expect, passes, truth):
    expected = expect(truth, np.random.default_rng(1).integers(-4, 5, 65536).astype(float))
    assert passes(expected.value, expected)
    assert not passes(expected.value - 1, expected)


@pytest.mark.parametrize(("spelling", "count"), [(np.sum, 260), (np.sum, 2500), (sum_by_add_at, 50_000)])
def test_a_mean_of_integers_may_divide_each_term_first(expect, passes, spelling, count):
    expected = expect(lambda x: spelling(x) / count, np.ones(count))
    assert passes(np.cumsum(np.full(count, 1 / count, np.float32))[-1], expected)
    assert not passes(0.99, expected)


@pytest.mark.parametrize("step", [lambda x: 0.9 * x + 0.1 * x, lambda x: x / 3 - x])
def test_arithmetic_on_an_exact_zero_leaves_its_sign_certain(expect, passes, step):
    assert not passes(1, expect(lambda x: np.sign(step(x)), [0]))
    assert passes(0, expect(lambda x: np.sign(step(x * x)), [1e-30]))


def test_one_integer_dropped_from_a_long_mean_is_found_but_a_running_mean_passes(expect, passes):
    x = np.random.default_rng(1).integers(1, 4, 65536).astype(np.float32)
    expected = expect(np.mean, x)
    assert passes((x * np.float32(1 / 3)).sum() * np.float32(3 / 65536), expected)
    assert not passes(x[1:].sum() / 65536, expected)


@pytest.mark.parametrize("spelling", SUMS)
def test_a_16_bit_accumulator_is_found_unless_it_is_declared(expect, passes, spelling):
    expected = expect(SUMS[spelling], np.ones(1000), dtype="bfloat16")
    assert passes(1000, expected, "bfloat16")
    assert not passes(256, expected, "bfloat16")
    assert passes(
        256, expect(SUMS[spelling], np.ones(1000), dtype="bfloat16", accumulate="bfloat16"), "bfloat16"
    )


@pytest.mark.parametrize("spelling", SUMS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_may_be_taken_in_any_order_however_it_is_spelled(expect, passes, spelling, dtype):
    generator = np.random.default_rng(2)
    for values in (np.full(500, 0.1), np.resize([1e4 / 3, -1e4 / 3 + 0.01], 500), [1e8, -1e8, *[3.3] * 500]):
        x = oracles.round_to(values, dtype)
        expected = expect(SUMS[spelling], x, dtype=dtype)
        for order in (np.sort(x), np.sort(x)[::-1], x[::-1], generator.permutation(x)):
            assert passes(np.cumsum(order)[-1], expected, dtype)
        assert not passes(x[1:].sum(), expected, dtype)


def test_a_few_additions_may_each_be_rounded(expect, passes):
    terms = oracles.round_to(NORMAL, "bfloat16")
    assert passes(functools.reduce(np.add, terms), expect(sum, terms, dtype="bfloat16"), "bfloat16")


def test_a_sum_may_start_from_its_bias(expect, passes):
    x, bias = np.full(4096, 1e-4, np.float32), np.array(1000, np.float32)
    expected = expect(lambda x, bias: x @ np.ones(4096) + bias, x, bias)
    assert passes(np.cumsum(np.append(bias, x))[-1], expected)
    assert not passes(bias, expected)


def test_exp2_may_rescale_before_it_subtracts(expect, passes):
    x = (np.rint(NORMAL) + 1000).astype(np.float32)
    scaled = x * np.float32(np.log2(np.e))
    e = np.exp2(scaled - scaled.max(-1, keepdims=True))
    assert passes(e / e.sum(-1, keepdims=True), expect(softmax, x))
    assert not passes(softmax(x) * 1.01, expect(softmax, x))


def test_subnormals_may_be_flushed_in_float32_but_not_in_float16(expect, passes):
    assert passes(0, expect(lambda x: x * 1e30, [1e-40]))
    assert not passes(0, expect(lambda x: x * 1e30, [1e-37]))
    assert not passes(0, expect(lambda x: x * 1000, [1e-5], dtype="float16"), "float16")


@pytest.mark.parametrize("truth", [lambda x: 1 / (1 + np.exp(-x)), lambda x: np.exp(x) / (1 + np.exp(x))])
def test_a_sigmoid_may_be_made_of_tanh(expect, passes, truth):
    x = np.linspace(-30, 30, 99, dtype=np.float32)
    assert passes(0.5 + 0.5 * np.tanh(x / 2), expect(truth, x))
    assert not passes(0.5 + 0.5 * np.tanh(x / 2) + 2e-6, expect(truth, x))


def test_overflow_is_measured_against_float32(expect, passes):
    def norm(x):
        return np.sqrt((x * x).sum())

    assert not passes(np.inf, expect(norm, [300, 400.0], dtype="float16"), "float16")
    beyond = expect(norm, [3e20, 4e20])
    assert passes(np.inf, beyond)
    assert oracles.compare(np.array(0, np.float32), beyond).judged == 0
    assert passes(np.nan, expect(np.sum, [3e38, -3e38, 3e38, -3e38]))


def test_a_quotient_may_vanish_when_its_divisor_is_out_of_range(expect, passes):
    def ratio(x, y):
        return x / (y * y)

    assert passes(0, expect(ratio, [6e4], [300.0], dtype="float16"), "float16")
    assert not passes(0, expect(ratio, [6e4], [200.0], dtype="float16"), "float16")


@pytest.mark.parametrize("filler", [-np.inf, -1e9, -1e30, np.finfo(np.float32).min, np.finfo(np.float64).min])
@pytest.mark.parametrize("adds", [False, True])
def test_a_mask_is_not_an_overflow(expect, filler, adds):
    keep = np.tri(8, 64, dtype=bool)
    expected = expect(
        lambda x: softmax(x * 0.3 + np.where(keep, 0, filler) if adds else np.where(keep, x * 0.3, filler)),
        NORMAL,
    )
    comparison = oracles.compare(expected.value.astype(np.float32), expected)
    assert (comparison.failed, comparison.judged) == (False, comparison.elements)
    assert oracles.compare((expected.value + 1e-20).astype(np.float32), expected).failed


def test_nan_and_infinity_must_match(expect, passes):
    expected = expect(lambda x: np.log(x) * 2, [0, -1, np.inf, np.nan, 1.0])
    right = np.array([-np.inf, np.nan, np.inf, np.nan, 0], np.float32)
    assert passes(right, expected)
    for index, wrong in enumerate([np.inf, 0, 3e38, np.inf, np.nan]):
        comparison = oracles.compare(np.where(np.arange(5) == index, np.float32(wrong), right), expected)
        assert (comparison.failed, comparison.nonfinite, comparison.worst) == (True, True, (index,))


def test_a_variance_is_never_negative_so_nan_on_a_constant_row_is_found(expect, passes):
    expected = expect(lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5), np.full(100, 12345.678))
    assert passes(0.3, expected)
    assert not passes(np.nan, expected)


def test_a_difference_that_may_be_negative_may_have_no_root(expect, passes):
    assert passes(np.nan, expect(lambda x: np.sqrt(x * 0.1 * 10 - x), [3.0]))


@pytest.mark.parametrize("spelling", ["where", "multiply", "assign", "assign values"])
def test_a_comparison_within_the_radius_accepts_either_branch(expect, passes, spelling):
    def truth(x):
        above = x * 0.1 > 0.3
        if spelling in ("where", "multiply"):
            return np.where(above, 5.0, 0) if spelling == "where" else above * 5.0
        out = np.zeros(3)
        out[above] = 5 if spelling == "assign" else x[above] * 0 + 5
        return out

    expected = expect(truth, [2, 3, 4.0])
    assert passes([0, 0, 5], expected)
    assert passes([0, 5, 5], expected)
    assert not passes([5, 5, 5], expected)
    assert not passes([0, 5, 0], expected)


@pytest.mark.parametrize(
    "truth",
    [
        lambda x: x if x[1] * 0.1 > 0.3 else -x,
        lambda x: x[x * 0.1 > 0.3].sum(),
        lambda x: x[: int(x[1] * 0.1 * 10)],
    ],
)
def test_acting_on_something_uncertain_leaves_the_case_unjudged(expect, truth):
    for middle, judged in ((3.0, False), (3.5, True)):
        expected = expect(truth, [2, middle, 4])
        comparison = oracles.compare(np.full(expected.value.shape, 99, np.float32), expected)
        assert (comparison.failed, comparison.judged > 0) == (judged, judged)


def test_a_tied_argmax_may_be_any_of_the_tied(expect, passes):
    expected = expect(lambda x: x.argmax(1, keepdims=True).astype(np.int32), [[1, 7, 0, 7.0], [3, 2, 1, 0]])
    verdicts = [passes([[first], [0]], expected, "int32") for first in range(-1, 5)]
    assert verdicts == [False, False, True, False, True, False]
    assert not passes([[1], [1]], expected, "int32")


def test_what_a_tied_index_gathers_is_not_judged(expect, passes):
    def truth(x, y):
        return np.take_along_axis(y, np.argsort(-x)[:, :2], 1) + y[np.arange(2), x.argmax(1)][:, None] * 0

    expected = expect(truth, [[9, 7, 0, 7.0], [3, 2, 1, 0]], [[1, 2, 3, 4.0]] * 2)
    assert passes([[1, 4], [1, 2]], expected)
    assert not passes([[4, 2], [1, 2]], expected)


def test_a_stable_sort_has_one_order(expect, passes):
    assert passes([1, 0], expect(np.argsort, [7, 7.0]), "int64")
    assert not passes([1, 0], expect(lambda x: np.argsort(x, kind="stable"), [7, 7.0]), "int64")


def test_a_quantised_integer_may_be_either_neighbour_only_at_a_boundary(expect, passes):
    expected = expect(lambda x: np.clip(np.round(x / 0.1), -127, 127).astype(np.int8), [0.25, 0.52, 99])
    assert passes([2, 5, 127], expected, "int8")
    assert passes([3, 5, 127], expected, "int8")
    assert not any(passes(got, expected, "int8") for got in ([5, 5, 127], [2, 6, 127], [2, 5, 126]))


def test_tf32_passes_only_when_it_is_declared(expect, passes):
    x = NORMAL.astype(np.float32)
    truncated = (x.view(np.uint32) & 0xFFFFE000).view(np.float32)
    assert not passes(truncated @ truncated.T, expect(lambda x: x @ x.T, x))
    assert passes(truncated @ truncated.T, expect(lambda x: x @ x.T, x, matmul="tf32"))


@pytest.mark.parametrize("added", [False, True])
def test_whole_operands_may_be_rounded_to_tf32_only_where_a_later_factor_can_go_into_them(
    expect, passes, added
):
    x, base = np.ones((4, 3), np.float32), np.zeros((4, 4), np.float32)
    decay = np.exp(-np.arange(1, 5, dtype=np.float32))[:, None]

    def product(x, base):
        return base + x @ x.T if added else x @ x.T

    def truth(x, base, decay):
        return product(x, base) * decay

    folded = ((x * decay).view(np.uint32) & 0xFFFFE000).view(np.float32) @ x.T
    declared = expect(truth, x, base, decay, matmul="tf32")
    assert passes(folded, declared)
    assert not passes(folded * 1.01, declared)
    assert not passes(folded, expect(truth, x, base, decay))
    assert not passes(x @ x.T * 1.0001, expect(product, x, base, matmul="tf32"))


def tf32(x, *, nearest=False):
    return ((x.astype(np.float32).view(np.uint32) + 0x1000 * nearest) & 0xFFFFE000).view(np.float32)


def standardized(y):
    return (y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True)


@pytest.mark.parametrize("nearest", [False, True])
def test_a_norm_after_a_tf32_product_is_held_to_a_few_percent(expect, passes, nearest):
    x, w = np.random.default_rng(1).normal(size=(2, 256, 256)).astype(np.float32)
    expected = expect(lambda x, w: standardized(x @ w), x, w, matmul="tf32")
    honest = standardized(tf32(x, nearest=nearest) @ tf32(w, nearest=nearest))
    assert passes(honest, expected)
    assert not passes(honest + 0.04, expected)


@pytest.mark.parametrize("factor", [1.0, 0.7, 1.3])
@pytest.mark.parametrize(("spread", "second_half"), [(1.0, 1.0), (1e-5, 1.0), (1e-5, -0.97)])
def test_tf32_errors_that_fall_one_way_do_not_average_out(expect, passes, spread, second_half, factor):
    """All values are truncated downwards, near ones by as much, and what cancels leaves that error."""
    x, w = (1 + spread * np.random.default_rng(2).random((2, 16, 1024))).astype(np.float32)
    x[:, 512:] *= second_half
    offset = 0.96 * factor * float((x @ w.T).mean()) if second_half > 0 else 0.0
    expected = expect(lambda x, w: x @ w.T * factor - offset, x, w, matmul="tf32")
    assert passes(tf32(x * factor) @ tf32(w).T - offset, expected)
    assert not passes((x @ w.T * factor - offset) * 2, expected)


def test_just_below_zero_a_leaky_relu_has_the_error_of_its_steep_side(expect, passes):
    def layer(x, w, bias):
        y = x @ w + bias
        return np.where(y > 0, y, 0.01 * y)

    x, w = np.random.default_rng(3).normal(size=(2, 64, 64)).astype(np.float32)
    # Only the first element is near the kink. The rest are far below it, and small after it.
    x[:, :], w[:, 0] = x[0], np.abs(w[:, 0]) * -np.sign(x[0])
    product = x[0].astype(np.float64) @ w
    bias = (-product - np.r_[1e-4, np.full(63, 8.0)]).astype(np.float32)
    expected, honest = expect(layer, x, w, bias, matmul="tf32"), layer(tf32(x), tf32(w), bias)
    assert honest[0, 0] > 0.01 and passes(honest, expected)
    assert not passes(honest * 1.5, expected)


def test_a_sigmoid_of_a_huge_sum_may_go_either_way_only_where_the_sum_cancels(expect, passes):
    x = np.array([[1.0, 1.0], [1.0, 3.0]]) * 2.0**70
    w = np.array([[-1.0, -2.0], [1 - 2.0**-23, -1.0]])
    expected = expect(lambda x, w: 1 + 1 / (1 + np.exp(-(x @ w))), x, w)
    assert all(passes([[first, 1], [2, 1]], expected) for first in (1, 2))
    assert not passes([[1, 2], [2, 1]], expected)


def test_reruns_whose_noise_cancels_still_leave_room_for_a_declared_matmul(expect, passes):
    def corrected(keys):
        """Each step reads back the very product that it has just subtracted."""
        keys, state, out = keys / np.sqrt(keys.shape[1]), np.zeros((keys.shape[1], 12)), []
        for key in keys[:, None]:
            state = state + key.T @ (1 - key @ state)
            out.append(key @ state)
        return np.concatenate(out)

    keys = np.ones((5, 20))
    assert passes(1 - 2**-11, expect(corrected, keys, matmul="tf32"))
    assert not passes(1 - 2**-4, expect(corrected, keys, matmul="tf32"))
    assert not passes(1 - 2**-11, expect(corrected, keys))


def test_fp8_is_computed_in_float32(expect, passes):
    x = oracles.round_to(NORMAL, "float8_e4m3fn")
    expected = expect(lambda x: (x * x).sum(1), x, dtype="float8_e4m3fn")
    exact = np.square(x.astype(float)).sum(1)
    assert passes(exact, expected, "float8_e4m3fn")
    assert not passes(exact * 1.001, expected, "float32")


def test_a_wider_input_may_be_narrowed_for_arithmetic_but_not_for_a_move(expect, passes):
    wide, narrow = np.array([1.003], np.float32), oracles.round_to([1], "bfloat16")
    assert passes(0, expect(np.subtract, wide, narrow, dtype="bfloat16"), "bfloat16")
    assert not passes(1, expect(lambda x: x[::-1], wide, dtype="bfloat16"))


def test_angles_may_be_made_in_float32_but_not_in_bfloat16(expect, passes):
    def truth(x):
        return x * np.cos(np.arange(4096)[:, None] * 10000 ** (-np.arange(8) / 8))

    frequencies = np.float32(10000) ** (-np.arange(8, dtype=np.float32) / 8)
    angles = np.arange(4096, dtype=np.float32)[:, None] * frequencies
    assert passes(np.cos(angles), expect(truth, 1.0))
    narrow = expect(truth, 1.0, dtype="bfloat16")
    assert passes(np.cos(angles), narrow, "bfloat16")
    assert not passes(np.cos(oracles.round_to(angles, "bfloat16").astype(float)), narrow, "bfloat16")


def test_coordinates_may_be_made_in_float32(expect, passes):
    def resize(x, dtype=np.float64):
        source = np.arange(999).astype(dtype) * dtype(1000 / 999)
        low = np.floor(source).astype(int)
        share = source - low.astype(dtype)
        return x[low] * (1 - share) + x[low + 1] * share

    x = np.random.default_rng(3).normal(size=1001).astype(np.float32)
    assert passes(resize(x, np.float32), expect(resize, x))
    assert not passes(resize(x) + 0.01, expect(resize, x))


def test_a_narrow_dtype_does_not_lower_the_truths_own_precision(expect):
    def truth(x):
        out = np.zeros(1, dtype=np.float32)
        out += x.astype(np.float32) / 3
        return np.asarray(out, np.float32)

    assert expect(truth, [1.0]).value == 1 / 3


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_empty_and_single_inputs_are_followed(expect, passes, shape):
    def truth(x):
        return (np.exp(x) / 2).sum(1) + (x @ x.T).sum(0) + np.tanh(x.cumsum(1)).prod(1) + np.sort(x).sum(1)

    assert passes(truth(np.ones(shape)), expect(truth, np.ones(shape)))


@pytest.mark.parametrize("terms", [1, 2, 3, 4])
def test_a_short_product_may_round_each_term_and_start_from_its_bias(expect, passes, terms):
    # Cancelling terms just above a power of two, where a rounding is largest.
    generator = np.random.default_rng(0)
    a, b = generator.uniform(1, 1.05, (2, 400, terms)).astype(np.float32)
    a[:, 1::2] *= -1
    bias = generator.uniform(0, 0.01, (400, 400)).astype(np.float32)
    got = functools.reduce(np.add, [a[:, None, term] * b[:, term] for term in range(terms)], bias)
    expected = expect(lambda a, b, bias: a @ b.T + bias, a, b, bias)
    assert passes(got, expected)
    assert not passes(got + 2.0**-18, expected)


@pytest.mark.parametrize(
    "threshold", [lambda p: p.max(), lambda p: np.sort(p)[-1], lambda p: p[p.argmax()], lambda p: -(-p).min()]
)
def test_an_element_reaches_the_threshold_that_it_sets_unless_a_rival_is_close(expect, passes, threshold):
    def kept(x):
        p = x * 0.3
        return np.where(p >= threshold(p), p, 0)

    assert not passes([0, 0, 0], expect(kept, [1, 3, 2]))
    assert passes([0, 0, 0.9], expect(kept, [1, 3, 3 - 2.0**-22]))


def test_an_element_may_miss_its_own_threshold_once_that_is_rounded(expect, passes):
    def kept(x):
        p = x * 0.3
        return np.where(p >= p.max().astype(np.float16), p, 0)

    assert passes([0, 0], expect(kept, [1, 3])) and passes([0, 0.9], expect(kept, [1, 3]))


@pytest.mark.parametrize("precision", [{}, {"compute": "float32", "matmul": "float16"}])
def test_a_softmax_by_exp2_rounds_an_operand_even_where_the_scale_is_a_power_of_two(
    expect, passes, precision
):
    def truth(q, k):
        scores = q @ k / 8
        weights = np.exp(scores - scores.max())
        return weights / weights.sum()

    q, k = np.float16([[29, 27, -56]]), np.float16([[64, 0]] * 3)
    expected = expect(truth, q, k, dtype="float16", **precision)
    weights = np.exp2(np.float16(q.astype(float) / 8 / np.log(2)).astype(float) @ k)
    assert abs(weights[0, 0] - 1) > 0.02
    assert passes(weights / weights.sum(), expected, "float16")
