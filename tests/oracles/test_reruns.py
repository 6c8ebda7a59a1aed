"""Deep ops are judged by noisy reruns, where the forward bound has long since passed their values."""

import tracemalloc

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.errors import GraphTooLarge
from kernfuzz_oracles.evaluation import Setting, evaluate_in
from kernfuzz_oracles.expected import budget_of

WIDTH = 16


def delta_rule(q, k, v, low=lambda x: x, forgets_at=None):
    state, out = np.zeros((WIDTH, WIDTH), q.dtype), []
    for step in range(len(q)):
        state = state * (step != forgets_at)
        state = state + k[step][:, None] * low(v[step] - k[step] @ low(state))
        out.append(q[step] @ low(state))
    return np.stack(out)


def tokens(dtype, length=128):
    q, k, v = np.random.default_rng(0).normal(size=(3, length, WIDTH))
    arrays = {"q": q, "k": k / np.linalg.norm(k, axis=-1, keepdims=True), "v": v}
    return {name: oracles.round_to(array, dtype) for name, array in arrays.items()}


def kernel(inputs, dtype, **options):
    wide = {name: array.astype(np.float32) for name, array in inputs.items()}
    out = delta_rule(**wide, low=lambda x: oracles.round_to(x, dtype).astype(np.float32), **options)
    return oracles.round_to(out, dtype)


@pytest.mark.parametrize(("dtype", "slack"), [("float32", 1e-3), ("float16", 0.06), ("bfloat16", 0.4)])
def test_a_long_recurrence_is_judged_and_a_lost_state_is_found(dtype, slack):
    inputs = tokens(dtype)
    expected = oracles.evaluate(delta_rule, inputs, dtype=dtype).outputs["out"]
    assert np.median(budget_of(expected).bound) > 1e3
    honest = oracles.compare(kernel(inputs, dtype), expected)
    assert not (honest.failed or honest.estimated)
    assert honest.judged > 0.75 * honest.elements and honest.slack < slack
    faulty = oracles.compare(kernel(inputs, dtype, forgets_at=100), expected)
    assert faulty.failed and faulty.estimated
    assert not faulty.wrong[:100].any()


def test_the_gradient_of_a_long_recurrence_is_judged():
    torch, inputs = pytest.importorskip("torch"), tokens("float32", 64)
    upstream = inputs["v"][::-1].copy()
    expected = oracles.evaluate(delta_rule, inputs, dtype="float32", wrt=["k"]).gradients({"out": upstream})[
        "k"
    ]

    def gradient(cut):
        q, k, v = (torch.tensor(array, requires_grad=True) for array in inputs.values())
        state, out = torch.zeros(WIDTH, WIDTH), []
        for step in range(64):
            state = state.detach() if step == cut else state
            state = state + torch.outer(k[step], v[step] - k[step] @ state)
            out.append(q[step] @ state)
        return torch.autograd.grad(torch.stack(out), k, torch.tensor(upstream))[0].numpy()

    honest = oracles.compare(gradient(None), expected)
    assert not honest.failed and honest.judged > 0.99 * honest.elements
    assert oracles.compare(gradient(32), expected).failed


def test_a_failure_beyond_the_bound_takes_no_rerun_and_is_no_estimate(expect):
    expected = expect(lambda x: x @ x.T, np.random.default_rng(0).normal(size=(8, 512)))
    comparison = oracles.compare(np.zeros((8, 8), np.float32), expected)
    assert comparison.failed and not comparison.estimated
    assert not budget_of(expected).results._reruns


def test_the_budget_is_a_function_of_the_case_alone():
    inputs = tokens("bfloat16", 32)
    first = budget_of(oracles.evaluate(delta_rule, inputs, dtype="bfloat16").outputs["out"])
    oracles.evaluate(lambda x: x.T / 3, {"x": np.ones((600, 600))}, dtype="float64")
    evaluation = oracles.evaluate(delta_rule, inputs, dtype="bfloat16", wrt=["q"])
    evaluation.gradients({"out": inputs["v"]})["q"].radius  # noqa: B018
    second = budget_of(evaluation.outputs["out"])
    np.testing.assert_array_equal(second.confirmed, first.confirmed)
    np.testing.assert_array_equal(second.screened, first.screened)
    assert (first.least <= first.screened).all() and (first.screened <= first.confirmed).all()
    assert (first.confirmed <= first.bound).all()


def test_what_depends_on_an_unspecified_element_is_not_judged_by_the_reruns_either(expect, passes):
    expected = expect(lambda x: np.tanh(oracles.unspecified(x * 9, np.arange(16) == 3)), np.ones(16))
    assert passes(np.where(np.arange(16) == 3, -1, 1), expected)
    assert not passes(np.where(np.arange(16) == 4, -1, 1), expected)


def in_place(x):
    out = np.zeros_like(x)
    for step in range(1, len(x)):
        out[step] = np.tanh(out[step - 1] + x[step])
    return out


def test_memory_grows_linearly_with_a_recurrence_that_writes_in_place():
    def peak(length):
        x = np.full((length, 64), 0.3, np.float32)
        tracemalloc.start()
        oracles.evaluate(in_place, {"x": x}, dtype="float32", wrt=["x"]).gradients({"out": x})["x"].radius  # noqa: B018
        largest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return largest

    assert peak(320) < 12 * peak(32)


def test_a_graph_beyond_the_memory_limit_is_refused():
    def evaluate(length):
        return evaluate_in(Setting(most_bytes=2**20), in_place, {"x": np.ones((length, 64))}, dtype="float64")

    assert evaluate(50).outputs["out"].value.shape == (50, 64)
    with pytest.raises(GraphTooLarge, match=r"over 1 MiB.*--memory-limit"):
        evaluate(500)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_inverse_is_as_good_as_its_matrix_is_conditioned(expect, passes, dtype):
    good = np.eye(16) + np.tril(np.random.default_rng(0).normal(size=(16, 16)), -1) / 8
    expected = expect(np.linalg.inv, np.stack([good, np.ones((16, 16))]), dtype=dtype)
    honest = np.linalg.inv(oracles.round_to(good, dtype).astype(np.float32))
    assert passes(np.stack([honest, np.full((16, 16), np.nan)]), expected, dtype)
    assert not passes(np.stack([2 * np.eye(16) - good] * 2), expected, dtype)


def test_a_convolution_may_be_direct_where_its_truth_takes_an_fft(expect, passes):
    x, w = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)
    expected = expect(lambda x, w: np.fft.irfft(np.fft.rfft(x, 400) * np.fft.rfft(w, 400))[:200], x, w)
    assert passes(np.convolve(x, w)[:200], expected)
    assert not passes(np.convolve(x, w[:-1])[:200], expected)


@pytest.mark.parametrize("length", [128, 256, 1024])
def test_a_product_of_any_length_may_flush_each_subnormal_term(expect, passes, length):
    def of_terms(size):
        return expect(np.matmul, np.full((2, length), 0.7 * 2.0**-64), np.full((length, 2), size * 2.0**64))

    assert passes(0, of_terms(2.0**-126)) and not passes(0, of_terms(2.0**-120))


def test_a_sigmoid_that_is_shut_by_less_than_its_operands_error_may_be_open(expect, passes):
    x = np.array([[1.0119, -0.9625], *[[1, 0]] * 63])

    def may_be_open(weights, bias):
        expected = expect(lambda w: 1 / (1 + np.exp(bias - x @ w)), np.array(weights), dtype="bfloat16")
        assert expected.value[0] < 1e-3
        return passes([0.95, *expected.value[1:]], expected, "bfloat16")

    assert may_be_open([2304.0, 2432.0], 0)
    assert not may_be_open([23.0, 24.25], 9)


def echoes(x):
    """Each step triples the bound and leaves the value, and the result is no larger than its own errors."""
    y = x
    for _ in range(140):
        y = 2 * y - y
    return y - x


@pytest.mark.parametrize(("got", "legal"), [(0.0, True), (1e30, True), (np.nan, False), (-np.inf, False)])
def test_a_bound_that_has_only_piled_up_admits_any_number_and_nothing_else(expect, got, legal):
    expected = expect(echoes, [0.3, 1.7])
    assert np.isinf(expected.radius).all()
    comparison = oracles.compare(np.float32([0, got]), expected)
    assert comparison.wrong.tolist() == [False, not legal]
    assert comparison.nonfinite == comparison.estimated == (not legal)


def test_an_overflow_behind_an_infinite_bound_is_counted_by_its_cause(expect):
    comparison = oracles.compare(np.float32([np.nan]), expect(lambda x: x * x / x, [1e30]))
    assert (comparison.failed, comparison.allowances) == (False, ("extreme inputs",))
