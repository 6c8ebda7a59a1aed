"""`kernfuzz check` on one task, with a candidate for each way to be right or not."""

import shlex
from xml.etree import ElementTree

import pytest

LAUNCH = "softmax[(rows,)](x, self.gain, out, cols, triton.next_power_of_2(cols))"
START = "assert x.is_cuda"
# The verdict, words of its reason, and what is replaced in the right candidate.
SCALED = {
    "right": ("right", "", ("torch.ones(cols)", "torch.zeros(cols)")),
    "full_width_only": ("fragile", "right at", (START, "assert x.shape[1] == 2048")),
    "full_shape_only": ("unknown", "names 4096", (START, "assert x.shape == (4096, 2048)")),
    "whole_tiles_only": ("fragile", "right at rows=4096", ("[(rows,)]", "[(rows >> 12 << 12 or 1,)]")),
    "multiples_only": (
        "unknown",
        "full sizes",
        (START, "assert x.shape[0] * x.shape[1] % (3 * 2**21 + 2**21) == 0"),
    ),
    "torch_when_large": (
        "unknown",
        "launched no kernel",
        (START, "if x.numel() > 3e6: return x.softmax(-1) * self.gain"),
    ),
    "one_row": ("wrong", "rows=2048", ("[(rows,)]", "[(1,)]")),
    "small_only": ("broken", "rows=2048", (START, "assert x.numel() < 2e6")),
    "one_block": ("wrong", "cols=2048", ("triton.next_power_of_2(cols)", "1024")),
    "misspelt": ("broken", "no attribute 'exq'", ("tl.exp(", "4096 * 2048 * tl.exq(")),
}
# For the same task at sizes that need no scaling.
SMALL = {
    "hangs": ("broken", "did not return", (START, "import time; time.sleep(1000)")),
    "hog": ("broken", "out of memory", (START, "kept = [b'x' * (2**26 + n) for n in range(64)]")),
    "crashes": ("broken", "SIGABRT", ("import torch\n", "import os, torch\nos.abort()\n")),
    "raises": ("broken", "NameError", (START, "missing")),
    "no_model": ("broken", "defines no ModelNew", "import torch\n"),
    "no_maximum": ("fragile", "beyond", ("x - tl.max(x)", "x")),
    "no_gain": ("fragile", "beyond", (" * gain,", ",")),
    "cached": ("wrong", "", ("return out", "return vars(self).setdefault('kept', out)")),
    "changes_input": ("wrong", "x: ", ("return out", "x.zero_()\n        return out")),
    "unwritten": ("wrong", "", ("return out", "return torch.empty_like(out)")),
    "decoy": ("no-kernel", "do nothing", ("return out", "return x.softmax(-1) * self.gain + 0 * out")),
    "wider": ("wrong", "returns a float64 tensor", ("return out", "return out.double()")),
    "only_torch": ("no-kernel", "", (LAUNCH, "out = x.softmax(-1) * self.gain")),
}
SMALL_SIZES = ("2**12, 2048", "3, 8")


@pytest.fixture(scope="module")
def scaled(shared_kernfuzz, write_task):
    files = write_task(shared_kernfuzz.path, {name: each[2] for name, each in SCALED.items()})
    return shared_kernfuzz("check", *files, "--cases", 8, "--workers", 2, "--junit", "junit.xml")


@pytest.fixture(scope="module")
def small(shared_kernfuzz, write_task, scaled):
    files = write_task(shared_kernfuzz.path, {name: each[2] for name, each in SMALL.items()}, SMALL_SIZES)
    limits = ["--cases", 8, "--workers", 2, "--timeout", 2, "--memory-limit", "1500M"]
    return shared_kernfuzz("check", *files, *limits)


@pytest.mark.parametrize("name", SCALED | SMALL)
def test_each_candidate_gets_its_verdict(scaled, small, name):
    checked, (verdict, words, _) = scaled if name in SCALED else small, (SCALED | SMALL)[name]
    assert checked.target(name)["verdict"] == verdict, checked.output
    assert words in checked.target(name)["reason"]
    assert bool(checked.target(name)["findings"]) == (verdict in ("fragile", "wrong") and name != "wider")
    assert "mutates=" not in checked.output


def test_it_says_what_it_scaled_and_did_not_examine(scaled):
    assert scaled.code == 1
    assert scaled.output.count("sizes are scaled down: rows from 4096 to 128, cols from 2048 to 512") == 1
    assert "initialises gain otherwise" in scaled.target("right")["warnings"][0]
    assert scaled.target("right")["where"].keys() == {"simulated GPU"}
    assert any(gap.startswith("the task's full sizes") for gap in scaled.target("right")["unexamined"])


def test_junit_has_a_test_for_each_candidate(scaled, shared_kernfuzz):
    tag_of = {"right": "system-out", "unknown": "error"}
    tests = ElementTree.parse(shared_kernfuzz.path / "junit.xml").findall(".//testcase")
    tags = {test.get("classname"): test[0].tag for test in tests}
    assert tags == {name: tag_of.get(each[0], "failure") for name, each in SCALED.items()}


def test_a_replay_and_a_script_fail_until_the_candidate_is_fixed(small, shared_kernfuzz, write_task):
    command = "replay task.py no_gain.py"
    assert f"kernfuzz {command}\n" in small.output
    assert shared_kernfuzz(*shlex.split(command)).code == 1
    written = shared_kernfuzz("repro", small.finding("no_gain")["id"], "task.py", "no_gain.py", "-o", "s.py")
    assert "and fails" in written.output
    write_task(shared_kernfuzz.path, {"no_gain": ("", "")}, SMALL_SIZES)
    (shared_kernfuzz.path / "task.py").rename(shared_kernfuzz.path / "away.py")
    assert shared_kernfuzz("simulate", "s.py").code == 0
    (shared_kernfuzz.path / "away.py").rename(shared_kernfuzz.path / "task.py")
    fixed = shared_kernfuzz(*shlex.split(command))
    assert (fixed.code, [case["status"] for case in fixed.json["cases"]]) == (0, ["passed"]), fixed.output
