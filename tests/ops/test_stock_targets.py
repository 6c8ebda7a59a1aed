"""The ready-made ops through the real command."""

import subprocess
import sys

import pytest

from kernfuzz_targets import ops

TOP_K = """
from kernfuzz_targets import ops

def ranked(name, choose):
    @kf.target(ops.top_k, backend="numpy", name=name, dims={"rows": 2, "k": 3, "rest": 4})
    def kernel(x, k):
        return -np.sort(-x)[:, :k], choose(x)[:, :k]

ranked("first_of_ties", lambda x: np.argsort(-x, kind="stable"))
ranked("last_of_ties", lambda x: np.argsort(x, kind="stable")[:, ::-1])
ranked("repeats_a_tie", lambda x: (-np.sort(-x)[:, :, None] == x[:, None]).argmax(-1))
"""


def test_torchs_operator_for_every_op_passes_with_something_judged(kernfuzz):
    pytest.importorskip("torch")
    result = kernfuzz("run", "torch_*", "--cases", 15, "--workers", 1)
    assert result.code == 0, result.output
    for name in ops.__all__:
        target = result.target(f"torch_{name}")
        assert target["status"] == "passed"
        assert target["judged_share"] > 0.1


def test_jaxs_operators_pass(kernfuzz):
    pytest.importorskip("jax")
    result = kernfuzz("run", "jax_*", "--cases", 6, "--workers", 1)
    assert result.code == 0, result.output
    assert {target["status"] for target in result.json["targets"]} == {"passed"}


def test_top_k_may_order_ties_as_it_likes_but_not_repeat_an_index(kernfuzz):
    result = kernfuzz("run", kernfuzz.write(TOP_K), "--cases", 200, "--max-findings", 1)
    assert result.target("first_of_ties")["status"] == result.target("last_of_ties")["status"] == "passed"
    assert "an index is repeated" in result.finding("repeats_a_tie")["message"]


def test_declaring_the_stock_targets_imports_no_framework():
    code = "import sys, kernfuzz_targets.upstream_faults; sys.exit(bool({'torch', 'jax'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
