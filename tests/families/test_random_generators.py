"""The numpy generators, and the statistical checks that stand in for a truth."""

import numpy as np
import pytest

from kernfuzz_oracles.truths.random_bits import (
    philox4x32,
    philox_bits,
    threefry2x32,
    threefry_bits,
    unbalanced_bits,
)
from kernfuzz_targets import random_bits
from kernfuzz_targets.random_bits import bits_are_fair_and_unrelated, the_key_decides_the_bits

ONES = "ffffffff"


def words(text):
    return [int(word, 16) for word in text.split()]


# The known answers of Random123, by D. E. Shaw Research.
@pytest.mark.parametrize(
    ("generator", "counter", "key", "answer"),
    [
        (threefry2x32, "0 0", "0 0", "6b200159 99ba4efe"),
        (threefry2x32, f"{ONES} " * 2, f"{ONES} " * 2, "1cb996fc bb002be7"),
        (threefry2x32, "243f6a88 85a308d3", "13198a2e 03707344", "c4923a9c 483df7a0"),
        (philox4x32, "0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (philox4x32, f"{ONES} " * 4, f"{ONES} " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            philox4x32,
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_generators_give_the_known_answers(generator, counter, key, answer):
    assert [word.item() for word in generator(words(key), words(counter))] == words(answer)


@pytest.mark.parametrize(("seed", "stream"), [(0, 0), (2**32 - 1, 2**31), (2**40 + 7, 3)])
@pytest.mark.parametrize("shape", [(2048,), (8, 256)])
def test_threefry_bits_equal_jax_random(seed, stream, shape):
    jax = pytest.importorskip("jax")
    expected = jax.random.bits(jax.random.fold_in(jax.random.key(seed), stream), shape, np.uint32)
    assert np.array_equal(threefry_bits(seed, stream, shape), expected)


@pytest.mark.parametrize(
    ("relation", "other_layout"),
    [
        (
            random_bits.more_rows_keep_the_earlier_rows,
            lambda rows, columns: threefry_bits(0, rows, (rows, columns)),
        ),
        (
            random_bits.bits_follow_the_flat_index,
            lambda rows, columns: threefry_bits(0, 0, (columns, rows)).T,
        ),
        (
            random_bits.more_columns_change_the_earlier_columns,
            lambda rows, columns: threefry_bits(0, 0, (rows, 512))[:, :columns],
        ),
    ],
)
def test_each_layout_relation_rejects_another_layout(relation, other_layout):
    assert relation(lambda rows=32, columns=128: threefry_bits(0, 0, (rows, columns)))
    assert not relation(lambda rows=32, columns=128: other_layout(rows, columns))


def judge(generator):
    def call(seed=5, stream=9):
        return generator(seed, stream)

    bits_are_fair_and_unrelated(call())
    the_key_decides_the_bits(call, 5, 9)


@pytest.mark.parametrize("rows", [8, 16, 512])
def test_a_good_generator_passes_the_statistical_checks(rows):
    for offset in range(0, 40, 2):
        judge(lambda seed, stream, offset=offset: philox_bits(seed + offset, stream, rows))


@pytest.mark.parametrize(
    ("complaint", "generator"),
    [
        ("the words are", lambda seed, stream: np.zeros((16, 128), np.uint32)),
        (r"bits \[31\] of the words", lambda seed, stream: philox_bits(seed, stream, 16) >> 1),
        ("to its left", lambda seed, stream: philox_bits(seed, stream, 16)[:, :64].repeat(2, axis=1)),
        ("the one above", lambda seed, stream: philox_bits(seed, stream, 8).repeat(2, axis=0)),
        ("register before", lambda seed, stream: np.tile(philox_bits(seed, stream, 8), (2, 1))),
        ("its neighbour", lambda seed, stream: (philox_bits(seed, stream, 16) & 0x55555555) * 3),
        ("another seed", lambda seed, stream: philox_bits(seed >> 1, stream, 16)),
        ("another stream", lambda seed, stream: philox_bits(seed, 0, 16)),
        ("the same seed", lambda seed, stream, fresh=iter(range(9)): philox_bits(next(fresh), stream, 16)),  # noqa: B008
    ],
)
def test_each_defect_fails_its_statistical_check(complaint, generator):
    with pytest.raises(AssertionError, match=complaint):
        judge(generator)


def test_the_balance_check_keeps_its_false_alarm_rate():
    samples = np.random.default_rng(0).integers(2**32, size=(1000, 256), dtype=np.uint32)
    alarms = sum(bool(unbalanced_bits(sample, 0.1)) for sample in samples)
    assert 0 < alarms <= 100
