"""Random bits made inside a kernel, from a seed and a stream number."""

from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import random_bits as truths
from kernfuzz_targets.requirements import tpu_or_interpreter

ROWS, LANES = kf.Dim("rows", 8, 512, multiple_of=8), truths.LANES
KEY: dict[str, Any] = {"seed": kf.Seed(), "stream": kf.Seed()}
CORRECT: dict[str, Any] = {
    "deterministic": True,
    "examples": [kf.Example(dims={"rows": rows}) for rows in (8, 16, 32, 64, 128)],
}


def _pallas(generator: str, seed: int, stream: int, shape: tuple[int, ...]) -> Any:
    from kernfuzz_targets.kernels import random_pallas

    return random_pallas.bits(getattr(random_pallas, generator), seed, stream, shape)


# jax's bits depend on `jax_threefry_partitionable`. As an input, it is recorded in every saved case.
@kf.op(
    rows=ROWS, columns=kf.Dim("columns", LANES, 512, multiple_of=LANES), partitionable=kf.Choice(True), **KEY
)
def threefry_bits(rows: int, columns: int, seed: int, stream: int) -> Any:
    return truths.threefry_bits(seed, stream, (rows, columns))


# The relations compare with calls of a few fixed shapes, because every new shape is compiled anew.
@threefry_bits.relation
def more_rows_keep_the_earlier_rows(call: Any) -> bool:
    return np.array_equal(call()[:8], call(rows=8))


@threefry_bits.relation
def bits_follow_the_flat_index(call: Any) -> bool:
    """So [8, 256] is the first 2,048 elements, reshaped."""
    wide, flat = call(rows=8, columns=256).ravel(), call().ravel()
    shared = min(wide.size, flat.size)
    return np.array_equal(wide[:shared], flat[:shared])


@threefry_bits.relation
def more_columns_change_the_earlier_columns(call: Any) -> bool:
    return not np.array_equal(call(rows=8, columns=256)[:, :LANES], call(rows=8, columns=LANES))


@kf.target(threefry_bits, backend="jax", requires=tpu_or_interpreter, max_elements=2**16, **CORRECT)
def random_bits_threefry_pallas(rows: int, columns: int, seed: int, stream: int, partitionable: bool) -> Any:
    import jax

    with jax.threefry_partitionable(partitionable):
        return _pallas("threefry", seed, stream, (rows, columns))


@random_bits_threefry_pallas.check
def equals_jax_random_outside_the_kernel(result: Any, seed: int, stream: int, partitionable: bool) -> bool:
    import jax

    with jax.threefry_partitionable(partitionable):
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), stream)
        flat = jax.random.bits(key, (result.size,), np.uint32)
    return np.array_equal(result.ravel(), flat)


philox_bits = kf.op(rows=ROWS, **KEY)(truths.philox_bits)


@kf.target(philox_bits, backend="jax", requires=tpu_or_interpreter, **CORRECT)
def random_bits_philox_pallas(rows: int, seed: int, stream: int) -> Any:
    return _pallas("philox", seed, stream, (rows, LANES))


@kf.target(philox_bits, backend="jax", requires=tpu_or_interpreter)
def faulty_random_bits_philox_pallas(rows: int, seed: int, stream: int) -> Any:
    """Drops a carry from the 64-bit product. Its bits look random, and are not Philox's."""
    return _pallas("philox_without_carry", seed, stream, (rows, LANES))


@kf.target(
    philox_bits,
    backend="torch",
    requires="triton",
    dims={"rows": kf.Dim("rows", 4, 1024, multiple_of=4)},
    buffers={"out": kf.Out(ROWS, LANES, dtype="uint32")},
    contiguous=True,
    **CORRECT,
)
def random_bits_philox_triton(seed: int, stream: int, out: Any) -> None:
    from kernfuzz_targets.kernels import random_triton

    random_triton.philox(out, seed, stream)


# An ideal generator fails a case with at most this probability, which the seven tests below share.
FALSE_ALARM_RATE = 1e-9
RATE_PER_TEST = FALSE_ALARM_RATE / 7


@kf.op(rows=ROWS, **KEY)
def hardware_bits(rows: int) -> Any:
    """No truth: any bits will do that pass the checks below."""
    return kf.unspecified(np.zeros((rows, LANES), np.uint32))


def _assert_balanced(what: str, words: np.ndarray) -> None:
    unbalanced = truths.unbalanced_bits(words, RATE_PER_TEST)
    assert not unbalanced, f"bits {unbalanced} of {what} are not set half of the time"


@hardware_bits.check
def bits_are_fair_and_unrelated(result: Any) -> None:
    _assert_balanced("the words", result)
    _assert_balanced("each word XOR the one to its left", result[:, 1:] ^ result[:, :-1])
    _assert_balanced("each word XOR the one above", result[1:] ^ result[:-1])
    _assert_balanced("each word XOR that of the register before", result[8:] ^ result[:-8])
    _assert_balanced("each bit XOR its neighbour", result ^ result >> 1)


@hardware_bits.relation
def the_key_decides_the_bits(call: Any, seed: int, stream: int) -> None:
    bits = call()
    assert np.array_equal(bits, call()), "the same seed and stream gave other bits"
    _assert_balanced("the words XOR another seed's", bits ^ call(seed=seed ^ 1))
    _assert_balanced("the words XOR another stream's", bits ^ call(stream=stream ^ 1))


@kf.target(hardware_bits, backend="jax", requires=tpu_or_interpreter, **CORRECT)
def random_bits_hardware_pallas(rows: int, seed: int, stream: int) -> Any:
    return _pallas("hardware", seed, stream, (rows, LANES))
