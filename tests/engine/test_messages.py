"""The element that a finding shows."""

import numpy as np
import pytest

from kernfuzz.checks.values import _worst_element
from kernfuzz_oracles import Expected, compare


@pytest.mark.parametrize(
    ("got", "shown"),
    [
        (1.5, "1.5, truth 1.12686"),
        (1.126866, "1.126866, truth 1.1268641"),
        (1.12686411, "1.1268641100000001, truth 1.1268640999999999"),
        (np.inf, "inf, truth 1.12686"),
        (np.nan, "nan, truth 1.12686"),
    ],
)
def test_it_has_enough_digits_to_show_the_size_of_the_error(got, shown):
    got, true = np.array([got]), np.array([1.1268641])
    assert f"out[0] = {shown} " in _worst_element("out", got, true, compare(got, Expected(true, None)))
