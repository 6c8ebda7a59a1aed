"""What the simulator computes: held to Triton's interpreter where that is right, and otherwise to torch."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernfuzz.declare.options import Skip

triton = pytest.importorskip("triton")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")

FILE = Path(__file__).parents[1] / "gpu" / "kernels" / "scenarios.py"
scenarios = runpy.run_path(str(FILE))
SCENARIOS, normal = scenarios["SCENARIOS"], scenarios["normal"]


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    file = tmp_path_factory.mktemp("interpreter") / "results.pt"
    command = [sys.executable, "-c", scenarios["ON_THE_HOST"], FILE, file]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return torch.load(file)


@pytest.fixture
def simulated(simulated_triton):
    return lambda name: SCENARIOS[name].run("cpu")


@pytest.mark.parametrize("name", [name for name, each in SCENARIOS.items() if each.interpreted])
def test_it_agrees_with_the_interpreter(simulated, interpreted, name):
    expected = interpreted[name]
    assert scenarios["differing"](name, simulated(name), expected) == 0
    assert scenarios["differing"](name, expected.roll(1, 1), expected) > 0


def test_bfloat16_arithmetic_rounds_each_result(simulated):
    x, y = normal(64).bfloat16()[4:], normal(64, seed=1).bfloat16()[4:]
    assert torch.equal(simulated("bfloat16_arithmetic")[:3, 4:], torch.stack([x + y, x - y, x * y]).double())


def test_narrowing_rounds_to_nearest_and_fp8_saturates(simulated):
    x, got = normal(256) * 2 ** torch.linspace(-12, 18, 256), simulated("narrowing")
    assert torch.equal(got[0], x.half().float()) and got[0].isinf().any()
    assert torch.equal(got[1], x.bfloat16().float())
    assert torch.equal(got[2], x.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert torch.equal(got[3], x.clamp(-57344, 57344).to(torch.float8_e5m2).float())
    assert (got[4].abs() <= x.abs()).all() and got[4].abs().max() == 65504
    assert torch.equal(got[5], (x.view(torch.int32) & -(2**16)).view(torch.float32))


@pytest.mark.parametrize(("name", "dropped_bits"), [("tf32_product", 13), ("bfloat16_product", None)])
def test_a_product_has_its_operands_rounding(simulated, name, dropped_bits):
    a, b = (normal(32, 32, seed=seed) * 20 for seed in (0, 1))
    exact = a.double() @ b.double().T
    if dropped_bits:
        a, b = ((each.view(torch.int32) & -(2**dropped_bits)).view(torch.float32) for each in (a, b))
    else:
        a, b = a.bfloat16(), b.bfloat16()
    assert (simulated(name) - a.double() @ b.double().T).abs().max() < 0.01
    assert (simulated(name) - exact).abs().max() > 1


@triton.jit
def total(x, out):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, 1024))))


def test_a_sum_in_16_bits_is_a_tree_as_on_a_gpu(launch):
    launch(total, 1, torch.ones(1024, dtype=torch.bfloat16), out := torch.zeros(1))
    assert out.item() == 1024  # one after another, it would stop at 256


@triton.jit
def to_integer(x, out):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)).to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_floats_become_integers_as_on_nvidia_s_gpus(launch, dtype):
    x = torch.tensor([1.9, -1.9, 1e30, -1e30, math.inf, -math.inf, math.nan, -0.0])
    launch(to_integer, 1, x, out := torch.ones(8, dtype=dtype))
    most, least = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    assert out.tolist() == [1, -1, most, least, most, least, 0, 0]


@triton.jit
def external(x, out, NAME: tl.constexpr):
    tl.store(out + tl.arange(0, 8), getattr(libdevice, NAME)(tl.load(x + tl.arange(0, 8))))


FLOATS = torch.tensor([-2.5, -0.5, 1e-6, 0.25, 0.5, 0.999, 1.5, 30.0])
WORDS = [0, 1, 6, -1, -(2**31), 2**20, 255, 12345]
REFERENCES = {
    "erfinv": (FLOATS, torch.erfinv),
    "erfc": (FLOATS, torch.erfc),
    "lgamma": (FLOATS, torch.lgamma),
    "normcdf": (FLOATS, torch.special.ndtr),
    "normcdfinv": (FLOATS, torch.special.ndtri),
    "cyl_bessel_i0": (FLOATS, torch.i0),
    "cyl_bessel_i1": (FLOATS, torch.special.i1),
    "j0": (FLOATS, torch.special.bessel_j0),
    "y1": (FLOATS, torch.special.bessel_y1),
    "erfcx": (FLOATS, torch.special.erfcx),
    "ilogb": (FLOATS, lambda x: x.abs().log2().floor()),
    "fast_expf": (FLOATS, torch.exp),
    "sinpi": (FLOATS[:7], lambda x: torch.sin(math.pi * x)),
    "saturatef": (FLOATS, lambda x: x.clamp(0, 1)),
    "round": (FLOATS, lambda x: torch.tensor([-3, -1, 0, 0, 1, 1, 2, 30])),
    "rint": (FLOATS, torch.round),
    "float2int_rd": (FLOATS, torch.floor),
    "popc": (WORDS, lambda word: (word % 2**32).bit_count()),
    "clz": (WORDS, lambda word: 32 - (word % 2**32).bit_length()),
    "ffs": (WORDS, lambda word: (word & -word).bit_length()),
    "brev": (WORDS, lambda word: (int(f"{word % 2**32:032b}"[::-1], 2) + 2**31) % 2**32 - 2**31),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_libdevice(launch, name):
    x, reference = REFERENCES[name]
    out = torch.zeros(8, dtype=torch.float64)
    if x is WORDS:
        launch(external, 1, torch.tensor(x, dtype=torch.int32), out, name)
        assert out.tolist() == [reference(word) for word in x]
    else:
        launch(external, 1, FLOATS, out, name)
        expected = reference(x.double()).float().double()
        torch.testing.assert_close(out[: len(x)], expected, rtol=2e-7, atol=0, equal_nan=True)


@triton.jit
def bracket(x, y, out):
    lane = tl.arange(0, 8)
    a, b = tl.load(x + lane), tl.load(y + lane)
    tl.store(out + lane, libdevice.div_rd(a, b))
    tl.store(out + 8 + lane, libdevice.div_ru(a, b))


def test_directed_rounding_brackets_the_exact_result(launch):
    x, y, out = normal(8), normal(8, seed=1), torch.zeros(2, 8)
    launch(bracket, 1, x, y, out)
    exact = x.double() / y.double()
    assert ((out[0] < exact) & (exact < out[1])).all()
    assert torch.equal(torch.nextafter(out[0], out[1]), out[1])


@triton.jit
def nudged(x, out):
    one, tiny = tl.load(x), tl.load(x + 1)
    tl.store(out, libdevice.add_ru(one, tiny))
    tl.store(out + 1, libdevice.sub_rz(one, tiny))
    tl.store(out + 2, libdevice.add_rd(one, tiny))


def test_directed_rounding_sees_a_term_however_small(launch):
    launch(nudged, 1, torch.tensor([1, 1e-30]), out := torch.zeros(3))
    assert out.tolist() == [1 + 2**-23, 1 - 2**-24, 1]


@triton.jit
def of_words(x, out):
    a, b, c = tl.load(x), tl.load(x + 1), tl.load(x + 2)
    tl.store(out, libdevice.hadd(a, b))
    tl.store(out + 1, libdevice.rhadd(a, b))
    tl.store(out + 2, libdevice.mul24(a, c))
    tl.store(out + 3, libdevice.byte_perm(a, b, c))


def test_libdevice_on_several_words(launch):
    launch(of_words, 1, torch.tensor([0x7FFFFFFE, 0x70605041, 0x4560]).int(), out := torch.zeros(4).int())
    assert out.tolist() == [0x7830281F, 0x78302820, -2 * 0x4560, 0x415060FE]


@triton.jit(repr=lambda specialisation: "named_by_its_author")
def from_constant(x: tl.const, out):
    tl.store(out, tl.load(x + 1))


def test_a_pointer_to_constants_is_read(launch):
    launch(from_constant, 1, torch.tensor([1.0, 2.0]), out := torch.zeros(1))
    assert out.item() == 2


def test_a_compiled_kernel_has_the_name_that_triton_gives_it(simulated_triton):
    kernel = from_constant.warmup(torch.zeros(2), torch.zeros(1), grid=(1,))
    assert kernel.name == kernel.metadata.name == "named_by_its_author"


@triton.jit
def misspelt(x):
    tl.store(x, tl.lod(x))


def test_a_compile_error_hides_the_frames_that_triton_hides(launch):
    with pytest.raises(triton.CompilationError, match="lod") as caught:
        launch(misspelt, 1, torch.zeros(1))
    assert not any(entry.path.name == "code_generator.py" for entry in caught.traceback)


@triton.jit
def talkative(x):
    if tl.program_id(1) == 1:
        pair = tl.load(x + tl.arange(0, 2))
        tl.device_print("here")
        tl.device_print("bits", tl.sum(pair).to(tl.int16), hex=True)
        tl.device_print("both", pair[None, :], pair.to(tl.int8).to(tl.uint8))


def test_a_print_has_a_line_for_each_lane(launch, capsys):
    launch(talkative, (1, 2), torch.tensor([-2.0, 0.5]))
    assert [line.removeprefix("pid (0, 1, 0) ") for line in capsys.readouterr().out.splitlines()] == [
        "here",
        "idx () bits: 0xffff",
        "idx (0, 0) both: (operand 0) -2.000000",
        "idx (0, 1) both: (operand 0) 0.500000",
        "idx (0) both: (operand 1) 254",
        "idx (1) both: (operand 1) 0",
    ]


@triton.jit
def through_pointers(x, out, MIXED: tl.constexpr):
    lane = tl.arange(0, 2)
    pointers = tl.load(x + lane).to(tl.pointer_type(tl.int64)) + 1
    if MIXED:
        pointers = tl.where(lane == 0, pointers, x)
    tl.store(out + lane, pointers.to(tl.int64))


def test_an_integer_keeps_every_bit_through_a_pointer(launch):
    x, out = torch.tensor([2**62 + 5, -(2**60)]), torch.zeros(2, dtype=torch.int64)
    launch(through_pointers, 1, x, out, False)
    assert torch.equal(out, x + 8)


def test_among_pointers_to_tensors_it_must_be_an_address(launch):
    x, out = torch.tensor([4096, 0]), torch.zeros(2, dtype=torch.int64)
    launch(through_pointers, 1, x, out, True)
    assert out.tolist() == [4104, x.data_ptr()]
    with pytest.raises(Skip, match="a pointer that is no address"):
        launch(through_pointers, 1, x + 2**62, out, True)
