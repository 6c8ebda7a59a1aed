import numpy as np
import pytest

import kernfuzz_oracles as oracles


def gradient(truth, x, grad_out, dtype="float32", **options):
    evaluation = oracles.evaluate(truth, {"x": oracles.round_to(x, dtype)}, dtype=dtype, wrt=["x"], **options)
    grad_out = np.broadcast_to(oracles.round_to(grad_out, dtype), evaluation.outputs["out"].value.shape)
    return evaluation.gradients({"out": grad_out})["x"]


def assigned_relu(x):
    out = x.copy()
    out[x < 0] = 0
    return out


def gathered_relu(x):
    out = np.zeros_like(x)
    out[x > 0] = x[x > 0]
    return out


RELUS = [
    lambda x: np.maximum(x, 0),
    lambda x: np.where(x > 0, x, 0),
    lambda x: x * (x >= 0),
    lambda x: (x + abs(x)) / 2,
    lambda x: np.clip(x, 0, None),
    assigned_relu,
    gathered_relu,
]


@pytest.mark.parametrize("relu", RELUS)
@pytest.mark.parametrize("plain", [False, True])
def test_any_subgradient_is_legal_at_a_kink_and_only_there(passes, relu, plain):
    expected, tolerance = (
        gradient(relu, [-1, 0, 1], 2, plain=plain),
        {"rtol": 1e-4, "atol": 1e-6} if plain else {},
    )
    assert all(passes([0, at_kink, 2], expected, **tolerance) for at_kink in (0, 1, 2))
    assert not passes([0.1, 0, 2], expected, **tolerance)
    assert not passes([0, 0, 1.9], expected, **tolerance)


@pytest.mark.parametrize("truth", [lambda x: x.max(), lambda x: np.sort(x)[-1]])
def test_ties_may_share_a_gradient_or_one_may_take_it(passes, truth):
    expected = gradient(truth, [7, 1, 7], 2)
    assert all(passes(got, expected) for got in ([2, 0, 0], [1, 0, 1], [0, 0, 2]))
    assert not passes([0, 2, 0], expected)


def test_softmax_on_a_tied_row_stays_judged():
    def softmax(x):
        e = np.exp(x - x.max())
        return e / e.sum()

    grad_out = np.arange(16.0)
    right = ((grad_out - grad_out.mean()) / 16).astype(np.float32)
    expected = gradient(softmax, np.full(16, 0.7), grad_out)
    assert oracles.compare(right, expected).judged == 16
    assert not oracles.compare(right, expected).failed
    assert oracles.compare(right * np.float32(1.02), expected).failed


@pytest.mark.parametrize(
    "branch",
    [np.sqrt, lambda x: np.sqrt(x) * np.sqrt(x * 1) ** 0 + 0, lambda x: np.where(x < 9, np.sqrt(x), 1)],
)
def test_an_untaken_branch_gives_zero_though_its_own_derivative_is_nan(passes, branch):
    expected = gradient(lambda x: np.where(x > 0.01, branch(x), 0), [-1, 0, 4], 1)
    assert passes([0, 0, 0.25], expected)
    assert not any(passes(got, expected) for got in ([np.nan, 0, 0.25], [0, np.nan, 0.25], [0, 0, np.nan]))


def test_a_branch_that_a_kernel_may_take_may_give_nan(passes):
    assert passes([np.nan, 0.25], gradient(lambda x: np.where(x > 0, np.sqrt(x), 0), [0, 4], 1))


@pytest.mark.parametrize(
    "truth", [lambda x: x.max(), lambda x: -x.reshape(1, 3).min(1) * -1, lambda x: x[::-1].max() * 1]
)
def test_the_gradients_of_tied_maxima_add_up_to_the_whole(passes, truth):
    expected = gradient(truth, [7, 7, 7], 3)
    assert all(passes(got, expected) for got in ([3, 0, 0], [1, 1, 1], [0, 1.5, 1.5]))
    assert not any(passes(got, expected) for got in ([3, 3, 3], [0, 0, 0], [3, 0, 1]))
    assert oracles.compare(np.float32([3, 3, 3]), expected).unshared


def test_pooling_windows_that_overlap_share_their_ties(passes):
    def pool(x):
        return np.lib.stride_tricks.sliding_window_view(x, 2).max(-1)

    expected = gradient(pool, [5, 5, 5, 0, 4, 4], [1, 2, 4, 8, 16])
    assert all(
        passes(got, expected) for got in ([1, 2, 4, 0, 24, 0], [0, 1, 6, 0, 8, 16], [0, 3, 4, 0, 16, 8])
    )
    assert not passes([1, 3, 6, 0, 24, 0], expected)
    assert not passes([1, 2, 4, 0, 24, 16], expected)


def test_a_gradient_does_not_run_the_truth_again():
    calls = []
    gradient(lambda x: calls.append(1) or np.where(x > 0, np.exp(x), x), [0, 1], 1).radius  # noqa: B018
    assert calls == [1]


def test_the_gradient_of_a_gather_is_a_sum_with_a_float32_accumulator(passes):
    expected = gradient(lambda x: x[np.zeros(1000, int)], [1, 1], 1, "bfloat16")
    assert passes([1000, 0], expected, "bfloat16")
    assert not passes([256, 0], expected, "bfloat16")
    assert not passes([1000, 1e-9], expected, "bfloat16")


def test_a_float16_gradient_may_overflow_on_its_way_but_a_finite_one_must_be_right(passes):
    expected = gradient(lambda x: x / 1024 * 1024, [1, 1], [1000, 1], "float16")
    assert passes([np.inf, 1], expected, "float16")
    assert not passes([900, 1], expected, "float16")
    assert not passes([1000, np.inf], expected, "float16")


def test_outputs_without_an_upstream_gradient_contribute_nothing():
    evaluation = oracles.evaluate(
        lambda x, unused: (x * 2, x * 3, x > 0),
        {"x": np.ones(1), "unused": np.ones(2)},
        dtype="float64",
        wrt=["x", "unused"],
    )
    for grad_out, wanted in (
        ({"out1": np.ones(1)}, 3),
        ({"out0": np.ones(1), "out1": np.ones(1)}, 5),
        ({}, 0),
    ):
        gradients = evaluation.gradients(grad_out)
        assert (gradients["x"].value, gradients["unused"].value.tolist()) == (wanted, [0, 0])


def test_an_opaque_function_has_no_gradient():
    with pytest.raises(oracles.Unfollowable, match=r"gradient of the opaque function sin.*vjp"):
        gradient(lambda x: oracles.opaque(np.sin, rtol=1e-6)(x), [1], 1)


def test_only_float_arrays_have_gradients():
    with pytest.raises(oracles.DeclarationError, match="'rows'"):
        oracles.evaluate(lambda rows: rows, {"rows": np.arange(2)}, dtype="float32", wrt=["rows"])


def test_a_kernel_may_leave_out_the_gradient_of_a_running_maximum():
    def average(scores):
        top, total, weight = scores[0], 3.0, 1.0
        for score in scores[1:]:
            higher = np.maximum(top, score)
            old, new = np.exp(top - higher), np.exp(score - higher)
            top, total, weight = higher, total * old + 2 * new, weight * old + new
        return total / weight

    evaluation = oracles.evaluate(average, {"scores": np.float32([-8, 0])}, dtype="float32", wrt=["scores"])
    expected = evaluation.gradients({"out": np.float32(1)})["scores"]
    # With the maximum held fixed, the second gradient is a difference of two numbers near 2.
    rounding = np.array([0, 2.0**-22])
    assert not oracles.compare(np.float32(expected.value + rounding), expected).failed
    assert oracles.compare(np.float32(expected.value + 100 * rounding), expected).failed


def test_scores_that_a_backward_pass_computes_again_differ_by_the_error_of_their_whole_sum():
    def attend(q, k, v):
        scores = q @ k.T / 16
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    random = np.random.default_rng(0)
    q, half = 1000 + random.normal(size=(1, 256)), 100 * random.normal(size=(1, 128))
    given = {"q": q, "k": np.hstack([half, -half]), "v": [[1]]}
    inputs = {name: oracles.round_to(values, "float16") for name, values in given.items()}
    evaluation = oracles.evaluate(attend, inputs, dtype="float16", wrt=["v"])
    expected = evaluation.gradients({"out": np.float16([[1]])})["v"]
    # The one weight is exp(score − lse), and the two passes add the score's terms in different orders.
    terms = np.sort(np.float32(inputs["q"][0]) * np.float32(inputs["k"][0]) / 16)
    difference = terms.cumsum()[-1] - random.permutation(terms).cumsum()[-1]
    assert abs(difference) > 0.05
    near, zero = (oracles.compare(np.float16([[x]]), expected) for x in (np.exp(difference), 0))
    assert (near.failed, near.allowances) == (False, ())
    assert zero.allowances == ("recomputed scores",)


def by_where(x, y):
    return np.where(x < y, x, y)


CLIPPED = {
    "policy": lambda least, x: least(x * 3, 3 * np.clip(x, 0.5, 1.25)),
    "value": lambda least, x: -least(-((x + 0.5) ** 2), -((1 + np.clip(x - 1, -0.5, 0.25) + 0.5) ** 2)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("least", [np.minimum, by_where])
@pytest.mark.parametrize("loss", CLIPPED)
def test_arms_that_are_one_function_leave_no_choice_until_they_part(passes, loss, least, dtype):
    def verdicts(x, *answers):
        expected = gradient(lambda x: CLIPPED[loss](least, x), [x], 1, dtype)
        return [passes(answer, expected, dtype) for answer in answers]

    assert verdicts(1, 3, 0, 1.5, 6) == [True, False, False, False]
    assert verdicts(1.25, 0, 3 if loss == "policy" else 3.5) == [True, True]


def test_a_tie_between_other_arrays_stays_a_kink_beside_a_shared_term(passes):
    expected = gradient(lambda x: np.maximum(x[0] + x[1], x[0] + x[2]), [1, 1e-20, 1e-20], 1)
    assert passes([1, 1, 0], expected) and passes([1, 0, 1], expected)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("gate", [np.exp, lambda x: 1 / (1 + np.exp(-x))])
@pytest.mark.parametrize("inside", [False, True])
def test_a_gate_has_the_float32_roundings_of_what_a_chunk_cancels(passes, inside, gate, steps):
    def recall(x):
        state, decays = np.zeros(2), gate(x)
        for step in range(steps):
            state = state * (gate(x[step]) if inside else decays[step]) + np.array([0.3, 0.7])
        return state

    def verdict(first, dtype):
        expected = gradient(recall, [-1] * steps, 1, dtype)
        return passes([first, *expected.value[1:]], expected, dtype)

    assert verdict(5e-7, "float32") and not verdict(2e-5, "float32")
    assert verdict(4e-3, "bfloat16") and not verdict(0.1, "bfloat16")


@pytest.mark.parametrize("inside", [False, True])
def test_so_has_the_gate_of_a_last_state_that_nothing_reads(passes, inside):
    def recall(x):
        state, decays, out = np.ones(2), np.exp(x), []
        for step in range(3):
            out.append(state)
            state = state * (np.exp(x[step]) if inside else decays[step]) + 0.3
        return np.stack(out)

    expected = gradient(recall, [-1, -1, -1], 1)
    assert expected.value[2] == 0
    assert passes(expected.value + np.array([0, 0, 5e-7]), expected)
    assert not passes(expected.value + np.array([0, 0, 1e-4]), expected)


def test_a_step_of_a_gated_recurrence_may_take_two_additions(passes):
    def overwritten(x):
        state = np.zeros(1) * np.exp(x) + 0.3
        return state + (0.7 - state)

    expected = gradient(overwritten, [-1], 1)
    assert passes([3e-7], expected) and not passes([1e-4], expected)


def test_gates_that_are_summed_over_segments_have_the_roundings_of_a_running_sum(passes):
    def decays(x):
        return np.tril(np.exp(np.cumsum(x[:, None] * np.tri(3, k=-1), axis=0)))

    expected = gradient(decays, [-1, -1, -1], 1)
    assert expected.value[0] == 0
    assert passes(expected.value + 2e-7, expected) and not passes(expected.value + 1e-4, expected)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("weight_first", [False, True])
def test_a_norms_weight_gets_room_for_a_saved_output_only_if_that_is_its_input(residual, weight_first):
    def norm(x, w):
        total = x + 0.3
        size = np.sqrt((total * total).mean(-1, keepdims=True))
        return {
            "out": total * w / size if weight_first else total / size * w,
            "total": total if residual else None,
        }

    x, w, upstream = (
        oracles.round_to(np.random.default_rng(0).normal(size=shape), "bfloat16")
        for shape in ((16, 8), 8, (16, 8))
    )
    wide = oracles.Precision(compute="float32")
    evaluation = oracles.evaluate(norm, {"x": x, "w": w}, dtype="bfloat16", precision=wide, wrt=["x", "w"])
    gradients = evaluation.gradients(dict.fromkeys(evaluation.outputs, upstream))

    def passes(name, factor):
        expected = gradients[name]
        return not oracles.compare(np.float32(expected.value * factor), expected).failed

    assert passes("w", 1) and passes("x", 1.002) and passes("w", 1.002) == residual


@pytest.mark.parametrize("masked", [lambda keep, x: keep * x, lambda keep, x: np.where(keep, x, 0)])
def test_a_bound_on_a_rounded_number_is_no_kink(passes, masked):
    expected = gradient(lambda x: masked(np.floor(x) + 1 >= 0, x), [-0.5], 1)
    assert passes(1, expected) and not passes(0, expected) and not passes(0.5, expected)


@pytest.mark.parametrize(
    "kinked", [abs, lambda d: np.maximum(d, 0) * 2 - d, lambda d: np.where(d > 0, d, -d)]
)
def test_an_element_less_itself_is_no_kink_but_one_less_its_equal_is(passes, kinked):
    def pairs(x):
        return kinked(x[:, None] - x) * 0.3

    apart = gradient(pairs, [1, 2], [[9, 1], [0, 9]])
    assert passes([-0.3, 0.3], apart) and not passes([0, 0], apart)
    equal = gradient(pairs, [1, 1], [[9, 1], [0, 9]])
    assert passes([-0.3, 0.3], equal) and passes([0.3, -0.3], equal)


def test_a_gate_has_those_roundings_where_the_state_and_its_gradient_cancel_in_turn(passes):
    def truth(g, x):
        first = np.zeros(1) * np.exp(g[0]) + x[0]
        return np.stack([first, first * np.exp(g[1]) + x[1]])

    inputs = {"g": np.float32([0, 0]), "x": np.float32([[1.1], [-1.1]])}
    evaluation = oracles.evaluate(truth, inputs, dtype="float32", wrt=["g"])
    expected = evaluation.gradients({"out": np.float32([[1.3], [-1.3]])})["g"]
    assert [passes([first, expected.value[1]], expected) for first in (2e-7, 2e-5)] == [True, False]


def test_a_kernel_may_scale_the_upstream_gradient_before_a_product_and_round_it():
    """Against equal values, a gradient whose rows cancel keeps the roundings of its terms."""
    random = np.random.default_rng(0)
    half = oracles.round_to(random.normal(size=(16, 12)), "bfloat16").astype(float)
    upstream = oracles.round_to(np.hstack([half, -half.sum(1, keepdims=True)]), "bfloat16")
    inputs = {
        "s": oracles.round_to(half[:, :8], "bfloat16"),
        "v": oracles.round_to(np.ones((8, 13)), "bfloat16"),
    }
    evaluation = oracles.evaluate(lambda s, v: (s * 0.3) @ v, inputs, dtype="bfloat16", wrt=["s"])
    expected = evaluation.gradients({"out": upstream})["s"]
    got = oracles.round_to(upstream.astype(float) * 0.3, "bfloat16").astype(float) @ np.ones((13, 8))
    verdicts = (oracles.compare(oracles.round_to(each, "bfloat16"), expected) for each in (got, got + 0.1))
    assert [each.failed for each in verdicts] == [False, True]


def log_sum_exp(x):
    return x.max() + np.log(np.exp(x - x.max()).sum())


@pytest.mark.parametrize("x", [[1024, 1024], [-146.93, -155.76], [1, 2]])
def test_weights_may_come_from_a_saved_log_sum_exp_that_has_the_maximum_in_it(passes, x):
    expected, x = gradient(lambda x: log_sum_exp(x) - x[0], x, 1), np.float32(x)
    got = np.exp(x - log_sum_exp(x)) - np.float32([1, 0])
    assert passes(got, expected) and not passes(got + abs(x).max() * 3e-6 + 1e-5, expected)


@pytest.mark.parametrize(("compute", "legal"), [(None, True), ("float32", False)])
def test_a_backward_pass_may_round_its_scores_otherwise_than_the_forward_did(compute, legal):
    """As Triton's tutorial does, which scales the keys and rounds them there alone."""

    def attention(q, k, v):
        scores = q @ k.T * 0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    random, scale = np.random.default_rng(0), 0.5 / np.log(2)
    q, k, v = random.integers(-8, 8, (64, 64)), random.integers(1, 4, (64, 64)), random.normal(size=(64, 8))
    inputs = {name: np.float16(each) for name, each in zip("qkv", (q, k, v), strict=True)}
    precision = oracles.Precision(compute=compute)
    evaluation = oracles.evaluate(attention, inputs, dtype="float16", precision=precision, wrt=["v"])
    expected = evaluation.gradients({"out": np.ones((64, 8), np.float16)})["v"]
    weights = np.exp2(q @ np.float16(k * scale).T - np.logaddexp2.reduce(q @ k.T * scale, -1, keepdims=True))
    comparison = oracles.compare(got := np.float16(weights.T @ np.ones((64, 8))), expected)
    assert (not comparison.failed, "recomputed scores" in comparison.allowances) == (legal, legal)
    assert oracles.compare(got * np.float16(1.5), expected).failed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("score", "legal"), [(1000, False), (2000, True)])
def test_recomputed_weights_may_overflow_only_where_a_scores_roundings_can(passes, dtype, score, legal):
    def attention(x):
        scores = np.full((1, 1), float(score)) @ np.array([[1.0, 0.5]])
        weights = np.exp(scores - scores.max())
        return weights / weights.sum() @ x

    assert passes([np.inf, 0], gradient(attention, [1, 1], 1, dtype), dtype) == legal


@pytest.mark.parametrize(
    ("compute", "term", "legal"), [(None, 300, True), (None, 100, False), ("float32", 300, False)]
)
def test_the_terms_of_a_broadcast_operands_gradient_may_overflow_float16(passes, compute, term, legal):
    inputs = {"w": np.float16([0.01]), "x": np.float16([[term], [1 - term]])}
    precision = oracles.Precision(compute=compute)
    evaluation = oracles.evaluate(lambda w, x: w * x, inputs, dtype="float16", precision=precision, wrt=["w"])
    assert (
        passes([np.inf], evaluation.gradients({"out": np.float16([[300], [300]])})["w"], "float16") == legal
    )


@pytest.mark.parametrize("joined", [False, True])
def test_a_paths_weights_may_come_from_its_forward_and_backward_scores(joined):
    """The last step of a transducer's loss, whose weight exp(α + β − total) is 1 in truth."""

    def loss(logits):
        steps = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[:, 0]
        return -(np.logaddexp(steps[0], steps[1]) if joined else steps[0] + steps[1]) - steps[2]

    logits = np.float32([[-8, 8], [-8, 7], [-8, 8]])
    evaluation = oracles.evaluate(loss, {"logits": logits}, dtype="float32", wrt=["logits"])
    expected = evaluation.gradients({"out": np.float32(1)})["logits"]
    ulp = np.spacing(np.float32(evaluation.outputs["out"].value))
    assert not oracles.compare(np.float32(expected.value * np.exp(2.0 * ulp)), expected).failed
    assert oracles.compare(np.float32(expected.value * 1.0002), expected).failed
