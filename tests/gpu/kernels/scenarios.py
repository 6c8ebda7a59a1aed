"""Small Triton programs that between them use the whole language, for holding the simulator to others.

`python -c ON_THE_HOST scenarios.py FILE` saves the simulator's results, or with TRITON_INTERPRET=1 the
interpreter's.
"""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

ON_THE_HOST = """
import runpy, sys
from kernfuzz.backends import interpreters
interpreters.prepare("cpu")
runpy.run_path(sys.argv[1], run_name="__main__")
"""


class Scenario(NamedTuple):
    run: Callable  # from a device to a tensor
    tolerance: float  # of the largest magnitude in a row; 0 is equality
    interpreted: bool  # whether Triton's interpreter is right about it


SCENARIOS = {}


def scenario(*variants, tolerance=0.0, interpreted=True):
    def add(function):
        for variant in variants or [None]:
            name = function.__name__ + ("" if variant is None else f" {variant}".replace("torch.", ""))
            arguments = [variant] if variants else []
            SCENARIOS[name] = Scenario(
                lambda device, arguments=arguments: function(device, *arguments), tolerance, interpreted
            )
        return function

    return add


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(dtype, *shape, seed=0):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, generator=torch.Generator().manual_seed(seed)).to(
        dtype
    )


@triton.jit
def rows_of(out, results, N: tl.constexpr):
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + tl.arange(0, N), results[row])


@triton.jit
def _integers(x, y, out):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(y + tl.arange(0, 64))
    shift = b & 7
    results = (a + b, a - b, a * b, a // b, a % b, a << shift, a >> shift, a & b, a | b, a ^ b, -a)
    rows_of(out, results + (tl.maximum(a, b), tl.minimum(a, b), a < b, a >= b, (a < b) & (a != 3)), 64)  # noqa: RUF005


@scenario(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
def integer_arithmetic(device, dtype):
    x, y, out = (
        integers(dtype, 64),
        integers(dtype, 64, seed=1) // 9 * 2 + 3,
        torch.zeros(16, 64, dtype=torch.int64),
    )
    _integers[(1,)](x.to(device), y.to(device), out := out.to(device))
    return out


@triton.jit
def _exact_floats(x, y, out):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(y + tl.arange(0, 64))
    rows_of(out, (a + b, a - b, a * b, -a, tl.abs(a), tl.where(a > b, a, b), a != b, a <= b), 64)


def _float_arithmetic(device, dtype):
    x, y, out = normal(64), normal(64, seed=1), torch.zeros(8, 64, dtype=torch.float64, device=device)
    x[:3], y[1:4] = torch.tensor([torch.nan, torch.inf, 0.0]), torch.tensor([torch.inf, -0.0, torch.nan])
    _exact_floats[(1,)](x.to(device, dtype), y.to(device, dtype), out)
    return out


@scenario(torch.float16, torch.float32, torch.float64)
def float_arithmetic(device, dtype):
    return _float_arithmetic(device, dtype)


@scenario(interpreted=False)
def bfloat16_arithmetic(device):
    return _float_arithmetic(device, torch.bfloat16)


@triton.jit
def _functions(x, out):
    a = tl.load(x + tl.arange(0, 64))
    b = tl.abs(a)
    own = (tl.exp(a), tl.exp2(a), tl.log(b), tl.log2(b), tl.sqrt(b), tl.rsqrt(b), tl.sin(a), tl.cos(a))
    more = (tl.erf(a), tl.floor(a), tl.ceil(a), tl.sigmoid(a), a / b, tl.fma(a, a, b), tl.clamp(a, -0.5, 0.5))
    rows_of(out, own + more + (libdevice.tanh(a), libdevice.pow(b, a), libdevice.log1p(b)), 64)


@scenario(tolerance=2e-6)
def functions(device):
    _functions[(1,)](normal(64).to(device), out := torch.zeros(18, 64, device=device))
    return out


@triton.jit
def _narrowing(x, out):
    a = tl.load(x + tl.arange(0, 256))
    nearest = (a.to(tl.float16), a.to(tl.bfloat16), a.to(tl.float8e4nv), a.to(tl.float8e5))
    towards_zero = (a.to(tl.float16, "rtz"), a.to(tl.bfloat16, "rtz"))
    both = nearest + towards_zero
    for row in tl.static_range(6):
        tl.store(out + row * 256 + tl.arange(0, 256), both[row].to(tl.float32))


@scenario(interpreted=False)
def narrowing(device):
    x = normal(256) * 2 ** torch.linspace(-12, 18, 256)
    _narrowing[(1,)](x.to(device), out := torch.zeros(6, 256, device=device))
    return out


@triton.jit
def _affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def _larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def _reductions(x, out, AXIS: tl.constexpr):
    a = tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256)).reshape(16, 16)
    whole = (a * 100).to(tl.int32)
    plain = (tl.sum(a, AXIS), tl.max(a, AXIS), tl.min(a, AXIS), tl.argmax(a, AXIS), tl.argmin(a, AXIS))
    results = plain + (tl.xor_sum(whole, AXIS), tl.reduce(a, AXIS, _larger_magnitude))  # noqa: RUF005
    rows_of(out + tl.program_id(0) * 7 * 16, results, 16)


@scenario(0, 1, tolerance=1e-6)
def reductions(device, axis):
    _reductions[(3,)](normal(3, 256).to(device), out := torch.zeros(21, 16, device=device), axis)
    return out


@triton.jit
def _scans(x, out, AXIS: tl.constexpr, BACK: tl.constexpr):
    a = tl.load(x + tl.arange(0, 128)).reshape(8, 16)
    _, recurrence = tl.associative_scan((tl.sigmoid(a), a), AXIS, _affine, reverse=BACK)
    sums, products = tl.cumsum(a, AXIS, BACK), tl.cumprod(a, AXIS, BACK)
    rows_of(out, (sums.reshape(128), products.reshape(128), recurrence.reshape(128)), 128)


@scenario((0, False), (1, False), (1, True), tolerance=2e-6)
def scans(device, way):
    _scans[(1,)](normal(128).to(device), out := torch.zeros(3, 128, device=device), *way)
    return out


@triton.jit
def _moves(x, out):
    lane = tl.arange(0, 64)
    a = tl.load(x + lane)
    turned = a.reshape(2, 4, 8).permute(2, 0, 1).reshape(64)
    even, odd = a.reshape(32, 2).split()
    swapped, spread = tl.join(odd, even).reshape(64), tl.broadcast_to(even[None, :], 2, 32).reshape(64)
    counts, picked = tl.histogram(a & 63, 64), tl.gather(a, lane * 5 % 64, 0)
    rows_of(out, (turned, swapped, spread, counts, picked, tl.sort(a), tl.flip(a, 0)), 64)


@scenario()
def moves(device):
    out = torch.zeros(7, 64, dtype=torch.int32, device=device)
    _moves[(1,)](integers(torch.int32, 64).to(device), out)
    return out


@triton.jit
def _steps_to_one(n):
    steps = 0
    while n != 1:
        if n % 2 == 0:  # noqa: SIM108
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps


@triton.jit
def _parting(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    me = x + tl.num_programs(0) * (y + tl.num_programs(1) * z)
    if me % 7 == 3:
        return
    left, right = tl.arange(0, 4), tl.zeros([4], tl.int32)
    for i in range(y, x + 2 * z):
        for j in range(i, 0, -2):
            left, right = right + j, left
        if (i + me) % 3 == 0:
            left *= _steps_to_one(me + 1)
    tl.store(out + me * 4 + tl.arange(0, 4), left - right)


@scenario()
def programs_that_part_and_meet(device):
    _parting[(5, 3, 2)](out := torch.zeros(30, 4, dtype=torch.int32, device=device))
    return out


@triton.jit
def _product(a, b, out, PRECISION: tl.constexpr):
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile).T, input_precision=PRECISION))


def _multiplied(device, dtype, precision=None):
    a, b = ((normal(32, 32, seed=seed) * 20).to(device, dtype) for seed in (0, 1))
    _product[(1,)](a, b, out := torch.zeros(32, 32, device=device), precision)
    return out


@scenario(torch.float32, torch.float16, torch.int8, tolerance=2e-6)
def product(device, dtype):
    return _multiplied(device, dtype, "ieee")


@scenario(interpreted=False, tolerance=2e-6)
def bfloat16_product(device):
    return _multiplied(device, torch.bfloat16)


@scenario(interpreted=False, tolerance=2e-6)
def tf32_product(device):
    return _multiplied(device, torch.float32, "tf32")


@triton.jit
def _random(out, seed):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    a, b, c, d = tl.randint4x(seed, offsets)
    rows_of(out + tl.program_id(0) * 5 * 64, (a, b, c, d, tl.rand(seed, offsets)), 64)


@scenario(7, 2**40 + 3)
def random_bits(device, seed):
    _random[(2,)](out := torch.zeros(10, 64, dtype=torch.float64, device=device), seed)
    return out


@triton.jit
def _atomics(x, out):
    value = tl.load(x + tl.program_id(0) * 16 + tl.arange(0, 16))
    place, live = out + tl.arange(0, 16) % 4, value % 5 != 0
    tl.atomic_add(place, value, live)
    tl.atomic_max(place + 4, value, live)
    tl.atomic_min(place + 8, value, live)
    tl.atomic_or(place + 12, value & 0x111, live)
    tl.atomic_xor(place + 16, value, live)
    tl.atomic_add(out + 20, tl.atomic_add(out + 21, 1))
    tl.atomic_add(out + 22, (tl.atomic_cas(out + 23, 0, 9) == 0).to(tl.int32))


@scenario()
def atomics(device):
    out = torch.zeros(1, 24, dtype=torch.int32, device=device)
    _atomics[(9,)](integers(torch.int32, 9, 16).to(device), out)
    return out


@triton.jit
def _evens_first(x):
    row, lane = x + tl.program_id(0) * 512, tl.arange(0, 256)
    evens, odds = tl.load(row + 2 * lane), tl.load(row + 2 * lane + 1)
    tl.debug_barrier()
    tl.store(row + lane, evens)
    tl.store(row + 256 + lane, odds)


@scenario()
def shuffle_in_place(device):
    _evens_first[(3,)](x := normal(3, 512).to(device), num_warps=8)
    return x


@triton.jit
def _described(x, out, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [24, 1], [8, 16])
    target = tl.make_tensor_descriptor(out, [16, 32], [32, 1], [8, 16])
    corner = [tl.program_id(0) * 8, tl.program_id(1) * 16]
    target.store(corner, source.load(corner) + 1)


@scenario()
def descriptors(device):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    _described[(2, 2)](normal(11, 24).to(device), out := torch.zeros(16, 32, device=device), 11, 20)
    return out


def differing(name, got, expected):
    """How many elements of a scenario's result differ by more than it allows."""
    got, expected, tolerance = got.cpu(), expected.cpu(), SCENARIOS[name].tolerance
    same = (got == expected) | (got.isnan() & expected.isnan())
    if tolerance:
        same |= (got - expected).abs() <= tolerance * expected.abs().amax(1, keepdim=True)
    return int((~same).sum())


if __name__ == "__main__":
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    wanted = {name: each for name, each in SCENARIOS.items() if each.interpreted or not interpreting}
    torch.save({name: each.run("cpu") for name, each in wanted.items()}, sys.argv[2])
