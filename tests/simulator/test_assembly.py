"""Inline PTX in the simulator: what it computes, and what it refuses by name."""

import math
import re

import pytest
import torch

from kernfuzz.declare.options import Skip

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def apply(x, out, TEXT: tl.constexpr, RULES: tl.constexpr, PACK: tl.constexpr, LANES: tl.constexpr):
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    operands = [tl.load(x + 3 * lane), tl.load(x + 3 * lane + 1), tl.load(x + 3 * lane + 2)]
    tl.store(out + lane, tl.inline_asm_elementwise(TEXT, RULES, operands, out.dtype.element_ty, True, PACK))


def bits(value):
    return value if isinstance(value, int) else torch.tensor(value).view(torch.int32).item()


# Each is the assembly, $1 to $3, and $0. A float stands for its bits.
CASES = [
    ("add.s32 $0, $1, -5; // a comment\n sub.u32 $0, $0, 010;", (20, 0, 0), 7),
    ("mad.lo.s32 $0, $1, $2, $3;", (-3, 5, 1), -14),
    ("mul.hi.s32 $0, $1, $2;", (-1, 2, 0), -1),
    ("mul.hi.u32 $0, $1, $2;", (-1, 2, 0), 1),
    ("{ .reg .b64 w; .reg .b32 low; mul.wide.s32 w, $1, $2; mov.b64 {low, $0}, w; }", (-(2**30), 64, 0), -16),
    ("div.s32 $0, $1, $2;", (-7, 2, 0), -3),
    ("shr.s32 $0, $1, $2;", (-8, 300, 0), -1),
    ("shr.u32 $0, $1, $2;", (-8, 28, 0), 15),
    ("shl.b32 $0, $1, $2;", (1, 32, 0), 0),
    ("shf.r.wrap.b32 $0, $1, $2, $3;", (0x100, 0xAB, 40), 0xAB000001),
    ("shf.l.clamp.b32 $0, $1, $2, $3;", (5, 6, 40), 5),
    ("lop3.b32 $0, $1, $2, $3, 0x6A;", (0xF0, 0xCC, 0xAA), 0x6A),
    ("prmt.b32 $0, $1, $2, $3;", (0x03028100, 0x07060504, 0x9471), 0xFF040781),
    ("bfe.s32 $0, $1, $2, $3;", (0xE0, 4, 4), -2),
    ("bfe.u32 $0, $1, $2, $3;", (0xE0, 4, 4), 14),
    ("bfi.b32 $0, $1, $2, 8, $3;", (0xAB, 0xFFFF, 4), 0xFBFF),
    ("clz.b32 $0, $1;", (255, 0, 0), 24),
    ("{ .reg .pred p; setp.lt.u32 p, $1, $2; selp.b32 $0, 1, 2, p; }", (-1, 3, 0), 2),
    ("{ .reg .pred p; setp.ltu.f32 p, $1, $2; @p mov.b32 $0, 1; @!p mov.b32 $0, 2; }", (math.nan, 0, 0), 1),
    ("fma.rn.f32 $0, $1, $1, $2;", (1 + 2**-12, -1.0, 0), 2**-11 + 2**-24),
    ("add.rp.f32 $0, $1, $2;", (1.0, 1e-30, 0), 1 + 2**-23),
    ("mul.f32 $0, $1, 0f40000000; add.sat.f32 $0, $0, 0.25;", (0.25, 0, 0), 0.75),
    ("ex2.approx.ftz.f32 $0, $1;", (-130.0, 0, 0), 0.0),
    ("ex2.approx.f32 $0, $1;", (-130.0, 0, 0), 2.0**-130),
    ("max.f32 $0, $1, $2;", (math.nan, 2.0, 0), 2.0),
    ("sub.f16x2 $0, $1, $2;", (0x64036401, 0x64006400, 0), 0x42003C00),
    ("cvt.rna.tf32.f32 $0, $1;", (1 + 2**-11, 0, 0), 1 + 2**-10),
    ("cvt.rmi.s32.f32 $0, $1;", (-1.5, 0, 0), -2),
    ("cvt.rni.f32.f32 $0, $1;", (2.5, 0, 0), 2.0),
    ("cvt.rz.f32.u32 $0, $1;", (-1, 0, 0), 2.0**32 - 256),
    ("cvt.sat.u8.s32 $0, $1;", (300, 0, 0), 255),
    ("cvt.s32.s8 $0, $1;", (0x180, 0, 0), -128),
    ("cvt.rn.bf16x2.f32 $0, $1, $2;", (1.0, -2.0, 0), 0x3F80C000),
    ("{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $1, $2; mov.b32 $0, {h, 0}; }", (1e9, 1.0, 0), 0x7E38),
    ("add.cc.u32 $0, $1, $2; addc.u32 $0, $3, 0;", (-1, 1, 5), 6),
    (
        "{ .reg .pred p; mov.b32 $0, $1; again: shl.b32 $0, $0, 1; setp.lt.s32 p, $0, $2; @p bra again; }",
        (3, 40, 0),
        48,
    ),
]


@pytest.mark.parametrize(("text", "operands", "expected"), CASES, ids=[case[0] for case in CASES])
def test_instructions(launch, text, operands, expected):
    x, out = torch.tensor([bits(each) for each in operands]).int(), torch.zeros(1).int()
    launch(apply, 1, x, out, text, "=r,r,r,r", 1, 1)
    assert out.item() % 2**32 == bits(expected) % 2**32


@pytest.mark.parametrize("lanes", [2, 8])
def test_narrow_lanes_share_a_register(launch, lanes):
    x = torch.randn(3 * lanes, 3, generator=torch.Generator().manual_seed(0)).half()
    out = torch.zeros(3 * lanes).half()
    launch(apply, 3, x, out, "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", 2, lanes)
    assert torch.equal(out, (x[:, 0].double() * x[:, 1] + x[:, 2]).half())


def test_an_operand_may_share_the_register_of_a_result(launch):
    out = torch.zeros(1).int()
    launch(apply, 1, torch.tensor([1, 20, 300]).int(), out, "add.s32 $0, $0, $3;", "=r,r,0,r", 1, 1)
    assert out.item() == 320


@triton.jit
def nibbles(x, out):
    lane = tl.arange(0, 8)
    text: tl.constexpr = "and.b32 $0, $2, 0x0F0F0F0F; shr.b32 $1, $2, 4; and.b32 $1, $1, 0x0F0F0F0F;"
    low, high = tl.inline_asm_elementwise(text, "=r,=r,r", [tl.load(x + lane)], (tl.uint8, tl.uint8), True, 4)
    tl.store(out + lane, low)
    tl.store(out + 8 + lane, high)


def test_several_results(launch):
    x, out = (torch.arange(8) * 35).byte(), torch.zeros(2, 8).byte()
    launch(nibbles, 1, x, out)
    assert torch.equal(out, torch.stack([x % 16, x // 16]))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "shfl.sync.bfly.b32"),
        ("ld.shared.u32 $0, [$1];", "ld.shared.u32"),
        ("cvt.rs.f16x2.f32 $0, $1, $2, $3;", "cvt.rs.f16x2.f32"),
        ("add.s32 $0, $1, %clock;", "%clock"),
    ],
)
def test_what_is_not_modelled_is_named(launch, text, named):
    with pytest.raises(Skip, match=f"does not model {re.escape(named)} in the inline assembly"):
        launch(apply, 1, torch.zeros(3).int(), torch.zeros(1).int(), text, "=r,r,r,r", 1, 1)
