"""The five families with no accelerator: on the simulated GPU, and in the Pallas interpreter."""

import itertools
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from kernfuzz.data.verdict import Outcome
from kernfuzz.generate.sampler import Sampler
from kernfuzz.options import ENGINES
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["jax", "torch", "triton"])), reason="needs jax, torch and Triton"
)

FAMILIES = ("ttt_*", "matmul_*", "row_scatter_*", "lane_scatter_*", "bev_pool_*", "random_bits_*")
NEED_HARDWARE = ("_ascend", "_hardware_pallas")
PLACES = {"pallas": "Pallas TPU interpreter", "triton": "simulated GPU", "cuda": "simulated GPU"}
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def worker():
    with Worker(WorkerSettings((*FAMILIES, "faulty_*"), device="cpu", timeout=300)) as worker:
        yield worker


def default_calls(worker, name, count):
    """The start of what `kernfuzz run` would try, without the shrinking that would follow a failure."""
    sampler = Sampler(worker.catalog().profiles[name], 1, hypothesis_share=ENGINES["auto"])
    return [step.call for step in itertools.islice(sampler.steps, count)]


def test_declaring_the_families_imports_no_framework():
    code = (
        "import sys; from kernfuzz_targets import bev_pool, fast_weight, matmul, random_bits, scatter\n"
        "assert not {'torch', 'jax', 'triton'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_correct_kernels_pass_where_they_can_run(kernfuzz):
    """Eight cases take in BEV pooling's five fixed sizes and its ValueError, and then drawn ones."""
    result = kernfuzz("run", *FAMILIES, "--cases", 8, "--timeout", "5m", env=NO_GPU)
    assert result.code == 0, result.output
    assert len(result.json["targets"]) == 31
    for target in result.json["targets"]:
        name = target["name"]
        if name.endswith(NEED_HARDWARE):
            assert target["status"] == "skipped" and target["reason"], result.output
        else:
            assert target["status"] == "passed", result.output
            assert PLACES.get(name.rpartition("_")[2], "cpu") in target["where"]


def test_the_stale_matrix_unit_is_found_and_the_repair_passes_its_case(kernfuzz):
    found = kernfuzz("run", "faulty_matmul_*_model", "--max-findings", 1)
    assert found.code == 1, found.output
    for form, blocks in (("reused", "[stale, correct]"), ("transposed", "[stale, zero]")):
        finding = found.finding(f"faulty_matmul_{form}_model")
        assert finding["kind"] == "stale-state" and blocks in " ".join(finding["explanation"])
        assert finding["explanation"][1].startswith("stale: computed from rhs of call 1 (")
    assert kernfuzz("replay", "faulty_matmul_*_model").code == 1
    for form in ("reused", "transposed"):
        repaired = kernfuzz("replay", f"faulty_matmul_{form}_model", "--against", f"matmul_{form}_model")
        assert repaired.code == 0, repaired.output


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("faulty_ttt_step_triton", {"mismatch"}),
        ("faulty_row_scatter_pallas", {"race"}),
        ("faulty_lane_scatter_pallas", {"mismatch"}),
        ("faulty_bev_pool_triton", {"race"}),
        ("faulty_bev_pool_without_depth_torch", {"mismatch", "nonfinite"}),
        ("faulty_random_bits_philox_pallas", {"mismatch"}),
    ],
)
def test_a_default_run_meets_each_planted_fault_early(worker, name, kinds):
    assert worker.run(default_calls(worker, name, 60), until_failure=True)[-1].failure.kind in kinds


def test_the_first_case_of_a_costly_layer_or_pool_is_small_and_judged(worker):
    """A run that is past its deadline still waits for one judged case of each target."""
    for name in ("ttt_full_torch", "ttt_fused_triton", "bev_pool_triton", "bev_pool_without_depth_triton"):
        (call,) = default_calls(worker, name, 1)
        assert worker.catalog().profiles[name].space.weight(call.case.recipe.dims) < 256
        assert worker.run([call])[0].judged["out"][0] > 0


def test_the_fast_weight_sweep_runs_reduced_on_the_simulated_gpu(kernfuzz):
    flags = ["--grid", "head_size=32", "--grid", "tokens=2", "--seeds", 1, "--json", "summary.json"]
    result = kernfuzz("sweep", "ttt_*", *flags, "--timeout", "5m", env=NO_GPU)
    assert result.code == 0, result.output
    assert [
        (s["target"], s["status"], s["declared"], s["configurations"]) for s in result.json["sweeps"]
    ] == [
        ("ttt_fused_triton", "passed", 360, 2),
        ("ttt_fused_triton", "passed", 3, 3),
        ("ttt_fused_cuda", "passed", 360, 2),
        ("ttt_fused_cuda", "passed", 3, 3),
    ]
    for reference, extremes in (result.json["sweeps"][:2], result.json["sweeps"][2:]):
        assert reference["where"]["kernel"] == "simulated GPU"
        assert {criterion["status"] for criterion in reference["criteria"]} == {"passed", "holds"}
        assert len(reference["pairings"]) == 5 and all(
            pairing["max"] > 0 for pairing in reference["pairings"]
        )
        assert [entry["scale"] for entry in extremes["largest"] if entry["path"] == "kernel"] == [
            100,
            1e-3,
            0,
        ]


# Only the interface of mx_driving: the order of the saved ranks, and a gradient with the channels last.
MX_DRIVING = """
import sys, types, torch
from kernfuzz_targets.kernels.bev_pool_torch import pool, rows_of

def bev_pool_v3(depth, feat, ranks_depth, ranks_feat, ranks_bev, shape):
    assert type(shape) is list and shape[-1] % 8 == 0 and ranks_bev.dtype == torch.int32
    rows = rows_of(ranks_bev, shape) if depth is None else ranks_bev
    return pool(depth, feat, ranks_depth, ranks_feat, rows, shape)

class BEVPoolV3:
    @staticmethod
    def backward(context, grad_out):
        depth, feat, ranks_feat, ranks_depth, rows = context.saved_tensors
        leaves = [x if x is None else x.detach().requires_grad_() for x in (depth, feat)]
        pool(*leaves, ranks_depth, ranks_feat, rows, grad_out.shape).permute(0, 2, 3, 4, 1).backward(grad_out)
        return *(x if x is None else x.grad for x in leaves), None, None, None, None

sys.modules["mx_driving"] = types.SimpleNamespace(bev_pool_v3=bev_pool_v3)
sys.modules["mx_driving.ops.bev_pool_v3"] = types.SimpleNamespace(BEVPoolV3=BEVPoolV3)

from kernfuzz_targets.bev_pool import bev_pool_ascend, bev_pool_without_depth_ascend
bev_pool_ascend.requires = bev_pool_without_depth_ascend.requires = ()
"""


def test_the_ascend_adapters_suit_a_stand_in_for_mx_driving(kernfuzz):
    with Worker(WorkerSettings((str(kernfuzz.path / kernfuzz.write(MX_DRIVING)),), device="cpu")) as worker:
        catalog = worker.catalog()
        assert len(catalog.selected) == 2, catalog.problems
        for name in catalog.selected:
            examples = [example.calls[0] for example in catalog.profiles[name].examples]
            verdicts = worker.run([call for call in examples if call.case.recipe.dims["batch"] < 32])
            assert {verdict.outcome for verdict in verdicts} == {Outcome.PASSED}, verdicts
            assert verdicts[2].judged["grad_feat"][0] > 0
