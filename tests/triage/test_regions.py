"""Where the wrong elements of an output lie, in words or as a map."""

import numpy as np
import pytest

from kernfuzz.triage.regions import CORRECT, describe_regions


@pytest.mark.parametrize("shape", [(40,), (40, 1), (1, 40, 1)])
def test_a_single_column_is_told_as_a_vector_is(shape):
    stretch, scattered = np.arange(40) < 33, np.arange(40) ** 2 % 7 > 0
    assert describe_regions("out", {CORRECT: stretch.reshape(shape)}) == (
        ["wrong only in the last 7 elements"],
        [],
    )
    _, (_, *picture) = describe_regions("out", {CORRECT: scattered.reshape(shape)})
    assert picture == [("x......" * 6)[:40]]
