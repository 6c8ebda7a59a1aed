"""`kernfuzz simulate`: a user's own program on the simulated GPU."""

import os
import re
from pathlib import Path

import pytest

KERNELS = """
import torch
import triton
import triton.language as tl

@triton.jit
def count(total, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_add(total, 1.0)
    else:
        tl.store(total, tl.load(total) + 1.0)

@triton.jit
def pad(x, out):
    lanes = tl.arange(0, 4)
    tl.store(out + lanes, tl.load(x + lanes, mask=lanes < 3))

@triton.jit
def halt(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, %pm0;", "=r", [], tl.int32, False, 1))

@triton.jit
def queue(tickets, order):
    tl.store(order + tl.atomic_add(tickets, 1), tl.program_id(0))

def zeros(size, **options):
    return torch.zeros(size, device="cuda", **options)
"""
SUITE = """
import unittest
import pytest
from kernfuzz.simulate import inside
from kernels import *

@pytest.mark.parametrize("programs", [2, 3, 5])
def test_racy(programs):
    count[(programs,)](zeros(1), False)

def test_atomic():
    count[(3,)](total := zeros(1), True)
    assert total.item() == 3

def test_short():
    pad[(1,)](zeros(3), zeros(3))

def test_unknown_assembly():
    halt[(1,)](zeros(1, dtype=torch.int32))

class TestOld(unittest.TestCase):
    def test_graph(self):
        torch.cuda.CUDAGraph()

def test_tall_grid():
    with pytest.raises(RuntimeError, match="a grid is at most") as raised:
        count[(1, 65536)](zeros(1), True)
    assert inside.why_skipped(raised.value) is None

@triton.jit
def follow(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

def test_forgotten_in_a_table():
    host = torch.zeros(1)
    follow[(1,)](torch.tensor([host.data_ptr()], device="cuda"))

def test_forgotten_device():
    with pytest.raises(ValueError, match="total.*CPU tensor"):
        count[(1,)](torch.zeros(1), True)
    count[(1,)](torch.zeros(1).pin_memory(), True)
"""
SCRIPT = """
import sys
from kernels import *

order = zeros(16, dtype=torch.int32)
queue[(16,)](zeros(1, dtype=torch.int32), order)
print(__name__, sys.argv[1:], "order", order.tolist())
pad[(1,)](zeros(3), zeros(4))

import kernfuzz as kf
source = "__global__ void k(float* y) { extern __shared__ float s[]; y[0] = fmaxf(s[1], 0); }"
if "--help" in sys.argv:
    kf.CudaKernel(source, "k").launch(1, 1, zeros(1), shared=8)
"""


def test_the_device_that_host_code_sees(kernfuzz):
    checks = Path(__file__).with_name("illusion_checks.py")
    result = kernfuzz("simulate", "-m", "pytest", "-q", "-p", "no:cacheprovider", checks)
    assert result.code == 0 and " passed in " in result.output, result.output
    assert "skipped" not in result.output and "no launch was simulated" in result.output


def test_a_suite_that_passes_fails_by_its_faults(kernfuzz):
    kernfuzz.write(KERNELS)
    kernfuzz.write(SUITE, "test_suite.py")
    kernfuzz.write("import torch\ntorch.cuda.CUDAGraph()", "test_graphs.py")
    result = kernfuzz("simulate", "-m", "pytest", "-q")
    assert result.code == 1 and "8 passed, 3 skipped" in result.output, result.output
    assert result.output.count("nothing orders them") == 1 and "race  simulated GPU, 3 times" in result.output
    assert "kernels.py:13" in result.output
    assert "test_suite.py::test_racy[2] and 2 other tests" in result.output
    assert "out-of-bounds" in result.output and "test_atomic" not in result.output
    assert "assembly" in result.output and "CUDA graphs" in result.output
    assert "the address of a CPU tensor" in result.output
    assert "7 launches on the simulated GPU, with seed 0: 2 faults" in result.output


def test_a_script_with_its_arguments_a_seed_and_a_warning(kernfuzz):
    kernfuzz.write(KERNELS)
    kernfuzz.write(SCRIPT, "script.py")
    plain = kernfuzz("simulate", "script.py", "--strict", "--help")
    assert plain.code == 0 and "__main__ ['--strict', '--help']" in plain.output, plain.output
    assert "3 launches" in plain.output and "0 faults, 1 warning" in plain.output
    strict = kernfuzz("simulate", "--seed", 1, "--strict", "script.py")
    assert "only where its PTX runs; --threads runs it" in plain.output
    unwritten = "whether an undefined value reaches a result: thread 0 of block 0 loads shared s[1]"
    assert unwritten in plain.output and "undefined value reaches" not in strict.output
    assert strict.code == 2 and "warning: " in strict.output and "kernels.py:18" in strict.output
    first, second = (each.output.partition("order")[2].partition("]")[0] for each in (plain, strict))
    assert first != second


@pytest.mark.parametrize(
    ("source", "flags", "code", "words"),
    [
        ("print('fine')", [], 0, "no pass of any kernel"),
        ("print('fine')", ["--strict"], 2, "no pass of any kernel"),
        ("raise SystemExit(3)", [], 1, "failed with exit code 3"),
        ("import os; os.kill(os.getpid(), 9)", [], 1, "ended by a signal"),
        ("import torch; torch.cuda.graph(None)", [], 2, "does not model CUDA graphs (at script.py:1)"),
    ],
)
def test_how_a_script_ends(kernfuzz, source, flags, code, words):
    (kernfuzz.path / "script.py").write_text(source)
    result = kernfuzz("simulate", *flags, "script.py")
    assert result.code == code and words in result.output and "Traceback" not in result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["-m", "no_such_module"], "no module is named"),
        (["missing.py"], "no such file"),
        (["pytest"], "write -m pytest"),
        (["."], "is a folder"),
        (["--sed", "1", "-m", "pytest"], "no option --sed"),
        (["-m", "pytest"], "TRITON_INTERPRET=1"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch):
    from kernfuzz.errors import HarnessError
    from kernfuzz.simulate.program import simulate

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
    with pytest.raises(HarnessError, match=words):
        simulate(arguments, 0)


TUNED = """
from kernels import *

def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)

tuned = triton.autotune([triton.Config({{"VALUE": value}}) for value in {values}], key=[])(triton.jit(fill))
tuned[(1,)](out := zeros(1))
print("stored", out.item())
"""


@pytest.mark.parametrize("values", [[7], [7, 8]])
def test_configurations_that_gave_no_result_are_not_examined(kernfuzz, values):
    kernfuzz.write(KERNELS)
    kernfuzz.write(TUNED.format(values=values), "script.py")
    result = kernfuzz("simulate", "script.py")
    assert result.code == 0 and "stored 7.0" in result.output, result.output
    assert ("not examined: 1 of the 2 autotune configurations of fill" in result.output) == (len(values) > 1)
    assert kernfuzz("simulate", "--strict", "script.py").code == (2 if len(values) > 1 else 0)


EACH = """
from kernels import *

def fill(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE != 9)
    tl.store(out, VALUE)

configurations = [triton.Config({"VALUE": value}) for value in (7, 8, 9, 11)]
tuned = triton.autotune(configurations, key=[])(triton.jit(fill))
tuned[(1,)](out := zeros(1))
assert out.item() != 8
"""


def test_each_configuration_can_give_the_results(kernfuzz):
    kernfuzz.write(KERNELS)
    kernfuzz.write(EACH.replace(", 11)", ")"), "script.py")
    result = kernfuzz("simulate", "--configuration", "all", "script.py")
    assert result.code == 1 and result.output.endswith("3 runs; failed with --configuration 2\n"), (
        result.output
    )
    assert re.findall(r"configuration (\d): fill ran with VALUE=(\d)", result.output) == [
        ("1", "7"),
        ("2", "8"),
        ("3", "7"),
    ]
    assert re.findall(r"configuration (\d): .* instead, as that one is pruned", result.output) == ["3"]
    header, error, following = map(
        result.output.index, ("== --configuration 2", "Assert", "== --configuration 3")
    )
    assert header < error < following
    assert "1 of the 3 autotune configurations of fill, which were pruned or cannot launch" in result.output


@pytest.mark.parametrize(
    ("number", "code", "words"),
    [
        ("4", 0, "fill ran with VALUE=11, num_warps=4, num_stages=3\n"),
        ("5", 2, "has 5 autotune configurations: the most is 4"),
        ("0", 2, "a number from 1"),
    ],
)
def test_one_configuration_is_chosen_by_its_number(kernfuzz, number, code, words):
    kernfuzz.write(KERNELS)
    kernfuzz.write(EACH, "script.py")
    result = kernfuzz("simulate", "--strict", "--configuration", number, "script.py")
    assert result.code == code and words in result.output, result.output


def test_a_fault_names_the_trial_that_it_was_in_and_no_other(kernfuzz):
    kernfuzz.write(KERNELS)
    strays = EACH.replace("store(out, VALUE)", "store(out + (VALUE == 8), VALUE)")
    later = "queue[(2,)](zeros(1, dtype=torch.int32), zeros(1))\n"
    result = kernfuzz("simulate", kernfuzz.write(strays + later, "script.py"))
    assert result.code == 1 and "2 faults" in result.output, result.output
    assert re.findall("in the autotuner's trial of ([^,]*)", result.output) == ["fill with VALUE=8"]


def test_an_interrupt_ends_the_runs():
    from kernfuzz.simulate import configurations, journal, program

    tuned = [program.Seen(journal.Entry(journal.Topic.TUNED, "VALUE=7", "fill", choices=4), 1, 0)]
    runs = configurations.one_for_each(lambda number: program.Simulation(0, 1, tuned, number == 2))
    assert [number for number, _ in runs] == [1, 2]


EMPTY = """
from kernels import *

like = zeros(4)
made = [torch.empty(4, device="cuda"), torch.empty_like(like), like.new_empty(4, dtype=torch.bfloat16)]
made += [torch.empty_strided((2,), (3,), device=0), torch.empty(1, device="cuda", requires_grad=True)]
with torch.device("cuda"):
    made.append(torch.empty(4))
assert all(tensor.is_cuda and tensor.isnan().all() for tensor in made)
assert like.new_empty(2, dtype=torch.int32).tolist() == [-1, -1]
assert like.new_empty(2, dtype=torch.bool).view(torch.uint8).tolist() == [1, 1]
assert torch.empty(4, device="meta").is_meta and torch.empty_like(like.to_sparse()).is_sparse
assert torch.empty(2**31, dtype=torch.int8, device="cuda")[2**30] == 0  # its pages were never touched

for programs in (4, 3):
    del made
    queue[(programs,)](zeros(1, dtype=torch.int32), made := torch.empty(4, device="cuda"))
    print(programs, "programs wrote all:", bool(made.isfinite().all()))
"""


def test_what_no_kernel_wrote_is_not_a_freed_result(kernfuzz):
    kernfuzz.write(KERNELS)
    result = kernfuzz("simulate", kernfuzz.write(EMPTY, "script.py"))
    assert result.code == 0, result.output
    assert "4 programs wrote all: True\n3 programs wrote all: False" in result.output


def test_what_a_program_catches_or_leaves_running_is_still_told(kernfuzz):
    kernfuzz.write(KERNELS)
    script = """
    import contextlib, os, subprocess, sys
    from kernels import *

    @triton.jit(debug=True)
    def insisting(x):
        tl.device_assert(tl.load(x) > 0, "positive")

    if sys.argv[1:]:
        with contextlib.suppress(RuntimeError):
            insisting[(1,)](zeros(1))
        waiting = "import os, time\\nwhile not os.path.exists('done'): time.sleep(0.1)"
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen([sys.executable, "-c", waiting], **quiet)
    insisting[(1,)](zeros(1) + 1)
    """
    kernfuzz.write(script, "script.py")
    try:
        results = [kernfuzz("simulate", "--strict", "script.py", *given) for given in ([], ["careless"])]
    finally:
        (kernfuzz.path / "done").touch()
    assert [result.code for result in results] == [0, 2]
    for words in ("a launch stopped", "1 background job that the program left running"):
        assert [words in result.output for result in results] == [False, True]
