"""`kernfuzz triage --sanitizer`, against a mock of compute-sanitizer that runs the program it is given."""

import os
import sys

import pytest

from kernfuzz.corpus.store import Corpus
from kernfuzz.errors import HarnessError
from kernfuzz.repro.sanitizer import _report, sanitize
from kernfuzz.workers.settings import WorkerSettings

KERNELS = """
import os

@kf.target(kf.op(x=kf.Tensor(3))(lambda x: 2 * x), backend="numpy")
def kernel(x):
    if tool := os.environ.get("MOCK_TOOL"):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "7"
        print("watched", tool, x.shape, os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"], file=open("calls", "a"))
        assert tool != "synccheck", "the kernel gave up"
    return 3 * x
"""
MOCK = """
import os, subprocess, sys

tool = sys.argv[sys.argv.index("--tool") + 1]
print("========= COMPUTE-SANITIZER", flush=True)
code = subprocess.call(sys.argv[-2:], env=os.environ | {"MOCK_TOOL": tool})
if "--report-api-errors no" not in " ".join(sys.argv):
    print("========= Program hit CUDA_ERROR_INVALID_VALUE on CUDA API call to cuGetProcAddress_v2.")
    print("========= ERROR SUMMARY: 34 errors")
    sys.exit(code)
if tool == "memcheck":
    print("========= Invalid __global__ read of size 4 bytes\\n=========     at scale+0x70 in scale.cu:9")
if tool == "racecheck":
    print("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)")
else:
    print("========= ERROR SUMMARY:", "1 error" if tool == "memcheck" else "0 errors")
sys.exit(code)
"""


@pytest.fixture(scope="module")
def finding(shared_kernfuzz):
    shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--max-findings", 1, "--engine", "sampler")
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    return corpus.load(*corpus.folders())


def test_each_tool_runs_the_case_and_only_a_finished_run_is_clean(finding, shared_kernfuzz):
    mock = shared_kernfuzz.path / "toolkit" / "bin" / "compute-sanitizer"
    mock.parent.mkdir(parents=True)
    mock.write_text(f"#!{sys.executable}\n{MOCK}")
    mock.chmod(0o755)
    environment = os.environ | {
        "PATH": "/nonexistent",
        "CUDA_HOME": str(mock.parents[1]),
        "CUDA_VISIBLE_DEVICES": "3,7",
    }
    result = shared_kernfuzz(
        "triage", finding.id, "kernels.py", "--sanitizer", "--device", "cuda:1", env=environment
    )
    assert result.code == 1
    assert "memcheck: 1 error\n  | Invalid __global__ read of size 4 bytes\n" in result.output
    assert "initcheck: 0 errors\n" in result.output and "racecheck: 0 hazards" in result.output
    assert "synccheck: no verdict" in result.output and "the kernel gave up" in result.output
    assert (shared_kernfuzz.path / "calls").read_text().splitlines() == [
        f"watched {tool} (3,) 1" for tool in ("memcheck", "initcheck", "racecheck", "synccheck")
    ]


def test_a_tool_that_refuses_the_device_blames_no_kernel():
    output = "========= Error: Device not supported. See the manual\n========= ERROR SUMMARY: 1 error\n"
    assert _report("memcheck", 1, output) == [
        "compute-sanitizer memcheck: no verdict, as it says: Device not supported"
    ]


@pytest.mark.parametrize(
    ("device", "message"),
    [("cpu", "needs a CUDA device, and kernel runs on cpu"), ("cuda", "needs compute-sanitizer")],
)
def test_what_is_lacking_is_named(device, message, finding, shared_kernfuzz, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setenv("CUDA_HOME", "/nonexistent")
    with pytest.raises(HarnessError, match=message):
        sanitize(WorkerSettings((str(shared_kernfuzz.path / "kernels.py"),), device=device), finding)
