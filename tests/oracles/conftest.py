import numpy as np
import pytest

import kernfuzz_oracles as oracles


@pytest.fixture
def expect():
    """The truth's one output, for inputs given in order. Floats and lists are rounded to the dtype."""

    def expected(truth, *arrays, dtype="float32", **precision):
        inputs = {
            f"input{index}": array
            if isinstance(array, np.ndarray) and array.dtype != np.float64
            else oracles.round_to(array, dtype)
            for index, array in enumerate(arrays)
        }
        evaluation = oracles.evaluate(
            lambda **named: truth(*named.values()),
            inputs,
            dtype=dtype,
            precision=oracles.Precision(**precision),
        )
        return evaluation.outputs["out"]

    return expected


@pytest.fixture
def passes():
    def verdict(got, expected, dtype="float32", **tolerance):
        got = np.broadcast_to(oracles.round_to(got, dtype), expected.value.shape)
        return not oracles.compare(got, expected, **tolerance).failed

    return verdict
