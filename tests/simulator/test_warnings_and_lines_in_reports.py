"""What a simulated launch reports reaches every report, and steers the run.

These numpy kernels report as a launch does, so that no process has to import a framework.
"""

import json
import os
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import pytest

import kernfuzz as kf
from kernfuzz.reports import text

WARNING = "<b>lanes</b> \x1b[31mare undefined"
SHOWN = WARNING.replace("\x1b", "\\x1b")
KERNELS = f'''
import ast, os
from kernfuzz.backends.simulated.outline import outlined
from kernfuzz.backends.watching import watches
from kernfuzz.data.trace import Trace

SOURCE = """def kernel(n):
    if n == 7321:
        y = "<script>rare</script>"
    if n > 0:
        y = 1
""" + os.environ.get("EDIT", "")
OUTLINE = outlined(ast.parse(SOURCE).body[0], SOURCE, "kernels.py", 10).outline

def launch(x, warns=False):
    rare, key = len(x) == 7321, OUTLINE.key
    ran = 0b1101 | rare << 1 | OUTLINE.bit(0, rare) | OUTLINE.bit(1, True)
    watches[-1].trace.add(Trace({{key: ran}}, {{(key, 0): (float(len(x)), 7321.0)}}, {{key: OUTLINE}}))
    watches[-1].warnings |= {{{WARNING!r}}} if warns and "MENDED" not in os.environ else set()
    return x * 2

def op(most):
    return kf.op(x=kf.Tensor(kf.Dim("n", 1, most)))(lambda x: x * 2)

small, large = op(8), op(10_000)
USUAL = dict(backend="numpy", dtypes=["float32"], contiguous=True)

@kf.target(small, **USUAL)
def warns(x):
    return launch(x, True) + ("BROKEN" in os.environ)

@kf.target(small, **USUAL, baseline=lambda x: launch(x, True))
def quiet(x):
    return launch(x)

@kf.target(large, **USUAL)
def seldom(x):
    with open("sizes", "a") as file:
        print(len(x), file=file)
    return launch(x, len(x) == 7321)

@kf.target(small, **USUAL)
def skips_one_size(x):
    if len(x) == 3:
        launch(np.zeros(7321))
        kf.skip("not this one")
    return launch(x)
'''
BOTH, BRIEF = ("kernels.py::warns", "kernels.py::quiet"), ("--cases", 150, "--engine", "sampler")


@pytest.fixture(autouse=True)
def kernels(kernfuzz):
    kernfuzz.write(KERNELS)


def record(kernfuzz):
    (path,) = kernfuzz.path.glob(".kernfuzz/campaigns/*.json")
    return path


def test_the_lines_of_an_installed_library_are_named_without_its_environment():
    assert text._places("/env/lib/python3.11/site-packages/fast/norm.py", [3]) == "fast/norm.py:3"
    assert text._places("/elsewhere/fast/norm.py", [3]) == "/elsewhere/fast/norm.py:3"


def test_a_pass_shows_its_warning_and_the_lines_that_never_ran(kernfuzz):
    result = kernfuzz("run", *BOTH, "kernels.py::skips_one_size", *BRIEF)
    assert result.code == 0, result.output
    assert [target["warnings"] for target in result.json["targets"]] == [[WARNING], [], []]
    assert result.output.count(f"warning: {SHOWN}") == 1 and "\x1b" not in result.output
    assert result.output.count("no passing case ran kernels.py:12 in kernel") == 3
    assert "no passing case made a condition false at kernels.py:13 in kernel" in result.output
    missed = {"never_ran": [12], "never_taken": [{"line": 13, "condition": False}], "never_repeated": []}
    assert result.target("quiet")["coverage"] == [
        {"function": "kernel", "file": "kernels.py", "line": 10} | missed
    ]

    assert kernfuzz("report").code == 0
    page = (kernfuzz.path / "kernfuzz-report.html").read_text()
    assert "<script>" not in page and "<b>lanes" not in page and "\x1b" not in page
    assert page.count("&lt;b&gt;lanes") == 1
    marked = [row for row in page.splitlines() if '<tr class="un' in row]
    assert len(marked) == 6
    assert "<th>12<" in marked[0] and "&lt;script&gt;rare" in marked[0] and "never ran" in marked[0]
    assert "<th>13<" in marked[1] and "never false" in marked[1]

    document = json.loads(record(kernfuzz).read_text())
    document["targets"][0]["coverage"][0]["outline"]["statements"][0][1] = 10**12
    record(kernfuzz).write_text(json.dumps(document))
    assert "coverage does not fit" in kernfuzz("report", "--corpus", ".").output


@pytest.mark.parametrize("command", [("run", *BRIEF), ("sweep", "--seeds", 2, "--json", "summary.json")])
def test_strict_fails_a_warning_but_not_a_line_that_never_ran(kernfuzz, command):
    result = kernfuzz(*command, *BOTH, "--strict")
    targets = result.json.get("targets") or result.json["sweeps"]
    assert result.code == 2 and f"warning: {SHOWN}" in result.output
    assert [(each["status"], each["warnings"]) for each in targets] == [
        ("inconclusive", [WARNING]),
        ("passed", []),
    ]
    assert targets[1]["coverage"][0]["never_ran"] == [12]


def test_a_replay_warns_on_the_terminal_in_junit_and_under_pytest(kernfuzz):
    broken = kernfuzz("run", BOTH[0], *BRIEF, "--max-findings", 1, env=os.environ | {"BROKEN": "1"})
    assert broken.code == 1 and broken.target("warns")["coverage"] == []

    def replay(*flags, **variables):
        result = kernfuzz("replay", BOTH[0], "--junit", "replay.xml", *flags, env=os.environ | variables)
        test = ElementTree.parse(kernfuzz.path / "replay.xml").find(".//testcase")
        return result, {child.tag: child.text for child in test}

    result, test = replay()
    assert result.code == 0 and f"warning: {SHOWN}" in result.output
    assert result.target("warns")["warnings"] == result.json["cases"][0]["warnings"] == [WARNING]
    assert list(test) == ["system-out"] and SHOWN in test["system-out"]
    result, test = replay("--strict")
    assert result.code == 2 and "--strict is set" in result.output and SHOWN in test["error"]
    result, test = replay("--strict", MENDED="1")
    assert result.code == 0 and "warning" not in result.output and "error" not in test

    for flags, ending in (((), "1 passed, 1 warning"), (("--kernfuzz-strict",), "1 failed")):
        command = [sys.executable, "-m", "pytest", "--kernfuzz-targets", BOTH[0], *flags]
        done = subprocess.run(command, cwd=kernfuzz.path, capture_output=True, text=True, timeout=300)
        assert ending in done.stdout and SHOWN in done.stdout


def test_fuzzing_from_a_test_warns_and_raises_when_strict(kernfuzz, monkeypatch):
    monkeypatch.chdir(kernfuzz.path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        kf.fuzz(BOTH[0], cases=5)
        kf.fuzz(BOTH[1], cases=5)
    ours = [(str(each.message), each.filename) for each in caught if each.category is UserWarning]
    assert ours == [(f"warns: {SHOWN}", __file__)]
    with pytest.raises(RuntimeError, match="warning: <b>lanes"):
        kf.fuzz(BOTH[0], cases=5, strict=True)


def test_steering_reaches_a_rare_line_and_a_resumed_run_remembers_it_while_it_is_true(kernfuzz):
    def run(*flags, **variables):
        (kernfuzz.path / "sizes").unlink(missing_ok=True)
        result = kernfuzz("run", "kernels.py::seldom", *flags, env=os.environ | variables)
        assert result.code == 0, result.output
        return result.target("seldom"), (kernfuzz.path / "sizes").read_text().split()

    target, sizes = run(*BRIEF)
    assert target["coverage"][0]["never_ran"] == [] and target["warnings"] == [WARNING]
    assert 1 < sizes.count("7321") < len(sizes) / 3
    assert run(*BRIEF, "--state", "other")[1] == sizes

    again = ("--resume", "--cases", 1, "--engine", "sampler")
    assert run(*again)[0]["warnings"] == [WARNING]
    assert run(*again, MENDED="1")[0]["warnings"] == []
    for edit, never_ran in (("", []), ("# edited\n", [12])):
        document = json.loads(record(kernfuzz).read_text())
        document["targets"][0]["witnesses"] = []
        record(kernfuzz).write_text(json.dumps(document))
        target, sizes = run(*again, EDIT=edit)
        assert "7321" not in sizes and target["coverage"][0]["never_ran"] == never_ran
