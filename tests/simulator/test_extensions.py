"""Torch extensions on the simulated GPU. One is built, into a cache that starts empty."""

import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def project(shared_kernfuzz):
    for name in ("extension_kernels.py", "extension_checks.py"):
        shutil.copy(HERE / name, shared_kernfuzz.path)
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(shared_kernfuzz.path / "built")}
    return lambda *arguments: shared_kernfuzz(*arguments, env=environment)


@pytest.fixture(scope="module")
def run(project):
    """The build is inside the first call, and takes far longer than the timeout."""
    limits = ["--cases", 10, "--timeout", 5, "--max-findings", 1]
    return project("run", "extension_kernels.py", "--device", "sim", *limits)


def test_the_correct_kernel_passes_and_its_twin_is_a_race(run):
    assert run.target("atomic_sum")["status"] == "passed", run.output
    assert run.finding("faulty_sum")["kind"] == "race"
    assert "simulated GPU" in run.output


def test_a_source_that_does_not_compile_gets_the_message_at_its_line(run):
    lines = (HERE / "extension_kernels.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "misspelt" in text)
    finding = run.finding("faulty_source")
    assert finding["kind"] == "lowering"
    assert f'extension_kernels.py:{line}: error: identifier "misspelt"' in finding["message"]


def test_what_the_host_code_of_an_extension_may_do(project, run):
    result = project("simulate", "-m", "pytest", "-q", "extension_checks.py")
    assert " passed" in result.output and " failed" not in result.output, result.output
    assert " skipped" not in result.output and " error" not in result.output, result.output


TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sum()

def get_inputs():
    return [torch.rand(40)]
"""
CANDIDATE = """
import torch
from extension_kernels import extension

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension().sum(x, {atomic})
"""


def test_check_judges_candidates_that_are_extensions(project, run, shared_kernfuzz):
    atomic, racing = CANDIDATE.format(atomic=True), CANDIDATE.format(atomic=False)
    for name, text in (files := {"task.py": TASK, "atomic.py": atomic, "racing.py": racing}).items():
        (shared_kernfuzz.path / name).write_text(text)
    result = project("check", *files, "--cases", 6)
    assert [each["verdict"] for each in result.json["targets"]] == ["right", "wrong"], result.output
    assert result.finding("racing")["kind"] == "race"
