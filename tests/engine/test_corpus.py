"""Saved cases: they fail until fixed, survive damage to their neighbours, and merge in git."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from kernfuzz.corpus.store import Corpus

KERNELS = """
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))
def double(x):
    return 2 * x

@kf.op(x=kf.Tensor(kf.Dim("n", 300_000, 300_001)))
def large(x):
    return 2 * x

FAULT = 1
kf.target(double, backend="numpy", name="first")(lambda x: 2 * x + FAULT * (len(x) > 9))
kf.target(double, backend="numpy", name="second")(lambda x: 2 * x + FAULT * (len(x) > 20))
kf.target(large, backend="numpy", name="third", contiguous=True)(lambda x: 2 * x + FAULT)
"""
FIXED = KERNELS.replace("FAULT = 1", "FAULT = 0")


@pytest.fixture(scope="module")
def found(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--max-findings", 1)


@pytest.fixture
def project(found, shared_kernfuzz, kernfuzz):
    shutil.copytree(shared_kernfuzz.path / "corpus", kernfuzz.path / "corpus")
    kernfuzz.write(KERNELS)
    return kernfuzz


def statuses(result):
    return {case["target"]: case["status"] for case in result.json["cases"]}


def file_of(project, target, pattern):
    return next((project.path / "corpus" / target).glob(f"*/{pattern}"))


def test_a_case_fails_until_it_is_known_and_says_when_it_is_fixed(project, found):
    assert project("replay", "kernels.py").code == 1
    identity = found.finding("first")["id"]
    assert project("corpus", "known", identity[:6], "--reason", "upstream").code == 0
    assert f"{identity}  first  mismatch  float32  n=10  known: upstream" in project("corpus", "list").output
    known = project("replay", "kernels.py::first")
    assert (known.code, statuses(known)) == (0, {"first": "known"})
    fixed = project("replay", project.write(FIXED))
    assert (fixed.code, statuses(fixed)) == (0, {"first": "fixed", "second": "passed", "third": "passed"})
    assert project("corpus", "remove", identity).code == 0
    assert identity not in project("corpus", "list").output


def test_a_large_input_is_kept_as_its_recipe_and_checked_by_its_digest(project):
    assert file_of(project, "third", "inputs.safetensors").stat().st_size < 1024
    description = file_of(project, "third", "case*.json")
    document = json.loads(description.read_text())
    document["calls"][0]["arrays"]["x"]["digest"] = "0" * 32
    description.write_text(json.dumps(document))
    result = project("replay", f"{project.write(FIXED)}::third")
    assert (result.code, "no longer expands to the saved bytes" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("case*.json", lambda content: content[:200], "may be truncated"),
        ("case*.json", lambda content: content.replace(b'"format": 1', b'"format": 2'), "upgrade kernfuzz"),
        ("case*.json", lambda content: content.replace(b'"dims"', b'"sizes"'), "is malformed"),
        ("inputs.safetensors", lambda content: content[:-3], "may be truncated"),
        ("inputs.safetensors", lambda content: content[:-1] + b"\x55", "does not match its digest"),
    ],
)
def test_a_bad_file_is_named_left_alone_and_stops_no_other(project, name, damage, cause):
    path = file_of(project, "first", name)
    path.write_bytes(damage(path.read_bytes()))
    before = project.files("corpus")
    result = project("replay", project.write(FIXED))
    assert (result.code, statuses(result)) == (2, {"first": "error", "second": "passed", "third": "passed"})
    assert (cause in result.output, str(path.relative_to(project.path)) in result.output) == (True, True)
    assert project.files("corpus") == before


def test_a_target_that_is_gone_or_changed_is_an_error_in_a_full_replay(project):
    changed = FIXED.replace('name="first"', 'name="renamed"').replace("300_001)", "300_001), 1")
    project.write(changed)
    (project.path / "pyproject.toml").write_text('[tool.kernfuzz]\ntargets = ["kernels.py"]\n')
    result = project("replay")
    assert (result.code, statuses(result)) == (2, {"first": "error", "second": "passed", "third": "error"})
    assert "first is gone" in result.output
    assert "third has another signature" in result.output


def test_two_branches_that_found_the_same_fault_merge(kernfuzz):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=kernfuzz.path, check=True, capture_output=True)

    git("init", "--initial-branch", "main")
    git("add", kernfuzz.write(KERNELS))
    git("commit", "--message", "start")
    for seed in (1, 2):
        git("checkout", "-b", f"seed{seed}", "main")
        kernfuzz("run", "kernels.py::first", "--cases", 30 * seed, "--seed", seed)
        git("add", "corpus")
        git("commit", "--message", f"seed {seed}")
    git("merge", "--no-edit", "seed1")
    assert set(statuses(kernfuzz("replay", "kernels.py")).items()) == {("first", "failed")}


def test_every_case_that_format_1_stored_opens():
    """The project's own corpus is never rewritten, so it stands for what earlier releases saved."""
    corpus = Corpus(Path(__file__).parents[2] / "corpus")
    findings = [corpus.load(folder) for folder in corpus.folders()]
    assert {finding.op for finding in findings} >= {"group_norm", "embedding_bag", "scatter_add"}
    assert all(finding.known and finding.triggers for finding in findings)
