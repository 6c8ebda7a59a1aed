"""`tl.dot_scaled` in the simulator, against the same product of values that torch decodes."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

M, N, K, RUN = 16, 32, 64, 32
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16, "fp16": torch.half}


@triton.jit
def tile(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def product(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr, SIZES, ALONG_K: tl.constexpr):
    if a_scales is not None:
        a_scales = tl.load(tile(a_scales, 16, 2))
    if b_scales is not None:
        b_scales = tl.load(tile(b_scales, 32, 2))
    a, b = tl.load(tile(a, SIZES[0], SIZES[1])), tl.load(tile(b, SIZES[2], SIZES[3]))
    place = tile(out, 16, 32)
    total = tl.dot_scaled(
        a,
        a_scales,
        A,
        b,
        b_scales,
        B,
        tl.load(place),
        lhs_k_pack=ALONG_K,
        rhs_k_pack=ALONG_K,
    )
    tl.store(place, total)


def side(rows, form, scaled, along_k):
    """With K last: what the kernel is given, its scales, and the values that they stand for."""
    random = torch.Generator().manual_seed(rows)
    codes = torch.randint(16, (rows, K), generator=random, dtype=torch.uint8)
    values = torch.cat([FP4, -FP4])[codes.long()]
    if form != "e2m1":
        given = values.to(DTYPES[form])
    elif along_k:
        given = codes[:, ::2] | codes[:, 1::2] << 4
    else:
        given = codes[::2] | codes[1::2] << 4
    if not scaled:
        return given, None, values
    scales = torch.randint(125, 130, (rows, K // RUN), generator=random, dtype=torch.uint8)
    scales[3, 1] = 255
    factors = torch.where(scales == 255, torch.nan, 2 ** (scales.float() - 127))
    return given, scales, values * factors.repeat_interleave(RUN, 1)


@pytest.mark.parametrize(
    ("formats", "scaled", "along_k"),
    [
        (("e2m1", "e2m1"), (True, True), True),
        (("e2m1", "e2m1"), (True, True), False),
        (("e4m3", "bf16"), (True, False), True),
        (("fp16", "e5m2"), (False, True), True),
    ],
)
def test_a_scaled_product(launch, formats, scaled, along_k):
    a, a_scales, left = side(M, formats[0], scaled[0], along_k)
    b, b_scales, right = side(N, formats[1], scaled[1], along_k)
    b, out = b.T.contiguous(), torch.ones(M, N)
    launch(
        product,
        1,
        a,
        a_scales,
        b,
        b_scales,
        out,
        *formats,
        tuple(map(tl.constexpr, (*a.shape, *b.shape))),
        along_k,
    )
    torch.testing.assert_close(out, left @ right.T + 1, rtol=0, atol=0, equal_nan=True)
