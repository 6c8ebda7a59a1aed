import math

import numpy as np
import pytest

import kernfuzz_oracles as oracles

TABLE, UPDATES = np.zeros((3, 2)), [[1, 2.0], [3, 4], [5, 6]]


def test_assume_discards_a_case(expect):
    def truth(x):
        oracles.assume(x * 2 > 0)
        return x

    assert expect(truth, [1, 2.0]).value.tolist() == [1, 2]
    with pytest.raises(oracles.Discard):
        expect(truth, [1, -2.0])
    with pytest.raises(oracles.Discard):
        oracles.assume(False)


@pytest.mark.parametrize(
    ("row", "winner"), [([1, 2], 0), ([5, 6], 2), ([1, 6], -1), ([3, 4], -2), ([0, 0], -2), ([np.nan, 2], -2)]
)
@pytest.mark.parametrize("elementwise", [False, True])
def test_a_contested_row_is_one_of_its_updates(expect, row, winner, elementwise):
    def truth(table, updates):
        return oracles.any_winner(table, np.array([2, 0, -1]), updates, elementwise=elementwise).reshape(1, 6)

    comparison = oracles.compare(np.array([[3, 4, 0, 0, *row]], np.float32), expect(truth, TABLE, UPDATES))
    assert comparison.winners == {2: winner}
    assert comparison.failed == (winner < -elementwise)
    assert comparison.mixed == (winner == -1 and not elementwise)
    assert comparison.judged == 6


def test_rows_that_are_not_contested_stay_exact(expect, passes):
    expected = expect(lambda table, updates: oracles.any_winner(table, [2, 0, 2], updates), TABLE, UPDATES)
    assert not passes([[3, 4], [0, 1e-30], [5, 6]], expected)
    assert not passes([[0, 0], [0, 0], [5, 6]], expected)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", ["int64", "bfloat16"])
def test_any_winner_takes_integers_and_plain_arrays(plain, dtype):
    inputs = {"table": oracles.round_to([0, 0], dtype), "updates": oracles.round_to([7, 9], dtype)}
    expected = oracles.evaluate(
        lambda table, updates: oracles.any_winner(table, [1, 1], updates),
        inputs,
        dtype="bfloat16",
        plain=plain,
    ).outputs["out"]
    failed = [oracles.compare(oracles.round_to([0, got], dtype), expected).failed for got in (7, 8, 9)]
    assert failed == [False, True, False]


def test_a_step_after_any_winner_accepts_every_winner(expect, passes):
    expected = expect(
        lambda table, updates: oracles.any_winner(table, [2, 0, 2], updates).sum(1), TABLE, UPDATES
    )
    assert passes([7, 0, 3], expected)
    assert passes([7, 0, 11], expected)
    assert not passes([3, 0, 11], expected)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_unspecified_elements_are_neither_judged_nor_failed(plain, dtype):
    evaluation = oracles.evaluate(
        lambda x: oracles.unspecified(x * 2, np.arange(3) > 0)[::-1],
        {"x": np.ones(3, dtype)},
        dtype="float32",
        plain=plain,
    )
    expected, tolerance = evaluation.outputs["out"], {"rtol": 1e-3} if plain else {}
    comparison = oracles.compare(oracles.round_to([np.nan, 99, 2], dtype), expected, **tolerance)
    assert (comparison.failed, comparison.judged) == (False, 1)
    assert expected.unspecified.tolist() == [True, True, False]
    assert oracles.compare(np.array([2, 2, 3], dtype), expected, **tolerance).failed


def test_a_cast_accepts_both_neighbours_only_at_a_boundary(expect, passes):
    expected = expect(lambda x: oracles.cast(x / 3, "float8_e4m3fn"), [3 * 1.0625, 3 * 1.05])
    assert passes([1, 1], expected)
    assert passes([1.125, 1], expected)
    assert not passes([1, 1.125], expected)
    assert not passes([1.25, 1], expected)


def test_the_vocabulary_works_outside_an_evaluation():
    assert oracles.cast(np.array([1.3, 7.0]), oracles.Format(3, 1)).tolist() == [1.5, 8]
    assert oracles.any_winner(np.zeros(2), [1, 1], [3, 4]).tolist() == [0, 4]
    assert oracles.unspecified(3) == 3
    assert oracles.opaque(np.negative, rtol=0)(2) == -2


def test_erf_is_as_good_as_the_standard_librarys():
    x = np.concatenate([np.linspace(-7, 7, 20001), [1e-300, 0, np.inf, -np.inf, np.nan]])
    np.testing.assert_allclose(oracles.erf(x), [math.erf(value) for value in x], rtol=5e-16)


def test_an_opaque_function_has_its_declared_error_and_its_arguments(expect, passes):
    spectrum = oracles.opaque(lambda x: np.fft.rfft(x).real, rtol=1e-3)
    expected = expect(spectrum, [1, 2, 3, 5.0])
    assert passes(expected.value * 1.0009, expected)
    assert not passes(expected.value * 1.002, expected)
    x = np.array([0.1, 0.2, 0.3, 0.5], np.float32)
    assert passes(
        spectrum(x + np.float32(1e5) - np.float32(1e5)), expect(lambda x: spectrum(x + 1e5 - 1e5), x)
    )


@pytest.mark.parametrize("error", [ValueError, RuntimeError, AssertionError])
def test_an_opaque_function_that_fails_within_its_arguments_error_is_not_judged(expect, error):
    def root(x):
        if (x < 0).any():
            raise error
        return np.sqrt(x)

    def truth(x):
        return oracles.opaque(root, rtol=1e-6)(x * 0.3 - x * 0.3 + x * (x > 1))

    assert np.isinf(expect(truth, [0.7]).radius).all()
    assert np.isfinite(expect(truth, [1.7]).radius).all()


def padded(x, padding):
    """Its first element has no finite budget, since the divisor may round to zero."""
    quotient = 1 / ((x + 1e4) - 1e4)
    return {"padded": oracles.unspecified(quotient, padding) * 2, "whole": quotient}


@pytest.mark.parametrize("last", [False, True])
def test_an_element_with_no_budget_is_not_unspecified_because_another_is(last):
    inputs = {"x": np.array([1e-5, 1, 2], "float32"), "padding": np.array([False, False, last])}
    outputs = oracles.evaluate(padded, inputs, dtype="float32").outputs
    if last:
        assert [each.unspecified.tolist() for each in outputs.values()] == [[False, False, True], [False] * 3]
    else:
        assert [each.unspecified for each in outputs.values()] == [None, None]
    for expected in outputs.values():
        assert np.isinf(expected.radius[0])
        got = expected.value.astype("float32")
        assert not oracles.compare(got, expected, rtol=1e-3).failed
        got[0] = 0
        assert oracles.compare(got, expected, rtol=1e-3).failed


@pytest.mark.parametrize(
    ("use", "free"),
    [
        (lambda x, padded: padded.cumsum(), [False, True, True]),
        (lambda x, padded: np.where(np.arange(3) == 1, 0, padded), [False] * 3),
        (lambda x, padded: np.where(padded > 0, x, -x), [False] * 3),
        (lambda x, padded: padded / np.array([1, 0, 1]) * np.array([1, 0, 1]), [False, True, False]),
        (lambda x, padded: np.sort(padded), [True] * 3),
        (lambda x, padded: padded.astype(np.int32) * 2.0, [False, True, False]),
    ],
)
def test_what_is_made_of_an_unspecified_element_is_unspecified(expect, use, free):
    expected = expect(lambda x: use(x, oracles.unspecified(x, np.arange(3) == 1)), [1, 2, 3.0])
    assert expected.unspecified.tolist() == free
