import itertools

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.comparison import is_close


def test_a_failure_says_where_and_by_how_much(expect):
    expected = expect(lambda x: x / 3, np.ones((2, 3)))
    got = np.full((2, 3), 1 / 3, np.float32)
    got[1, 2], got[0, 1] = 0.5, 0.34
    comparison = oracles.compare(got, expected)
    assert (comparison.failed, comparison.nonfinite, comparison.worst) == (True, False, (1, 2))
    assert np.argwhere(comparison.wrong).tolist() == [[0, 1], [1, 2]]
    assert comparison.ratio == pytest.approx((0.5 - 1 / 3) / comparison.allowed[1, 2])
    assert 2**-24 < comparison.slack < 2**-20


def test_zeros_do_not_pass_because_the_truth_is_small(expect, passes):
    assert not passes(0, expect(lambda x: x / 3, [1e-30, 1e-20]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_quick_pass_takes_nothing_that_the_budget_refuses(expect, dtype):
    stored, quick = oracles.format_of(dtype), 0
    edges = [0.0, stored.smallest, stored.smallest_normal, 0.7, stored.largest, np.inf, np.nan]
    for x, got, sign in itertools.product(edges, [*edges, 0.7 * 0.7], (1, -1)):
        expected = expect(lambda x: x * 0.7, [x, 0.7], dtype=dtype)
        result = oracles.round_to([sign * got, expected.value[1]], dtype)
        if is_close(result, expected):
            quick += 1
            assert not oracles.compare(result, expected).failed, (x, sign * got)
    assert quick >= 5


def test_an_element_is_judged_when_zero_would_fail_or_is_the_truth(expect):
    expected = expect(lambda x, y: x * 0.1 - y, [10, 1, 0, np.nan, 3e38], [0, 0.1, 0, 0, -3.3e38])
    comparison = oracles.compare(oracles.round_to(expected.value, "float32"), expected)
    assert (comparison.failed, comparison.judged, comparison.elements) == (False, 3, 5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_the_output_may_be_rounded_to_nearest_but_not_truncated(expect, passes, dtype):
    x = np.linspace(0.1, 100, 999, dtype=np.float32)
    expected = expect(lambda x: x, x)
    assert passes(x, expected, dtype)
    dropped = 23 - oracles.format_of(dtype).mantissa_bits
    assert not passes((x.view(np.uint32) >> dropped << dropped).view(np.float32), expected, dtype)


def test_an_output_beyond_its_dtype_overflows_as_the_dtype_does(expect, passes):
    large, small = expect(lambda x: x * 3, [-1e5]), expect(lambda x: x * 3, [-100.0])
    assert passes(-np.inf, large, "float16")
    assert not any(passes(got, large, "float16") for got in (np.inf, -65504, np.nan))
    assert all(passes(got, large, "float8_e4m3fn") for got in (-448, np.nan))
    assert not any(passes(got, small, "float8_e4m3fn") for got in (-448, np.nan))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_are_compared_exactly(expect, dtype):
    x = np.array([2**62 + 1], dtype)
    assert not oracles.compare(x, expect(lambda x: x, x)).failed
    assert oracles.compare(x - 1, expect(lambda x: x, x)).failed


def test_the_sign_of_zero_is_ignored(expect, passes):
    assert passes(-0.0, expect(lambda x: x, [0.0]))


def test_an_empty_output_passes_with_nothing_judged(expect):
    comparison = oracles.compare(np.zeros((0, 3), np.float32), expect(np.exp, np.zeros((0, 3))))
    assert (comparison.failed, comparison.worst, comparison.judged, comparison.slack) == (
        False,
        None,
        0,
        None,
    )


def test_a_scalar_output_has_an_empty_index(expect):
    comparison = oracles.compare(np.array(7, np.float32), expect(np.sum, [1, 2.5]))
    assert (comparison.failed, comparison.worst, comparison.wrong.shape) == (True, (), ())


@pytest.mark.parametrize("plain", [False, True])
def test_a_plain_tolerance_replaces_the_budget(passes, plain):
    inputs = {"x": np.array([0, 30, np.nan], np.float32)}
    expected = oracles.evaluate(lambda x: x / 3, inputs, dtype="float32", plain=plain).outputs["out"]
    assert passes([0.01, 10.5, np.nan], expected, rtol=0.1, atol=0.02)
    assert not passes([0.01, 10.5, np.nan], expected, rtol=0.1)
    assert not passes([0, 10.5, np.nan], expected, atol=0.02)
    assert not passes([0, 10, 0], expected, rtol=0.1)


@pytest.mark.parametrize(("computed", "exact"), [(25, False), (5, True)])
def test_copied_elements_do_not_hide_the_slack_of_a_computed_part(expect, computed, exact):
    expected = expect(lambda x: np.concatenate([x[:computed] * 0.3, x[computed:]]), np.arange(1.0, 101))
    assert (oracles.compare(np.float32(expected.value), expected).slack == 0) == exact
