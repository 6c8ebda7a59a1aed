"""The families' CUDA kernels on the simulated GPU, at the edges of their tiles."""

import random

import attrs
import pytest

from kernfuzz.backends.cuda.compiler import has_nvrtc
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.generate.draw import draw_recipe, plain_recipe
from kernfuzz.triage.explain import explain
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")

FAULTY, CORRECT = "faulty_matmul_reused_cuda", "matmul_reused_cuda"


@pytest.fixture(scope="module")
def worker():
    specs = ("ttt_step_cuda", "matmul_*_cuda", FAULTY, "faulty_row_scatter_triton")
    with Worker(WorkerSettings(specs, device="sim", timeout=300)) as worker:
        yield worker


def on_integers(worker, name, seed=0, dtype="bfloat16", sizes=(32, 128, 128), poison="nan"):
    dims = dict(zip(("rows", "depth", "columns"), sizes, strict=True))
    case = Case(plain_recipe(worker.catalog().profiles[name].space, dtype, dims, seed))
    case = case.with_array("lhs", pattern="integers").with_array("rhs", pattern="integers")
    return Call(name, case.with_recipe(poison=poison))


def test_the_fused_cuda_step_stays_within_the_budget(worker):
    space, choose = worker.catalog().profiles["ttt_step_cuda"].space, random.Random(0).randrange
    recipes = [
        attrs.evolve(draw_recipe(choose, space), dims={"batch": 2, "heads": 2, "head_size": size})
        for size in (1, 3, 32, 127, 129, 160) * 2
    ]
    verdicts = [worker.run([Call("ttt_step_cuda", Case(recipe))])[0] for recipe in recipes]
    assert {(each.outcome, each.where) for each in verdicts} == {(Outcome.PASSED, "simulated GPU")}, verdicts
    assert sum(verdict.checked_something for verdict in verdicts) > len(verdicts) / 2


@pytest.mark.parametrize("name", ["matmul_tiled_cuda", "matmul_transposed_cuda", CORRECT])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_cuda_matmuls_are_exact_on_integers(worker, name, dtype):
    for sizes in ((1, 1, 1), (17, 33, 18), (131, 16, 21)):
        (verdict,) = worker.run([on_integers(worker, name, dtype=dtype, sizes=sizes)])
        assert verdict.outcome is Outcome.PASSED and verdict.checked_something, verdict


def test_the_faulty_cuda_matmul_uses_the_previous_operand(worker):
    calls = [on_integers(worker, CORRECT, 1), on_integers(worker, FAULTY, 2, poison="zero")]
    earlier, verdict = (worker.run([call], detail=True)[0] for call in calls)
    assert earlier.outcome is Outcome.PASSED
    assert "thread 0 of block 0 loads shared operand[0] at kernel.cu:" in verdict.failure.message
    assert worker.request(explain, calls, False).lines == [
        "out in blocks of 16 rows: [stale, correct]",
        f"stale: computed from rhs of call 1 ({CORRECT})",
    ]


def test_dirty_shared_memory_shows_in_the_faulty_matmul(worker):
    assert worker.run([on_integers(worker, FAULTY)])[0].failure.kind == "nonfinite"


def test_the_faulty_triton_scatter_races_in_its_first_example(worker):
    example = worker.catalog().profiles["faulty_row_scatter_triton"].examples[0]
    assert worker.run(example.calls[:1])[0].failure.kind == "race"
