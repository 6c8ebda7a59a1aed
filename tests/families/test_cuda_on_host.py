"""The logic of the CUDA kernels, from the same source compiled as host C++. This is no test of a GPU."""

import contextlib
import ctypes
import random
import re
import shutil
import subprocess
from pathlib import Path

import attrs
import numpy as np
import pytest

from kernfuzz.backends.cuda import kernel as cuda_kernel
from kernfuzz.backends.cuda.arguments import pack
from kernfuzz.backends.cuda.compiler import compile_source, has_nvrtc
from kernfuzz.backends.cuda.shared_memory import FILL
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.phase import PhaseClock
from kernfuzz_targets.fast_weight import ttt_step_cuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not has_nvrtc() or not shutil.which("g++"), reason="needs NVRTC and g++")


@contextlib.contextmanager
def on_host(folder, source, kernels):
    """Launches run on a host whose one multiprocessor keeps its shared memory between them."""
    source = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\];", r"\1* \2 = static_cast<\1*>(dynamic_shared_memory);", source
    )
    for index, name in enumerate(kernels):
        source += (
            f'extern "C" void launch{index}(Extent* e, const char** a, void* s) {{ run({name}, e, a, s); }}\n'
        )
    path, header = folder / "kernels.so", Path(__file__).with_name("host_cuda.h")
    flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-include", header, "-o", path, "-x", "c++", "-"]
    subprocess.run(["g++", *flags], input=source, text=True, check=True)
    library, memory = ctypes.CDLL(str(path)), ctypes.create_string_buffer(2**16)

    def dispatch(kernel, grid, block, arguments, shared):
        assert shared <= len(memory)
        packed = pack(kernel.name, arguments, compile_source(kernel.source, kernel.name, "sm_90").parameters)
        launch = library[f"launch{kernels.index(kernel.name)}"]
        launch((ctypes.c_uint * 6)(*grid, *block), (ctypes.c_char_p * len(packed))(*packed), memory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_kernel, "dispatch", dispatch)
        yield


@pytest.fixture(scope="module")
def matmul_cuda(tmp_path_factory):
    from kernfuzz_targets.kernels import matmul_cuda

    kernels = ["tiled<float>", "tiled<bfloat16>", "resident<float, 0>", "resident<bfloat16, 0>"]
    kernels += ["resident<bfloat16, 16>", FILL.name]
    with on_host(tmp_path_factory.mktemp("cuda"), matmul_cuda.SOURCE + FILL.source, kernels):
        yield matmul_cuda


def test_the_fused_cuda_step_stays_within_the_budget(tmp_path):
    from kernfuzz_targets.kernels import fast_weight_cuda

    name, choose = ttt_step_cuda.name, random.Random(0).randrange
    runner = Runner({name: attrs.evolve(ttt_step_cuda, requires=())}, "cpu", PhaseClock())
    space = space_of(ttt_step_cuda)
    with on_host(tmp_path, fast_weight_cuda.SOURCE, ["step<float>", "step<bfloat16>"]):
        verdicts = [
            runner.run(Call(name, Case(attrs.evolve(draw_recipe(choose, space), dims=dims))))
            for size in (1, 3, 32, 127, 129, 160)
            for dims in [{"batch": 2, "heads": 2, "head_size": size}] * 4
        ]
    assert {verdict.outcome for verdict in verdicts} == {Outcome.PASSED}, verdicts
    assert sum(verdict.checked_something for verdict in verdicts) > len(verdicts) / 2


def integers(seed, rows, columns, dtype=torch.bfloat16):
    return torch.from_numpy(np.random.default_rng(seed).integers(-8, 8, (rows, columns))).to(dtype)


@pytest.mark.parametrize("kernel", ["tiled", "resident"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (17, 33, 18), (131, 16, 5), (32, 128, 128)]
)
def test_cuda_matmuls_are_exact_on_integers(matmul_cuda, kernel, dtype, rows, depth, columns):
    lhs, rhs = integers(0, rows, 2 * depth, dtype)[:, ::2], integers(1, columns, depth, dtype).T
    assert torch.equal(getattr(matmul_cuda, kernel)(lhs, rhs), lhs.float() @ rhs.float())


def test_the_faulty_cuda_matmul_uses_the_previous_operand(matmul_cuda):
    lhs, rhs, previous = integers(0, 32, 128), integers(1, 128, 128), integers(2, 128, 128)
    matmul_cuda.resident(lhs, previous)
    out = matmul_cuda.resident(lhs, rhs, early_rows=16)
    assert torch.equal(out[:16], lhs[:16].float() @ previous.float())
    assert torch.equal(out[16:], lhs[16:].float() @ rhs.float())


@pytest.mark.parametrize(("early_rows", "poisoned_rows"), [(16, 16), (0, 0)])
def test_dirty_shared_memory_shows_only_in_the_faulty_matmul(matmul_cuda, early_rows, poisoned_rows):
    FILL.launch(1, 32, 0xFFFFFFFF, 2**14, shared=2**16)
    out = matmul_cuda.resident(integers(0, 32, 128), integers(1, 128, 128), early_rows=early_rows)
    assert out.isnan().sum() == poisoned_rows * 128
