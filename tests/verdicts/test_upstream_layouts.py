"""Each output's upstream gradient may come in a layout of its own."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = """
import os
from numpy.lib.stride_tricks import as_strided

both = kf.op(x=kf.Tensor(kf.Dim("n", 2, 4)))(lambda x: (2 * x, 3 * x))

def declare(name, strides_of, layouts=("dense", "broadcast")):
    rules = {"grad_out": kf.Input(layouts=layouts)}
    kernel = kf.target(both, name=name, backend="numpy", grads=["x"], inputs=rules)(lambda x: (2 * x, 3 * x))

    @kernel.backward
    def backward(grad_out):
        first, second = grad_out
        strides = second.strides if "FIXED" in os.environ else strides_of(first, second)
        return {"x": 2 * first + 3 * as_strided(second, strides=strides)}

declare("own", lambda first, second: second.strides)
declare("borrowed", lambda first, second: min(first.strides, second.strides))
declare("always_zero", lambda first, second: (0,))
declare("never_dense", lambda first, second: first.strides, layouts=["stepped"])
"""
UNLIKE = "upstream gradients in unlike layouts"


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 150, "--max-findings", 1)


def saved(project, name):
    (file,) = (project.path / "corpus" / name).rglob("*.json")
    return json.loads(file.read_text())["calls"][-1]["recipe"]


def test_a_backward_that_takes_one_stride_for_both_is_found(run, shared_kernfuzz):
    assert UNLIKE in run.finding("borrowed")["needs"], run.output
    assert saved(shared_kernfuzz, "borrowed")["upstream"] == 0
    assert shared_kernfuzz("replay", "kernels.py::borrowed").code == 1
    assert shared_kernfuzz("replay", "kernels.py::borrowed", "--against", "own").code == 0


def test_a_fault_that_shows_in_like_layouts_does_not_need_unlike_ones(run, shared_kernfuzz):
    assert UNLIKE not in run.finding("always_zero")["needs"]
    assert saved(shared_kernfuzz, "always_zero")["upstream"] is None


@pytest.mark.parametrize("name", ["own", "never_dense"])
def test_a_correct_backward_gets_only_declared_layouts_and_passes(run, name):
    assert run.target(name)["status"] == "passed", run.output


def test_the_script_lays_each_gradient_out_as_the_case_did(run, shared_kernfuzz):
    written = shared_kernfuzz("repro", run.finding("borrowed")["id"], "kernels.py", "-o", "script.py")
    assert written.code == 0, written.output
    command, folder = [sys.executable, "script.py"], shared_kernfuzz.path
    assert "FAILED (gradients)" in subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    assert subprocess.run(command, cwd=folder, env=os.environ | {"FIXED": "1"}).returncode == 0
