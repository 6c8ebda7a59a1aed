"""`tl.dot` gives the same bits for the same operands, wherever in a tile they lie."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def gram(x, out, PRECISION: tl.constexpr, SKEW: tl.constexpr):
    """Each program also stores its tile's mirror image, which another program computes for itself."""
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 16 + tl.arange(0, 16)
    depth = tl.arange(0, 64)
    left, right = tl.load(x + rows[:, None] * 64 + depth), tl.load(x + columns * 64 + depth[:, None])
    tile = tl.dot(left, right, input_precision=PRECISION)
    tl.store(out + rows[:, None] * 64 + columns, tile)
    tl.store(out + columns * 64 + rows[:, None], tile + SKEW)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("skew", [0.0, 1.0])
def test_a_mirrored_store_of_a_symmetric_product_is_no_race(launch, precision, skew):
    x, out = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), torch.empty(64, 64)
    assert bool(launch(gram, (2, 4), x, out, precision, skew).faults) == bool(skew)
    if not skew:
        assert torch.equal(out, out.T)
        torch.testing.assert_close(out, x @ x.T, rtol=0.01, atol=0.1)
