"""Imports, NVRTC, torch.compile and extension builds are not the kernel's time."""

import pytest

from kernfuzz.backends.cuda.compiler import has_nvrtc

IMPORTS = """
import importlib
from unittest import mock

def module(name, text="import __main__; PHASE = __main__.phase()"):
    open(f"{name}.py", "w").write(text)
    importlib.invalidate_caches()

for name in ("by_statement", "by_name", "outside"):
    module(name)
module("broken", "1 / 0")
with kernel_call():
    clock.set(Phase.KERNEL, elapsed=1e6)
    import by_statement
    seen["first"] = [by_statement.PHASE, importlib.import_module("by_name").PHASE]
    with contextlib.suppress(ZeroDivisionError):
        import broken
    seen["afterwards"] = [phase(), clock.read()[1] >= 1e6]
    with mock.patch.object(PhaseClock, "read") as read:
        import by_statement
        importlib.import_module("by_name")
    seen["readings"] = read.call_count
import outside
seen["outside"] = outside.PHASE
"""
NVRTC = """
from unittest import mock
import kernfuzz as kf
from cuda.bindings import driver, nvrtc

torch = sys.modules["torch"] = mock.MagicMock(Tensor=type("Tensor", (), {}))
torch.cuda.get_device_capability.return_value = (9, 0)
torch.cuda.current_stream().cuda_stream = 0
steps = seen["steps"] = []
compile_program, done = nvrtc.nvrtcCompileProgram, (driver.CUresult.CUDA_SUCCESS, 1)
nvrtc.nvrtcCompileProgram = lambda *a: steps.append(f"compile {phase()}") or compile_program(*a)
driver.cuModuleLoadData = driver.cuModuleGetFunction = lambda *a: done
driver.cuLaunchKernel = lambda *a: steps.append(f"launch {phase()}") or done
with kernel_call("cuda"):
    for _ in range(2):
        kf.CudaKernel("__global__ void nothing() {}", "nothing").launch(1, 1)
"""
TORCH = """
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils import cpp_extension
from kernfuzz.backends.builds.extension_lock import MARK

steps = []

def compiler(name):
    def compile_graph(graph, inputs):
        steps.append(f"compile {name} {phase()}")
        return lambda *inputs: steps.append(f"run {name} {phase()}") or graph(*inputs)
    return compile_graph

def record(name, function):
    steps.clear()
    try:
        with kernel_call():
            function()
    except Skip as reason:
        steps[:] = [str(reason)]
    seen[name] = steps[:]

backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
sine = torch.compile(lambda x: x.sin(), backend=backend)
torch.compiler.reset()
record("gradient", lambda: sine(torch.ones(3, requires_grad=True)).sum().backward())

for whole in (False, True):
    static = torch.compile(eval("lambda x: x + 1"), backend=compiler("f"), dynamic=False, fullgraph=whole)
    for size in range(2, 14):
        record(f"last shape {whole}", lambda: static(torch.ones(size)))
record("many in one case", lambda: [static(torch.ones(size)) for size in range(20, 40)])
record("the next case", lambda: static(torch.ones(50)))

cpp_extension._write_ninja_file_and_build_library = lambda **_: steps.append(f"build {phase()}")
cpp_extension._import_module_from_library = lambda *_: None
os.mkdir("extension")
open("extension/lock", "wb").write(MARK)
record("inline", lambda: cpp_extension.load_inline("one", "", build_directory="extension"))
record("load", lambda: cpp_extension.load("two", ["extension/main.cpp"], build_directory="extension"))
seen["left"] = os.listdir("extension")

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

class Ended(Exception):
    pass

class Probe:
    '''As `self`, it ends one of Inductor's methods at its first step.'''
    def __getattr__(self, name):
        raise Ended(phase(), clock.read()[1] < 1e6)

launch = {"grid": None, "stream": 0}
for method, options in {"precompile": {}, "bench": launch | {"launcher": None}, "run": launch}.items():
    with kernel_call("cuda") as watch:
        clock.set(Phase.KERNEL, elapsed=1e6)
        try:
            getattr(CachingAutotuner, method)(Probe(), **options)
        except Ended as ended:
            seen[method] = [*ended.args, len(watch.limits)]
"""


@pytest.fixture(scope="module")
def torch(observe):
    pytest.importorskip("torch")
    return observe(TORCH)


def test_only_a_first_import_inside_a_kernel_call_stops_its_clock(observe):
    assert observe(IMPORTS) == {
        "first": ["BUILD", "BUILD"],
        "afterwards": ["KERNEL", True],
        "readings": 0,
        "outside": "HARNESS",
    }


@pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")
def test_nvrtc_compiles_off_the_kernels_clock(observe):
    assert observe(NVRTC, device="cuda")["steps"] == ["compile BUILD", "launch KERNEL", "launch KERNEL"]


def test_torch_compiles_both_passes_off_the_kernels_clock(torch):
    assert ", ".join(torch["gradient"]) == (
        "compile forward BUILD, run forward KERNEL, compile backward BUILD, run backward KERNEL"
    )


@pytest.mark.parametrize("whole", [False, True])
def test_the_twelfth_shape_is_compiled_like_the_first(torch, whole):
    assert torch[f"last shape {whole}"] == ["compile f BUILD", "run f KERNEL"]


def test_a_case_that_passes_the_limit_by_itself_is_skipped_and_spoils_no_other(torch):
    (reason,) = torch["many in one case"]
    assert "over 8 times, and then run it eagerly" in reason
    assert torch["the next case"] == ["compile f BUILD", "run f KERNEL"]


def test_an_extension_is_built_off_the_kernels_clock_though_a_killed_build_left_its_lock(torch):
    assert torch["inline"] == torch["load"] == ["build BUILD"]
    assert "lock" not in torch["left"]


def test_inductors_trials_have_their_own_timeout_and_its_choice_is_a_limit(torch):
    assert torch["precompile"] == ["BUILD", True, 0]
    assert torch["bench"] == ["KERNEL", True, 0]
    assert torch["run"] == ["KERNEL", False, 1]
