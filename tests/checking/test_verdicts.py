"""`kernfuzz check` on one task, with a candidate for each way to be right or not."""

import shlex
from xml.etree import ElementTree

import pytest

LAUNCH = "softmax[(rows,)](x, self.gain, out, cols, triton.next_power_of_2(cols))"
START = "assert x.is_cuda"
# The verdict, words of its reason, and what is replaced in the right candidate.
CANDIDATES = {
    "right": ("right", "", ("", "")),
    "no_maximum": ("fragile", "beyond", ("x - tl.max(x)", "x")),
    "no_gain": ("fragile", "beyond", (" * gain,", ",")),
    "full_width_only": ("fragile", "right at", (START, "assert x.shape[1] == 2048")),
    "full_shape_only": ("unknown", "names 1048576", (START, "assert x.shape == (1048576, 2048)")),
    "one_block": ("wrong", "cols=2048", ("triton.next_power_of_2(cols)", "1024")),
    "cached": ("wrong", "", ("return out", "return vars(self).setdefault('kept', out)")),
    "changes_input": ("wrong", "x: ", ("return out", "x.zero_()\n        return out")),
    "unwritten": ("wrong", "", ("return out", "return torch.empty_like(out)")),
    "only_torch": ("no-kernel", "", (LAUNCH, "out = x.softmax(-1) * self.gain")),
    "crashes": ("broken", "SIGABRT", ("import torch\n", "import os, torch\nos.abort()\n")),
    "raises": ("broken", "NameError", (START, "missing")),
    "no_model": ("broken", "defines no ModelNew", "import torch\n"),
}


@pytest.fixture(scope="module")
def checked(shared_kernfuzz, write_task):
    files = write_task(shared_kernfuzz.path, {name: each[2] for name, each in CANDIDATES.items()})
    return shared_kernfuzz("check", *files, "--cases", 12, "--workers", 2, "--junit", "junit.xml")


@pytest.mark.parametrize("name", CANDIDATES)
def test_each_candidate_gets_its_verdict(checked, name):
    verdict, words, _ = CANDIDATES[name]
    assert checked.target(name)["verdict"] == verdict, checked.output
    assert words in checked.target(name)["reason"]
    assert bool(checked.target(name)["findings"]) == (verdict in ("fragile", "wrong"))


def test_it_says_what_it_scaled_and_did_not_examine(checked):
    assert checked.code == 1
    assert checked.output.count("sizes are scaled down: rows from 1048576 to 128, cols from 2048 to 512") == 1
    assert checked.target("right")["where"].keys() == {"simulated GPU"}
    assert any(gap.startswith("the task's full sizes") for gap in checked.target("right")["unexamined"])


def test_junit_has_a_test_for_each_candidate(checked, shared_kernfuzz):
    tests = ElementTree.parse(shared_kernfuzz.path / "junit.xml").findall(".//testcase")
    tags = {test.get("classname"): test[0].tag for test in tests}
    expected = {"right": "system-out", "unknown": "error"}
    assert tags == {name: expected.get(each[0], "failure") for name, each in CANDIDATES.items()}


def test_the_printed_command_replays_a_finding_until_it_is_fixed(checked, shared_kernfuzz, write_task):
    command = "replay task.py no_maximum.py"
    assert f"kernfuzz {command}\n" in checked.output
    assert shared_kernfuzz(*shlex.split(command)).code == 1
    write_task(shared_kernfuzz.path, {"no_maximum": ("", "")})
    fixed = shared_kernfuzz(*shlex.split(command))
    assert (fixed.code, [case["status"] for case in fixed.json["cases"]]) == (0, ["passed"]), fixed.output
