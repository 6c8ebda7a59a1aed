"""`make test-gpu` where there is no GPU: it fails, and nothing but a pass on the device counts as one."""

import importlib
import json
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[1] / "gpu"
FINDING = {"kind": "race", "where": "cuda:0", "message": "", "needs": []}
CORRECT = {"name": "k", "status": "passed", "cases": 9, "where": {"cuda": 9}, "findings": [], "left_out": {}}
FAULTY = CORRECT | {"name": "faulty_k", "status": "failed", "reason": "", "findings": [FINDING]}


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(SUITE)
    names = ("plan", "judging", "running")
    yield types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    summary = tmp_path / "summary.json"
    done = subprocess.run(
        [sys.executable, "-B", SUITE, "--summary", summary],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "no GPU" in done.stdout, done.stderr
    assert json.loads(summary.read_text())["status"] == "cannot start"


def test_a_rehearsal_is_no_pass_and_keeps_its_files_if_asked(tmp_path):
    flags = [
        "--rehearse",
        "faulty-scatter",
        "--summary",
        tmp_path / "summary.json",
        "--keep",
        tmp_path / "kept",
    ]
    done = subprocess.run([sys.executable, "-B", SUITE, *flags], capture_output=True, text=True)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "rehearsed", done.stdout
    kept = {path.name for path in (tmp_path / "kept" / "faulty-scatter").iterdir()}
    assert "summary.json" in kept and not kept & {"kernels", "examples"}


@pytest.mark.parametrize(
    ("entry", "expected", "problem"),
    [
        (CORRECT, {}, None),
        (CORRECT | {"status": "skipped", "reason": "no NVRTC"}, {}, "k: skipped: no NVRTC"),
        (CORRECT | {"where": {"cuda": 8, "Triton interpreter": 1}}, {}, "k: ran on"),
        (CORRECT | {"left_out": {"too slow": 1}}, {"whole": True}, "k: left out"),
        (CORRECT, {"fewest": 10}, "k: only 9"),
        (FAULTY, {"kinds": {"faulty_k": ("race",)}}, None),
        (FAULTY, {"kinds": {"faulty_k": ("crash",)}}, "faulty_k: found as race"),
        (FAULTY, {"needs": {"faulty_k": "stream"}}, "faulty_k: its needs"),
        (FAULTY | {"status": "skipped", "findings": []}, {}, "faulty_k: no finding"),
    ],
)
def test_only_the_expected_verdict_on_the_device_passes(suite, entry, expected, problem):
    check = suite.plan.Check("check", (), **expected)
    problems = suite.judging.disappointments(check, {"errors": [], "targets": [entry]})
    assert [text[: len(problem or text)] for text in problems] == ([problem] if problem else [])


def test_past_the_deadline_a_command_is_ended_and_a_check_fails_unstarted(suite, tmp_path):
    bench = suite.running.Bench(tmp_path, dict(os.environ), {}, False, 0.0, threading.Event())
    endless = [sys.executable, "-c", "import signal; signal.pause()"]
    assert suite.running.run_until(endless, tmp_path, bench, bench.deadline)[0] is None
    assert suite.running.run_check(suite.plan.Check("late", ("k",)), bench).status == "failed"
