"""Each allowance lets one correct kernel through, under its own name, and excuses nothing beside it."""

import functools

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.allowances import ALLOWANCES, ANY_WINNER, TIED_INDEX
from kernfuzz_oracles.comparison import widest
from kernfuzz_oracles.evaluation import Setting, evaluate_in
from kernfuzz_oracles.expected import ask, budget_of
from kernfuzz_oracles.readings.repeats import piling_up
from kernfuzz_oracles.truths.normalization import layer_norm
from kernfuzz_oracles.truths.windows import max_pool2d

NAN, INF = np.nan, np.inf
SAMPLES = np.random.default_rng(3).normal(size=1001)


def resize(x, dtype=np.float64, floor=np.floor):
    source = np.arange(999).astype(dtype) * dtype(1000 / 999)
    low = floor(source).astype(int)
    share = source - low.astype(dtype)
    return x[low] * (1 - share) + x[low + 1] * share


def residual_norm(x):
    total = x + x
    return {"total": total, "out": total / np.sqrt((total * total).mean(-1, keepdims=True))}


def settling(x):
    state = 0
    for row in x:
        state = 2 * row - 2 * state + state * 1.9
    return state


def pooled_with_ties(seed):
    """Overlapping windows, and the gradient of a kernel that takes the first maximum of each."""
    random = np.random.default_rng(seed)
    x, upstream = random.integers(1, 3, (1, 1, 20, 20)), random.integers(1, 4, (1, 1, 21, 21))
    padded, gradient = np.pad(x[0, 0], 1), np.zeros((22, 22))
    for (row, column), part in np.ndenumerate(upstream[0, 0]):
        down, across = divmod(padded[row : row + 2, column : column + 2].argmax(), 2)
        gradient[row + down, column + across] += part
    right = gradient[None, None, 1:-1, 1:-1]
    return case(lambda x: max_pool2d(x, 2, 1, 1), x, right, [right + 13], upstream=upstream.tolist())


def forgetting(x):
    """Each key takes back nearly all that the state holds."""
    state, decay = x[:1], x[1]
    for key in x[2:]:
        state = state * decay - np.outer(key, key @ state)
    return state


def gated(x):
    state = np.zeros(1)
    for gate in np.exp(x):
        state = state * gate + 1
    return state


def attending(x):
    scores = np.full((1, 1), 100.1) @ np.ones((1, 2))
    weights = np.exp(scores - scores.max())
    return weights / weights.sum() @ x


def weighing(x):
    weights = np.exp(x - x.max())
    return (weights / weights.sum()).sum(keepdims=True)


def normalised(x):
    """The one score cancels to a fiftieth of its terms, and the result is 3 whatever its error."""
    scores = x[:1] @ x[1:].T
    return scores @ np.full((1, 1), 3.0) / np.maximum(abs(scores.sum(-1, keepdims=True)), 1e-6)


def turning(x):
    a, b = x[:1], x[1:2]
    for angle in x[2:]:
        a, b = a * np.cos(angle) - b * np.sin(angle), b * np.cos(angle) + a * np.sin(angle)
    return np.concatenate([a, b])


def case(truth, x, right, wrong, dtype="float32", upstream=None, **tolerance):
    return truth, x, right, wrong, dtype, upstream, tolerance


RESIZED = resize(SAMPLES.astype(np.float32), np.float32)
CASES = {
    "regrouped product": case(
        lambda x: x[0] / x[1] * x[2], [[2.0**60, 1], [2.0**60, 1], [2.0**-100, 1]], [0, 1], [[0, 0], [1, 1]]
    ),
    "interpolation weight": case(resize, SAMPLES, RESIZED, [RESIZED + 0.01]),
    # A mean of 13 times 13. A sum of zeros stays exact, and a large one is off by a whole ulp.
    "rescaled integers": case(
        lambda x: x.sum(-1),
        [[2] * 12 + [4], [0] * 13, [1e6] * 13],
        [28.0000019, 0, 13e6 + 1],
        [[28.001, 0, 13e6], [28, 1e-9, 13e6], [28, 0, 13e6 + 8]],
    ),
    "copied branch": case(
        lambda x: np.where(x > 3, x, x * (x + 3) / 6), [28.254923, 1.5], [28.254925, 1.125], [[28.255, 1.125]]
    ),
    "kink": case(lambda x: np.maximum(x, 0), [0, 1], [2, 2], [[2, 0], [3, 2]], upstream=[2, 2], rtol=1e-3),
    "vanished quotient": case(
        lambda x: 6e4 / (x * x), [300, 200], [0, 1.5], [[0, 0], [-0.6, 1.5], [0.3, 1.5]], "float16"
    ),
    "stored overflow": case(
        residual_norm,
        [[4e4, 4e4], [1, 1]],
        [[0, NAN], [1, 1]],
        [[[1, 1], [0, 1]], [[1, 1], [NAN, 1]]],
        "float16",
    ),
    "like choices": pooled_with_ties(17),
    # The truth is 0.5455. Its estimate of 0.013 becomes √60 times that.
    "repeated tokens": case(settling, [[0.3, 0.3]] * 60, [0.57, 0.52], [[0.66, 0.545]], "float16"),
    # The truth is 9e-08, and a chunk's sum of the first state and its corrections is off by a rounding of 1.
    "cancelled state": case(forgetting, [[1], [0.9997], [1], [1]], [[-6e-8]], [[[3e-6]]]),
    # The truth is 1.951549. Six gates of −8 sum to a G whose last digit is worth 4e-06.
    "summed gates": case(gated, [-8] * 6 + [-0.05], [1.951553], [[1.9516]]),
    # No state meets the first gate, so its gradient is 0. The products that cancel there are about 1.
    "cancelled gate": case(gated, [-1, -1], [0.004, 0.368], [[0.1, 0.368], [0, 0]], "bfloat16", [1]),
    # The weights add up to 1, but scores of 100 are off by 0.1 if they are computed again.
    "recomputed scores": case(attending, [1, 1], [0.6, 0.6], [[0.5, 2], [0.5, NAN]], "float16", [1]),
    # The weights add up to 1 whatever x is. The second is 1e-07, and a sigmoid's 1 − s is off by half that.
    "merged blocks": case(weighing, [8, -8], [0, 6e-8], [[0, 1e-6]], upstream=[1]),
    "unformed scores": case(normalised, [[1.1, 1.1], [0.7, -0.672]], [[3.1]], [[[3.9]]], "float16"),
    # Neither step turns the state, but a kernel may have turned both ends by the angles before them.
    "summed angles": case(turning, [1.1, 0, 0, 0], [1.1, 1e-3], [[1.1, 0.03]], "float16"),
    # Torch's group norm gives 512 for the first row. The second is as large, and its variance is no noise.
    "constant row": case(
        lambda x: layer_norm(x, 1, -8)[:, 0], [[-8e7, -8e7], [-8e7, 8e7]], [512, -9], [[512, 512]]
    ),
    "float16 operand": case(
        lambda x: (x * x) @ np.full((1, 1), 2.0**-10),
        [[512], [32]],
        [[INF], [1]],
        [[[9], [1]], [[256], [INF]]],
        "float16",
    ),
    "float16 gradient": case(
        lambda x: x / 1024 * 1024, [1, 1], [INF, 1], [[900, 1], [1000, INF]], "float16", [1000, 1]
    ),
    "spelled sigmoid": case(
        lambda x: x / (1 + np.exp(-x)), [-100, 0], [NAN, 0.5], [[1, 0.5], [0, NAN]], upstream=[1, 1]
    ),
    "extreme inputs": case(lambda x: x * 0.3, [3e37, 1], [NAN, 0.3], [[9e36, NAN], [1e36, 0.3]]),
    "unsteady step": case(
        lambda x: 1 / (x * 1.1 - 1.1 + 1e-9), [1, 2], [INF, 1 / 1.1], [[1e9, INF], [1e9, NAN]]
    ),
    TIED_INDEX: case(lambda x: np.argmax(x), [7, 0, 7], 2, [1]),
    ANY_WINNER: case(lambda x: oracles.any_winner(np.zeros(1), [0, 0], x), [3, 4], [3], [[7]]),
}


def test_every_allowance_has_a_kernel_that_needs_it():
    elsewhere = {"rounded option", "running exponent"}  # in test_rounded_options.py and test_library_forms.py
    elsewhere |= {"summed output"}  # below
    elsewhere |= {"subnormal operand", "fp8 sums", "split product"}  # in test_hardware_arithmetic.py
    assert set(CASES) | elsewhere == {allowance.name for allowance in ALLOWANCES} | {TIED_INDEX, ANY_WINNER}


@pytest.mark.parametrize("name", CASES)
def test_an_allowance_is_counted_and_is_narrow(name):
    truth, x, right, wrong, dtype, upstream, tolerance = CASES[name]
    setting, inputs = Setting(["x"], lambda output: dtype), {"x": oracles.round_to(x, dtype)}
    evaluation = evaluate_in(setting, truth, inputs, dtype=dtype, wrt=["x"] if upstream else [])
    expected = evaluation.outputs["out"]
    if upstream:
        expected = evaluation.gradients({"out": oracles.round_to(upstream, dtype)})["x"]

    def compare(got):
        return oracles.compare(oracles.round_to(got, dtype), expected, **tolerance)

    assert (compare(right).failed, compare(right).allowances) == (False, (name,))
    if name in ("rescaled integers", "copied branch"):  # a script must let the mended kernel pass too
        got = oracles.round_to(right, dtype)
        assert (abs(got - expected.value) <= widest(got, expected, rtol=None, atol=None)).all()
    assert (compare(expected.value).failed, compare(expected.value).allowances) == (False, ())
    assert all(compare(got).failed for got in wrong)


def excused(truth, x, got, dtype="float32", upstream=None):
    """The allowances that a result passes by, or None."""
    inputs = {"x": oracles.round_to(x, dtype)}
    evaluation = evaluate_in(Setting(["x"]), truth, inputs, dtype=dtype, wrt=["x"] if upstream else [])
    expected = evaluation.outputs["out"]
    if upstream:
        expected = evaluation.gradients({"out": oracles.round_to(upstream, dtype)})["x"]
    comparison = oracles.compare(oracles.round_to(got, dtype), expected)
    return None if comparison.failed else comparison.allowances


def test_a_constant_row_in_16_bits_has_the_roundings_of_the_registers(expect, passes):
    def normed(level):
        return expect(lambda x: layer_norm(x, 1, -16), [[level]], dtype="bfloat16")

    assert passes(-32, normed(2.0**20), "bfloat16")
    assert not passes(-32, normed(2.0**10), "bfloat16")


def test_a_constant_row_gives_a_bias_no_room_to_be_summed_in_16_bits():
    inputs = {"x": oracles.round_to([[0]] * 3, "bfloat16"), "bias": oracles.round_to([0], "bfloat16")}
    evaluation = oracles.evaluate(
        lambda x, bias: layer_norm(x, 1, bias), inputs, dtype="bfloat16", wrt=["x", "bias"]
    )
    upstream = oracles.round_to([[0.0508], [-0.0062], [-0.0449]], "bfloat16")
    expected = evaluation.gradients({"out": upstream})["bias"]
    assert not oracles.compare(oracles.round_to(expected.value, "bfloat16"), expected).failed
    assert oracles.compare(upstream[0] + upstream[1] + upstream[2], expected).failed


def test_a_masked_zero_may_be_nan_only_where_the_truths_products_overflow():
    def truth(x):
        return np.triu(x[:, None] * 8192.1 * x, 1)

    assert excused(truth, [3e37, 0], [[NAN, 0], [0, 0]]) == ("extreme inputs",)
    assert excused(truth, [3e37, 0], [[1, 0], [0, 0]]) is None
    assert excused(truth, [4e4, 0], [[NAN, 0], [0, 0]]) is None


def test_so_may_a_sum_whose_terms_are_all_masked():
    def truth(x):
        return np.tril(x[:, :1] * 8192.1 * x[:, 0], -1) @ x[:, 1:]

    assert excused(truth, [[3e37, 1], [0, 2]], [[NAN], [0]]) == ("extreme inputs",)
    assert excused(truth, [[4e4, 1], [0, 2]], [[NAN], [0]]) is None


def test_the_gradient_of_an_inverse_may_overflow_from_half_the_range():
    x, nan = [[1536, 1], [1, 1536]], np.full((2, 2), NAN)
    assert excused(lambda x: np.linalg.inv(x), x, nan, upstream=[[0, 1e30], [0, 0]]) == ("extreme inputs",)
    assert excused(lambda x: np.linalg.inv(x), x, nan, upstream=[[0, 1e15], [0, 0]]) is None


def scattered(weights, v):
    out = np.zeros((1, *v.shape[1:]))
    np.add.at(out, np.zeros(len(v), int), weights[..., None] * v)
    return out[0]


@pytest.mark.parametrize("steadied", [False, True])
@pytest.mark.parametrize(
    "mean", [functools.partial(np.einsum, "nh,nhd->hd"), lambda p, v: (p[..., None] * v).sum(0), scattered]
)
def test_a_backward_pass_may_read_an_output_that_summed_equal_terms_in_turn(mean, steadied):
    def truth(s, v):
        weights = np.exp(s - s.max(0) if steadied else s)
        return mean(weights / weights.sum(0), v)

    random, count, heads = np.random.default_rng(0), 500, 30
    row = random.normal(size=(1, heads, 1)) + random.normal(size=(1, heads, 2)) / 100
    inputs = {"s": np.zeros((count, heads), "float32"), "v": np.float32(row).repeat(count, 0)}
    grad = np.float32(random.normal(size=(heads, 1)) * [1, -1])
    expected = oracles.evaluate(truth, inputs, dtype="float32", wrt=["s"]).gradients({"out": grad})["s"]

    def compare(out):
        return oracles.compare(((grad * inputs["v"]).sum(-1) - (grad * out).sum(-1)) / count, expected)

    out = inputs["v"].cumsum(0)[-1] / count
    assert (compare(out).failed, compare(out).allowances) == (False, () if steadied else ("summed output",))
    assert compare(out.astype("float16").astype("float32")).failed


def test_an_overflow_in_bfloat16_is_not_named_after_float16():
    def truth(x):
        return (x * x) @ np.full((1, 1), 2.0**-10)

    assert excused(truth, [[1e19]], [[INF]], "bfloat16") == ("extreme inputs",)


@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", 250), ("float16", 2000), ("float32", 2**21)])
def test_rescaled_integers_never_hide_one_dropped_term(dtype, count):
    inputs = {"x": oracles.round_to(np.ones(count), dtype)}
    expected = oracles.evaluate(lambda x: x.sum(keepdims=True), inputs, dtype=dtype).outputs["out"]
    verdicts = [oracles.compare(oracles.round_to([n], dtype), expected).failed for n in (count, count - 1)]
    assert verdicts == [False, True]
    assert widest(oracles.round_to([count], dtype), expected, rtol=None, atol=None) < 1


def test_a_selection_among_inputs_and_constants_stays_exact(expect, passes):
    expected = expect(lambda x: np.concatenate([np.where(x > 3, x, 0), x * 0.3]), [28.254923])
    assert passes([28.254923, 8.476477], expected) and not passes([28.254925, 8.476477], expected)


@pytest.mark.parametrize("seed", [12, 22, 52, 53])
def test_tied_windows_may_choose_so_that_gradients_of_one_sign_meet(seed):
    random = np.random.default_rng(seed)
    x, upstream = np.float32(random.integers(0, 40, (40, 40))), np.float32(random.normal(size=(38, 38)))
    gradient = np.zeros_like(x)
    for (row, column), part in np.ndenumerate(upstream):
        window = x[row : row + 3, column : column + 3].ravel()
        down, across = divmod(np.flatnonzero(window == window.max())[0 if part > 0 else -1], 3)
        gradient[row + down, column + across] += part
    evaluation = oracles.evaluate(
        lambda x: max_pool2d(x[None, None], 3, 1, 0)[0, 0], {"x": x}, dtype="float32", wrt=["x"]
    )
    expected = evaluation.gradients({"out": upstream})["x"]
    assert not oracles.compare(gradient, expected).failed
    assert oracles.compare(gradient * np.float32(1.01), expected).failed


def test_a_gradient_that_goes_whole_to_one_maximum_is_not_rounded_on_its_way():
    x, upstream = (oracles.round_to(a, "bfloat16") for a in ([[[[0]]]], [[[[1.06, 1.12], [-1.06, -1.12]]]]))
    evaluation = oracles.evaluate(lambda x: max_pool2d(x, 2, 1, 1), {"x": x}, dtype="bfloat16", wrt=["x"])
    assert evaluation.gradients({"out": upstream})["x"].radius < 1e-5


def test_a_truth_may_call_a_function_that_has_no_module(expect, passes):
    space = {}
    exec("def twice(x): return 2 * x\ndef truth(x): return twice(x)", space)
    assert passes([2, 4], expect(space["truth"], [1, 2]))


def test_inputs_that_the_user_gave_are_not_extreme(expect, passes):
    assert not passes([NAN, 0.3], expect(lambda x: x * 0.3, [3e37, 1]))


@pytest.mark.parametrize("shape", [(), (16,)])
def test_an_overflow_in_a_condition_excuses_nan_and_one_in_an_untaken_branch_does_not(expect, passes, shape):
    def clipped(x, p):
        size, most = np.sqrt((x * x).sum()), 0.1 * np.maximum(np.sqrt((p * p).sum()), 1e-3)
        return (
            np.where(np.broadcast_to(size < most, shape), x, x * (most / np.maximum(size, 1e-6))) / 2 - x * 4
        )

    expected = expect(clipped, [2.0**62] * 16, [2.0**68])
    assert passes([NAN] * 16, expected) and not passes([0] * 16, expected)
    assert not passes([INF], expect(lambda x: np.where(x > 20, x, np.log1p(np.exp(x))), [100]))


@pytest.mark.parametrize(
    ("combined", "legal"),
    [
        (lambda small, x: ~~small, True),
        (lambda small, x: small & (x > 0), True),
        (lambda small, x: np.all(small | (x < 0)), True),
        (lambda small, x: small | (x > 0), False),
    ],
)
def test_an_overflow_in_a_condition_counts_where_it_decides_the_logic(expect, passes, combined, legal):
    def clipped(x, p):
        size, most = np.sqrt((x * x).sum()), 0.1 * np.sqrt((p * p).sum())
        return np.where(combined(size < most, x), x, x * (most / size)) / 2 - x * 4

    assert passes([NAN] * 16, expect(clipped, [2.0**62] * 16, [2.0**68])) == legal


def test_an_interpolation_is_known_however_its_floor_is_spelled(expect, passes):
    assert passes(RESIZED, expect(lambda x: resize(x, floor=lambda source: source), SAMPLES))


def test_a_factor_is_no_interpolation_weight(expect, passes):
    assert not passes(
        SAMPLES[:900] * 0.30003, expect(lambda x: x[: int(np.floor(1001 * 0.9))] * 0.3, SAMPLES)
    )


def test_nor_are_the_factors_of_means_over_several_lengths(expect, passes):
    expected = expect(lambda x: np.stack([x[:3].mean(), x[3:8].mean()]), SAMPLES)
    assert passes(expected.value, expected) and not passes(expected.value + 2e-5, expected)


def test_nor_is_one_that_scales_each_row_of_a_loop(expect, passes):
    expected = expect(lambda x: np.stack([row * 0.3 for row in x]), SAMPLES[:1000].reshape(500, 2))
    assert passes(expected.value, expected) and not passes(expected.value + 1e-5, expected)


def test_the_decay_of_a_recurrence_is_no_interpolation_weight(expect, passes):
    def average(x):
        mean, out = 0, []
        for row in x:
            out.append(mean := 0.9 * mean + 0.1 * row)
        return np.stack(out)

    x = np.float32(SAMPLES[:1000].reshape(125, 8))
    expected = expect(average, x)
    assert passes(average(x), expected) and not passes(average(x) * 1.0002, expected)


@pytest.mark.parametrize("first", [0.0, 1e-12])
def test_nor_is_its_first_state(first, expect, passes):
    def gated_sum(x, gates):
        state = np.full(8, first)
        for row, gate in zip(x, gates, strict=True):
            state = state * gate + row
        return state

    x, gates = np.float32(SAMPLES[:32].reshape(4, 8) * 1e-12), np.full((4, 8), 0.9, np.float32)
    expected = expect(gated_sum, x, gates)
    assert passes(gated_sum(x, gates), expected) and not passes(gated_sum(x, gates) * 1.01, expected)


@pytest.mark.parametrize(("shift", "repeats"), [(0, False), (100, True)])
def test_keys_that_point_one_way_are_repeated_tokens_and_gates_near_one_are_not(shift, repeats):
    def recall(keys, gates):
        state, keys = np.ones(16), keys / np.linalg.norm(keys, axis=-1, keepdims=True)
        for key, gate in zip(keys, gates, strict=True):
            state = state * gate + key * (1 - key @ state)
        return state

    rows = SAMPLES[:960].reshape(60, 16)
    inputs = {"keys": np.float32(rows + shift), "gates": np.float32(0.99 + rows / 1000)}
    expected = oracles.evaluate(recall, inputs, dtype="float32").outputs["out"]
    got = np.float32(expected.value + 5 * budget_of(expected).confirmed)
    assert oracles.compare(got, expected).failed != repeats


UPDATES = {
    "feedback": (True, lambda s, key, decay: decay[:, None] * s - np.outer(key, key @ s)),
    "summed": (True, lambda s, key, decay: s * decay - key[:, None] * (key[:, None] * s).sum(0)),
    "transition": (True, lambda s, key, decay: (np.diag(decay) - np.outer(key, key)) @ s),
    "from the right": (True, lambda s, key, decay: (s.T @ (np.diag(decay) - np.outer(key, key))).T),
    "decay": (False, lambda s, key, decay: s * (1 - decay)),
    "decay by a matrix": (False, lambda s, key, decay: np.diag(1 - decay) @ s),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_state_that_was_cancelled_keeps_a_rounding_and_one_that_decayed_does_not(name, expect, passes):
    cancels, update = UPDATES[name]
    inputs = [[1, 1], [0, 0]], [1, 0], [0.9997] * 2
    expected = expect(lambda s, *step: update(update(s, *step), *step), *inputs)
    rounding = np.array([[2.0**-23], [0]])
    assert passes(expected.value + rounding, expected) == cancels
    assert not passes(expected.value + 30 * rounding, expected)


def test_one_column_of_a_state_may_be_cancelled_while_another_is_filled(expect, passes):
    def truth(state, key, decay, filling):
        update = UPDATES["transition"][1]
        return update(update(state, key, decay) + filling, key, decay)

    expected = expect(truth, [[0, 1]], [1], [0.9997], [[1, 0]])
    assert passes(expected.value + 2.0**-23, expected) and not passes(expected.value + 2.0**-18, expected)


@pytest.mark.parametrize(("second", "cancels"), [(-0.5, True), (0.5, False)])
def test_a_gates_gradient_has_the_roundings_of_its_terms_where_both_its_factors_cancel(second, cancels):
    def decaying(x, gates):
        state, out = 0, []
        for row, gate in zip(x, gates, strict=True):
            out.append(state := state * gate + row)
        return np.stack(out)

    def gate_gradient(scale):
        given = {"x": [[1.1], [second * 1.1], [0], [0]], "gates": [[0.5]] * 4}
        inputs = {name: np.float32(values) for name, values in given.items()}
        evaluation = oracles.evaluate(decaying, inputs, dtype="float32", wrt=["gates"])
        expected = evaluation.gradients({"out": np.float32([[0], [0], [second * 1.1], [1.1]])})["gates"]
        error = np.array([[0], [0], [scale * 2.0**-24], [0]])
        return oracles.compare(np.float32(expected.value + error), expected)

    assert not gate_gradient(1).failed and gate_gradient(100).failed
    assert ("cancelled state" in gate_gradient(1).allowances) == cancels


@pytest.mark.parametrize(("spoilt", "legal"), [((0, 0), True), ((2, 0), True), ((0, 1), False)])
def test_a_chunked_recurrence_may_overflow_at_earlier_steps_but_not_in_other_channels(spoilt, legal):
    def truth(x):
        state, out = 0, []
        for row in x:
            out.append(state := state * 0.3 + row)
        return np.stack(out)

    x = np.float32([[1, 1], [1, 1], [1e38, 1]])
    expected = evaluate_in(Setting(["x"]), truth, {"x": x}, dtype="float32").outputs["out"]
    got = expected.value.astype(np.float32)
    got[spoilt] = NAN
    assert oracles.compare(got, expected).failed != legal


STEPS = {
    "delta rule": (64, lambda s, key: s + np.outer(key, 1 - key @ s)),
    "its matrix": (64, lambda s, key: (np.eye(20) - np.outer(key, key)) @ s + key[:, None]),
    "no feedback": (8, lambda s, key: s * 0.5 + key[:, None]),
    "no chunked form": (8, lambda s, key: s * 0.5 + np.tanh(np.outer(key, key @ s) / 8 + 1)),
}


@pytest.mark.parametrize("name", STEPS)
def test_equal_tokens_add_up_in_full_only_where_the_loop_corrects_itself(name):
    factor, step = STEPS[name]

    def factor_for(keys):
        inputs = {"keys": np.float32(keys), "s": np.full((20, 12), 0.3, np.float32)}
        evaluation = oracles.evaluate(
            lambda keys, s: functools.reduce(step, keys, s), inputs, dtype="float32"
        )
        return piling_up(budget_of(evaluation.outputs["out"]).results.nodes)

    assert factor_for(np.full((70, 20), 0.2)) == factor
    assert factor_for(SAMPLES[:1000].reshape(50, 20) / 5) == 1


def test_a_row_that_is_read_in_several_shapes_is_no_repeated_token():
    def truth(rows):
        return sum((row * row[None] * row[None, None] * row[None, None, None])[0, 0, 0] for row in rows)

    expected = oracles.evaluate(truth, {"rows": np.float32(SAMPLES[:80].reshape(8, 10))}, dtype="float32")
    assert ask(expected.outputs["out"], "repeated") is None


def test_a_chunked_delta_rule_may_lose_its_first_gates_gradient_to_equal_tokens():
    """fla-core's chunk_gated_delta_rule is off by 237 on such a case."""

    def truth(g, keys, state):
        out = []
        for gate, key in zip(np.exp(g), keys, strict=True):
            out.append((state := STEPS["delta rule"][1](state * gate, key)).sum(0) * -0.326)
        return np.stack(out)

    given = {"g": np.zeros(63), "keys": np.full((63, 20), 0.2), "state": np.ones((20, 12))}
    inputs = {name: oracles.round_to(values, "bfloat16") for name, values in given.items()}
    evaluation = oracles.evaluate(truth, inputs, dtype="bfloat16", wrt=["g"])
    expected = evaluation.gradients({"out": oracles.round_to(np.full((63, 12), -3), "bfloat16")})["g"]
    near, far = (expected.value - error * (np.arange(63) == 0) for error in (237, 4740))
    assert oracles.compare(oracles.round_to(near, "bfloat16"), expected).allowances == ("repeated tokens",)
    assert [oracles.compare(oracles.round_to(got, "bfloat16"), expected).failed for got in (near, far)] == [
        0,
        1,
    ]


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_transition_keeps_what_a_state_held_across_a_step_that_leaves_it_alone(batch, expect, passes):
    def truth(state, keys):
        for key in keys:
            state = (np.eye(2) - key[..., :, None] * key[..., None, :]) @ state
        return state

    keys = np.reshape([[1.0, 0], [0, 1], [0, 0], [1, 0]], (4, *batch, 2))
    expected = expect(truth, np.ones((*batch, 2, 1)), keys)
    rounding = np.full((*batch, 2, 1), 2.0**-24, np.float32)
    assert passes(rounding, expected) and not passes(1000 * rounding, expected)


@pytest.mark.parametrize(("x", "judged"), [(2.0**118, False), (2.0**18, True)])
def test_a_clamp_does_not_undo_a_quotient_by_an_overflow(expect, passes, x, judged):
    def truth(x, w):
        return np.clip(x * (1 / np.sqrt(x * x + 1e-6)) * w * 2.0**13, -448, 448)

    assert passes([0], expect(truth, [x], [2.0**125], dtype="bfloat16")) != judged
