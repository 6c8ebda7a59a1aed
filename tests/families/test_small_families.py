"""The matmul, scatter and random-bits families, through the real command and on the host."""

import random
import subprocess
import sys
from importlib.util import find_spec

import pytest

from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.recipe import Call, Case
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["jax", "torch", "triton"])), reason="needs jax, torch and Triton"
)

SKIPPED = {"matmul_tiled_cuda", "matmul_transposed_cuda", "matmul_reused_cuda", "random_bits_hardware_pallas"}


def test_declaring_the_families_imports_no_framework():
    code = (
        "import sys; from kernfuzz_targets import matmul, random_bits, scatter\n"
        "assert not {'torch', 'jax', 'triton'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_correct_kernels_pass_where_they_can_run(kernfuzz):
    patterns = ["matmul_*", "row_scatter_*", "lane_scatter_*", "random_bits_*"]
    result = kernfuzz("run", *patterns, "--cases", 8, "--device", "cpu")
    assert result.code == 0, result.output
    assert len(result.json["targets"]) == 17
    for target in result.json["targets"]:
        name = target["name"]
        assert target["status"] == ("skipped" if name in SKIPPED else "passed"), result.output
        line = next(line for line in result.output.splitlines() if line.startswith(f"{name} "))
        where = {"pallas": "Pallas TPU interpreter", "triton": "Triton interpreter"}.get(
            name.rpartition("_")[2], ""
        )
        assert name in SKIPPED or where in line


def test_the_stale_matrix_unit_is_found_and_the_repair_passes_its_case(kernfuzz):
    found = kernfuzz(
        "run", "faulty_matmul_*", "faulty_row_scatter_triton", "--max-findings", 1, "--device", "cpu"
    )
    assert found.code == 1, found.output
    for form in ("reused", "transposed"):
        assert found.finding(f"faulty_matmul_{form}_model")["kind"] == "stale-state"
    for only_on_a_gpu in ("faulty_matmul_reused_cuda", "faulty_row_scatter_triton"):
        assert found.target(only_on_a_gpu)["status"] == "skipped"
    repaired = kernfuzz("replay", "faulty_matmul_reused_model", "--against", "matmul_reused_model")
    assert repaired.code == 0, repaired.output


def test_each_faulty_pallas_kernel_fails_within_a_few_cases():
    """Without the command, whose shrinking and triage would compile these kernels dozens of times."""
    kinds = {
        "faulty_row_scatter_pallas": "race",
        "faulty_lane_scatter_pallas": "mismatch",
        "faulty_random_bits_philox_pallas": "mismatch",
    }
    with Worker(WorkerSettings(tuple(kinds), device="cpu")) as worker:
        profiles, choose = worker.catalog().profiles, random.Random(0).randrange
        for name, kind in kinds.items():
            calls = [Call(name, Case(draw_recipe(choose, profiles[name].space))) for _ in range(10)]
            assert worker.run(calls, until_failure=True)[-1].failure.kind == kind
