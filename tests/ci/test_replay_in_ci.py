"""One corpus with a case of every status, under pytest and as JUnit XML."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

KERNELS = """
import os

LATER = os.path.exists("later")
double = kf.op(x=kf.Tensor(2))(lambda x: 2 * x)

def declare(name, kernel, **options):
    kf.target(double, backend="numpy", name=name, contiguous=True, **options)(kernel)

def raising(x):
    raise ValueError("]]></failure> \\x1b[2J \\x00 \\ufffe & <b>")

declare("broken", raising)
declare("repaired", lambda x: x * (2 if LATER else 3))
declare("accepted", lambda x: 3 * x)
declare("healed", lambda x: x * (2 if LATER else 3))
declare("on_a_gpu", lambda x: 3 * x, requires=["cuda"] * LATER)
"""
BRIEF_TESTS = """
from unittest import mock
import pytest
import kernels

def test_correct():
    kf.fuzz("kernels.py::repaired", cases=20)

def test_faulty():
    offset = 1
    kf.fuzz(kf.target(kernels.double, backend="numpy", name="local")(lambda x: 2 * x + offset))

def test_without_its_hardware():
    kf.fuzz("kernels.py::on_a_gpu")

@pytest.mark.filterwarnings("error")
def test_patches(monkeypatch):
    target = kf.target(kernels.double, backend="numpy", name="a")(lambda x: 2 * x * bool(kernels.declare))
    monkeypatch.setattr(kernels, "LATER", True)
    kf.fuzz(target, cases=5)
    monkeypatch.setattr(held := lambda: None, "__doc__", "22")
    closure = kf.target(kernels.double, backend="numpy", name="b")(lambda x: len(held.__doc__) * x)
    kf.fuzz(closure, cases=5)
    with mock.patch("kernels.declare", 0), pytest.raises(UserWarning, match="patch of kernels.declare$"):
        kf.fuzz(target)
    monkeypatch.setattr(kernels, "declare", 0)
    with pytest.raises(RuntimeError, match="does not see this test's patch of kernels.declare$"):
        kf.fuzz(target, strict=True)

def test_bad_argument():
    with pytest.raises(kf.DeclarationError, match="time must be a positive duration"):
        kf.fuzz("kernels.py", time="soon")
"""


@pytest.fixture(scope="module")
def project(shared_kernfuzz):
    path = shared_kernfuzz.path
    (path / "pyproject.toml").write_text('[tool.kernfuzz]\ntargets = "kernels.py"\nmax-findings = 1\n')
    shared_kernfuzz.write(KERNELS)
    assert shared_kernfuzz("run", "--engine", "sampler").code == 1
    for name in ("accepted", "healed"):
        (next((path / "corpus" / name).iterdir()) / "known.txt").write_text("waits for José\r\n", "cp1252")
    (path / "later").touch()
    return shared_kernfuzz


def run_pytest(project, *arguments):
    """The output, and each test's element of the JUnit report by its name, less the case's id."""
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml=pytest.xml", *arguments]
    done = subprocess.run(command, cwd=project.path, capture_output=True, text=True, timeout=600)
    tests = ElementTree.parse(project.path / "pytest.xml").iter("testcase")
    return done.stdout, {test.get("name").partition("[")[0]: test for test in tests}


def outcomes(tests):
    return {name: [child.get("type") or child.tag for child in test] for name, test in tests.items()}


def test_each_saved_case_is_a_test_under_xdist(project):
    output, tests = run_pytest(project, "--kernfuzz", "-n", "2")
    assert outcomes(tests) == {
        "broken": ["failure"],
        "repaired": [],
        "accepted": ["pytest.xfail"],
        "healed": [],
        "on_a_gpu": ["pytest.skip"],
    }
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed, 1 xpassed" in output
    assert "kernfuzz replay kernels.py::broken" in output and "\x1b" not in output


def test_cases_are_selected_like_other_tests_and_skips_can_be_errors(project):
    _, tests = run_pytest(project, "--kernfuzz-skips-as-errors", "-k", "gpu")
    assert outcomes(tests) == {"on_a_gpu": ["failure"]}


def test_a_project_that_did_not_ask_gets_no_tests_and_no_imports(project):
    (project.path / "unasked.py").write_text(
        "import sys\ndef test_light():\n    assert not {'numpy', 'kernfuzz.config'} & sys.modules.keys()\n"
    )
    assert outcomes(run_pytest(project, "unasked.py")[1]) == {"test_light": []}


def test_one_line_fuzzes_a_target_from_an_ordinary_test(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = project.files("corpus")
    output, tests = run_pytest(project, project.write(BRIEF_TESTS, "brief.py"))
    assert outcomes(tests) == {
        "test_correct": [],
        "test_faulty": ["failure"],
        "test_without_its_hardware": ["pytest.skip"],
        "test_patches": [],
        "test_bad_argument": [],
    }
    assert "local  mismatch" in output
    assert project.files("corpus") == before and len(list(tmp_path.glob("kernfuzz-corpus-*/local/*"))) == 1


def junit(project, *arguments):
    code = project("replay", "--junit", "junit.xml", *arguments).code
    root = ElementTree.parse(project.path / "junit.xml").getroot()
    return code, root, {test.get("classname"): test[0] for test in root.iter("testcase")}


def test_replay_writes_junit_xml_in_which_a_kernels_text_stays_text(project):
    code, root, results = junit(project)
    assert code == 1
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["5", "1", "0", None]
    assert sum(int(suite.get("skipped")) for suite in root) == 2
    assert r"]]></failure> \x1b[2J \x00 \ufffe & <b>" in results["broken"].text
    assert results["accepted"].get("message") == "known: waits for José"
    assert "needs a cuda device" in results["on_a_gpu"].get("message")


def test_a_skip_is_an_error_on_request(project):
    code, _, results = junit(project, "kernels.py::on_a_gpu", "kernels.py::repaired", "--skips-as-errors")
    assert (code, results["on_a_gpu"].tag, results["repaired"].tag) == (2, "error", "system-out")


def test_a_replay_that_could_not_start_is_not_a_green_report(project):
    code, root, _ = junit(project, "--corpus", "nowhere")
    assert (code, root.get("errors")) == (2, "1")
