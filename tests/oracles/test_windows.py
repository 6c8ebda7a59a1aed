"""Windows and convolutions, against their definitions as loops."""

import numpy as np
import pytest

from kernfuzz_oracles import evaluate
from kernfuzz_oracles.following.windows import convolve, padded, windows


def test_padding_goes_around_and_between_elements_and_may_cut_them_off():
    assert padded(np.array([1, 2, 3]), [(1, 2, 1)], 9).tolist() == [9, 1, 9, 2, 9, 3, 9, 9]
    assert padded(np.array([1, 2, 3]), [(-1, -2, 1)]).tolist() == [0, 2]


def test_a_window_wider_than_the_array_has_no_places():
    assert windows(np.ones((2, 3)), [4], [1], [(0, 0)], [1]).shape == (2, 0, 4)


@pytest.mark.parametrize(
    ("stride", "dilation", "spacing", "groups"), [(1, 1, 1, 1), (2, 3, 1, 2), (1, 1, 2, 4)]
)
def test_a_convolution_is_its_sum_of_products(stride, dilation, spacing, groups):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 4, 9)), rng.normal(size=(8, 4 // groups, 3))

    def truth(x, w):
        return convolve(x, w, [stride], [(2, 1)], [dilation], [spacing], groups)

    spread = np.zeros((2, 4, 2 + 8 * spacing + 1 + 1))
    spread[..., 2:-1:spacing] = x
    got = evaluate(truth, {"x": x, "w": w}, dtype="float64").outputs["out"].value
    assert got.shape == (2, 8, len(range(0, spread.shape[-1] - 2 * dilation, stride)))
    for row, output, place in np.ndindex(got.shape):
        channels = np.split(spread[row], groups)[output * groups // 8]
        taps = channels[:, place * stride :: dilation][:, :3]
        assert got[row, output, place] == pytest.approx((taps * w[output]).sum())
