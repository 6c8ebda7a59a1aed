"""Scripts for findings on the simulated GPU. To save imports, most of them share one process."""

import ctypes
import re
import runpy
from pathlib import Path

import pytest

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.tuning import Trials, Tuning
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.repro import parts, verify
from kernfuzz.repro.script import draft
from kernfuzz.triage.capture import capture
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.settings import WorkerSettings

pytest.importorskip("triton")

KERNELS = Path(__file__).with_name("script_kernels.py")
SECOND = {"add_twice": "BLOCK=2, num_warps=4, num_stages=3"}
TUNINGS = {"configuration": Tuning(SECOND), "first_call": Tuning(SECOND, Trials.FIRST_CALL)}
# What the simulator says of each script, or else the script itself.
REPORTS = {
    "race": "nothing orders them",
    "race_backward": "nothing orders them",
    "overrun": "stores out + 4",
    "stray_load": "loads x + 4",
    "misaligned": "at no multiple of 4",
    "stuck": "no program can go on",
    "wrap_on_cuda": "a 32-bit offset has wrapped",
    "cuda_race": "loads it at kernel.cu:4",
}
ENDINGS = {
    "on_cuda": "FAILED (values)",
    "raises_on_cuda": "before any launch",
    "configuration": "FAILED (values)",
    "first_call": "FAILED (values)",
    "cuda_unwritten": "FAILED (values)",
}
# Each script runs with its fault and then mended. The simulator puts what it sees down to the current test.
IN_TURN = """
import os, runpy, sys, torch
for script in sys.argv[1:]:
    for state in ("FAULTY", "MENDED"):
        os.environ |= {state: "1", "PYTEST_CURRENT_TEST": f"{script} {state} (call)"}
        try:
            runpy.run_path(script, run_name="__main__")
        except BaseException as error:
            print(f"{script} {state} ends: {error}")
        else:
            print(f"{script} {state} passes")
        del os.environ[state]
        torch.set_default_device(None)
"""


@pytest.fixture(scope="module")
def worker():
    with RoutingWorker(WorkerSettings((str(KERNELS),), environment={"CUDA_VISIBLE_DEVICES": ""})) as worker:
        yield worker


def finding_of(worker, name):
    profile = worker.catalog().profiles[name]
    vast = name == "wrap_on_cuda"
    case = Case(
        plain_recipe(profile.space, "float32", {"rows": 3, "width": 1} if vast else profile.space.smallest)
    )
    case = (
        case.with_array("x", layout="vast") if vast else case.with_recipe(tuning=TUNINGS.get(name, Tuning()))
    )
    (verdict,) = worker.run([call := Call(name, case)])
    return capture(worker, profile, [call], verdict.failure, verdict.where)


def simulated_draft(worker, name, *, careful=False):
    order = verify._order(worker, finding_of(worker, name), KERNELS.parent)
    return worker.request(draft, order, False, careful)


@pytest.fixture(scope="module")
def output(worker, shared_kernfuzz):
    names = [*REPORTS, *ENDINGS]
    for name in names:
        (shared_kernfuzz.path / name).write_text(simulated_draft(worker, name).text, encoding="utf-8")
    before, after = (shared_kernfuzz.path / "configuration").read_text("utf-8").split("[('add_twice'")
    (shared_kernfuzz.path / "renamed").write_text(f"{before}[('formerly'{after}", encoding="utf-8")
    (shared_kernfuzz.path / "in_turn.py").write_text(IN_TURN)
    return shared_kernfuzz("simulate", "in_turn.py", *names, "renamed").output


def test_a_script_finds_its_configuration_in_a_kernel_that_was_renamed(output):
    assert "renamed FAULTY ends: FAILED (values)" in output, output


@pytest.mark.parametrize("name", REPORTS)
def test_the_simulator_reports_a_scripts_fault_until_it_is_mended(output, name):
    report = re.search(rf"simulated GPU, 1 time\n((?:  .*\n){{1,2}})  in {name} FAULTY\n", output)
    assert report and REPORTS[name] in report[1], output
    assert f"{name} MENDED passes" in output and f"in {name} MENDED" not in output


@pytest.mark.parametrize("name", ENDINGS)
def test_a_script_for_the_gpu_fails_until_it_is_mended(output, name):
    assert f"{name} FAULTY ends: {ENDINGS[name]}" in output and f"{name} MENDED passes" in output, output


def test_a_script_says_what_it_needs_and_runs_nothing_without_it(
    output, shared_kernfuzz, monkeypatch, capsys
):
    script = shared_kernfuzz.path / "race_backward"
    assert "It needs a GPU, or the simulator: `kernfuzz simulate SCRIPT`" in script.read_text()
    assert "expect_close('gradients', 'grad_x'" in script.read_text()  # all that a GPU can show of it
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(script), run_name="__main__")
    assert "nothing was run" in capsys.readouterr().out


def test_a_script_of_whole_modules_reaches_the_simulator_too(worker, kernfuzz):
    order = verify._order(worker, finding_of(worker, "cuda_race"), KERNELS.parent)
    (kernfuzz.path / "whole.py").write_text(worker.request(draft, order, True, False).text, encoding="utf-8")
    result = kernfuzz("simulate", "whole.py")
    assert result.code == 1 and REPORTS["cuda_race"] in result.output, result.output


def test_stores_that_the_truth_lets_collide_are_no_race_in_the_script(worker):
    assert simulated_draft(worker, "colliding").command == ("kernfuzz", "simulate", "--any-order")


def test_only_a_script_with_no_vast_array_fills_fresh_memory(worker):
    assert "dirty_heap" in simulated_draft(worker, "unwritten_on_cuda", careful=True).text
    assert "dirty_heap" not in simulated_draft(worker, "wrap_on_cuda", careful=True).text


def test_on_the_host_a_wrapped_offset_meets_a_fence(tmp_path):
    torch, stride = pytest.importorskip("torch"), 2**30 + 256
    x = parts.place_vast(torch.tensor([[1], [2], [3]], dtype=torch.int8), (stride, 1), 2 * stride + 1)
    with open(tmp_path / "read", "wb", buffering=0) as file:  # a system call reports what would crash a load
        file.write(ctypes.c_char.from_address(x.data_ptr() + 2 * stride))
        with pytest.raises(OSError, match="Bad address"):
            file.write(ctypes.c_char.from_address(x.data_ptr() + 2 * stride - 2**32))
    assert (tmp_path / "read").read_bytes() == bytes([3])
