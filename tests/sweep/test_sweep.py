"""`kernfuzz sweep`, on numpy kernels."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.checks.paths import rel_max
from kernfuzz.cli import main

OP = """
import os, time, ml_dtypes
ROWS, COLS = kf.Dim("rows", 1, 64), kf.Dim("cols", 1, 4096)

@kf.op(x=kf.Tensor(ROWS, COLS), mean=kf.Choice(False, True))
def total(x, mean):
    return x.sum(-1) / (x.shape[1] if mean else 1)

def wide(x, mean):
    return (x.astype(np.float64).sum(-1) / (x.shape[1] if mean else 1)).astype(x.dtype)

eager = kf.target(total, backend="numpy", dtypes=["float32", "float16", "bfloat16"], name="eager")(wide)
"""


def kernel(body, sweep, options=""):
    return OP + (
        f'\n@kf.target(total, backend="numpy", sweeps={sweep}, {options})\n'
        f"def fused(x, mean):\n    return {body}\n"
    )


@pytest.fixture
def command(kernfuzz, monkeypatch, capsys):
    """The command's entry point in this process, which halves the cost of a call. Workers are real."""
    monkeypatch.chdir(kernfuzz.path)

    def command(*arguments):
        (summary := Path("summary.json")).write_text("{}")
        flags = ["--json", summary.name] * (arguments[0] in ("sweep", "replay"))
        monkeypatch.setattr(sys, "argv", ["kernfuzz", *map(str, arguments), *flags])
        with pytest.raises(SystemExit) as ending:
            main()
        output = "".join(capsys.readouterr())
        return SimpleNamespace(code=ending.value.code, output=output, json=json.loads(summary.read_text()))

    return command


def sweep(command, *arguments):
    return command("sweep", "kernels.py::fused", *arguments)


def only(items, **fields):
    (item,) = [item for item in items if fields.items() <= item.items()]
    return item


GRID = 'grid={"rows": [2, 5], "cols": [16, 129]}, seeds=3'
GRID_OF_ONE = ("--grid", "rows=1", "--grid", "cols=1")
CLOSE = f'kf.Sweep(paths={{"eager": eager}}, {GRID}, criteria=[kf.RelMax("kernel", "eager", below=LIMIT)])'
OFF_AT_129 = "wide(x, mean) * np.float32(1 + (x.shape[1] == 129) * len(x) / 1000)"


def test_a_breach_is_measured_saved_and_replayed_until_it_is_fixed(kernfuzz, command):
    kernfuzz.write(kernel(OFF_AT_129, CLOSE.replace("LIMIT", "1e-3")))
    result = sweep(command)
    assert result.code == 1, result.output
    (report,) = result.json["sweeps"]
    assert (report["status"], report["configurations"], report["declared"]) == ("failed", 12, 12)
    errors = np.repeat([0, 0, 0.002, 0.005], 3)
    pairing = only(report["pairings"], path="kernel", reference="eager", count=12)
    figures = [pairing[name] for name in ("max", "mean", "p50", "p99", "std")]
    assert figures == pytest.approx([0.005, errors.mean(), 0.001, 0.005, errors.std()], rel=1e-3)
    assert pairing["worst"]["dims"] == report["findings"][0]["dims"] == {"rows": 5, "cols": 129}
    assert only(report["criteria"], status="failed")["failures"] == 6
    assert "fails in 6 of 12; worst at rows=5, cols=129" in result.output

    assert command("replay", "kernels.py").code == 1
    refusal = command("triage", report["findings"][0]["id"], "kernels.py")
    assert refusal.code == 2 and "fails a sweep" in refusal.output
    assert command("replay", "kernels.py::fused", "--against", "kernels.py::eager").code == 0
    for body, limit in (("wide(x, mean)", "1e-3"), (OFF_AT_129, "0.01")):
        kernfuzz.write(kernel(body, CLOSE.replace("LIMIT", limit)))
        replayed = command("replay", "kernels.py")
        assert replayed.code == 0 and replayed.json["cases"][0]["status"] == "passed", replayed.output
    kernfuzz.write(kernel("wide(x, mean)", 'kf.Sweep("renamed")'))
    gone = command("replay", "kernels.py")
    assert gone.code == 2 and "no longer has the sweep 'default'" in gone.output


def test_a_known_breach_fails_no_sweep_and_hides_no_other_criterion(kernfuzz, command):
    declared = CLOSE.replace("LIMIT", "1e-3")
    kernfuzz.write(kernel(OFF_AT_129, declared))
    (found,) = sweep(command).json["sweeps"][0]["findings"]
    assert command("corpus", "known", found["id"], "--reason", "reported upstream").code == 0
    before = kernfuzz.files("corpus")
    again = sweep(command, "--seeds", 5)
    assert again.code == 0 and again.json["sweeps"][0]["known"][0]["id"] == found["id"], again.output
    assert kernfuzz.files("corpus") == before
    kernfuzz.write(
        kernel(OFF_AT_129, declared.replace("criteria=[", 'criteria=[kf.RelMax("kernel", below=1e-3), '))
    )
    assert sweep(command).code == 1


def test_the_ratio_to_a_baseline_tells_a_narrow_sum_from_a_wide_one(kernfuzz, command):
    declared = (
        'kf.Sweep(paths={"unrounded": (eager, "float32")}, grid={"rows": 64, "cols": 512}, seeds=2, '
        'criteria=[kf.ErrorRatio("kernel", reference="unrounded", at_most=1.5), kf.RelMax("baseline"), '
        'kf.RelMax("unrounded"), kf.RelMax("kernel", below=1e-9, required=False)])'
    )
    options = 'dtypes=["bfloat16"], baseline=wide'
    kernfuzz.write(kernel("x.astype(np.float32).sum(-1).astype(x.dtype)", declared, options))
    result = sweep(command)
    assert result.code == 0, result.output
    (report,) = result.json["sweeps"]
    assert only(report["criteria"], required=False)["status"] == "does not hold"
    # The truth has the rounded inputs, so only unrounded ones put a float32 sum this far from it.
    assert 1e-4 < only(report["pairings"], path="unrounded")["max"] < 1e-2
    kernfuzz.write(kernel("np.cumsum(x, -1)[:, -1]", declared, options))
    assert sweep(command).code == 1
    assert command("replay", "kernels.py").code == 1


def test_extreme_scales_find_an_overflow_and_print_the_largest_output(kernfuzz, command):
    declared = 'kf.Sweep(grid={"rows": 2, "cols": 3000}, seeds=1, scales=[1e3, 1, 0], criteria=kf.Finite())'
    kernfuzz.write(kernel("wide(x * np.float16(64), mean) / np.float16(64)", declared, 'dtypes=["float16"]'))
    result = sweep(command, "--grid", "mean=True")
    (report,) = result.json["sweeps"]
    assert result.code == 1 and report["findings"][0]["kind"] == "nonfinite", result.output
    assert report["criteria"][0]["worst"]["scale"] == 1e3 and report["criteria"][0]["failures"] == 1
    sizes = {entry["scale"]: entry["value"] for entry in report["largest"] if entry["path"] == "truth"}
    assert sizes[0] == 0 and sizes[1e3] == pytest.approx(1e3 * sizes[1], rel=0.05)
    assert "largest output in float16 at × 1000" in result.output
    assert command("replay", "kernels.py").code == 1


def test_inputs_too_large_to_store_replay_from_their_recipe_at_their_scale(kernfuzz, command):
    close = 'kf.RelMax("kernel", below=1e-4)'
    declared = f'kf.Sweep(grid={{"rows": 64, "cols": 4096}}, seeds=1, scales=100, criteria={close})'
    kernfuzz.write(kernel("wide(np.clip(x, -50, 50), mean)", declared))
    assert sweep(command).code == 1
    assert sum(map(len, kernfuzz.files("corpus").values())) < 10_000
    assert command("replay", "kernels.py").code == 1
    kernfuzz.write(kernel("wide(x, mean)", declared))
    assert command("replay", "kernels.py").code == 0


def test_a_target_without_a_sweep_is_held_to_the_budget(kernfuzz, command):
    kernfuzz.write(kernel("wide(x[:, :128], mean)", None))
    passing = sweep(command, "--grid", "cols=1,128", "--grid", "mean=false,true", "--scales", "1,1e30,0")
    assert passing.code == 0 and passing.json["sweeps"][0]["configurations"] == 120, passing.output
    failing = sweep(command, "--grid", "cols=128,129", "--seeds", 2)
    assert failing.code == 1, failing.output
    (finding,) = failing.json["sweeps"][0]["findings"]
    assert finding["dims"]["cols"] == 129 and finding["duplicates"] == 1
    assert command("triage", finding["id"], "kernels.py", "--time", "5s").code == 1


TAIL = "wide(x[:, :128], False) / np.float32(x.shape[1] if mean else 1)"


@pytest.mark.parametrize("declared", [f"kf.Sweep({GRID})", CLOSE.replace("LIMIT", "1e-3")])
@pytest.mark.parametrize("first", ["run", "sweep"])
def test_a_known_finding_covers_both_commands_and_hides_no_other_fault(kernfuzz, command, declared, first):
    commands = {
        "run": ("run", "kernels.py::fused", "--seed", 1, "--cases", 60),
        "sweep": ("sweep", "kernels.py::fused"),
    }
    kernfuzz.write(kernel(TAIL, declared))
    assert command(*commands[first]).code == 1
    (case,) = kernfuzz.path.glob("corpus/fused/*")
    command("corpus", "known", case.name, "--reason", "upstream")
    before = kernfuzz.files("corpus")
    for arguments in commands.values():
        result = command(*arguments)
        assert result.code == 0 and f"known {case.name}" in result.output, result.output
    assert kernfuzz.files("corpus") == before
    kernfuzz.write(kernel(f"{TAIL} + np.float32(9 * (x.shape[1] < 17))", declared))
    # A known criterion stands for its whole grid, as its limit may be broken anywhere.
    whole_grid = first == "sweep" and "RelMax" in declared
    assert [command(*arguments).code for arguments in commands.values()] == [1, 0 if whole_grid else 1]


def test_a_slow_grid_is_no_hang(kernfuzz, command):
    kernfuzz.write(kernel("time.sleep(x.size / 100) or wide(x, mean)", None))
    result = sweep(command, "--timeout", "0.5s", "--grid", "rows=1", "--grid", "cols=1,128", "--seeds", 1)
    assert result.code == 2 and "shrink the grid" in result.output and not kernfuzz.files("corpus")


def test_a_random_truth_is_not_blamed_on_the_kernel(kernfuzz, command):
    source = kernel("wide(x, mean)", 'kf.Sweep(criteria=[kf.RelMax("kernel", below=1e-4)])')
    kernfuzz.write(source.replace("return x.sum(-1)", "return np.random.rand() + x.sum(-1)"))
    result = sweep(command)
    assert result.code == 2 and "two answers" in result.output and not kernfuzz.files("corpus")


def test_a_cpu_runs_the_reduced_grid_unless_told_otherwise(kernfuzz, command):
    kernfuzz.write(kernel("wide(x, mean)", f'kf.Sweep({GRID}, cpu_grid={{"cols": 16}}, cpu_seeds=1)'))
    reduced = sweep(command)
    assert "2 configurations (reduced for a CPU; --full runs all 12)" in reduced.output
    assert "10 of 12 configurations" in reduced.json["sweeps"][0]["unexamined"][0]
    assert (reduced.code, sweep(command, "--strict").code) == (0, 2)
    assert sweep(command, "--full", "--strict").json["sweeps"][0]["configurations"] == 12


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ('paths={"eager": eager}, criteria=[kf.RelMax("eager", below=1)]', "compares the kernel"),
        ('scales=0, criteria=[kf.RelMax("kernel", below=1)]', "the truth is zero"),
    ],
)
def test_criteria_that_any_kernel_meets_fail_strict(kernfuzz, command, declared, words):
    kernfuzz.write(kernel("3 * wide(x, mean)", f"kf.Sweep({declared})"))
    result = sweep(command, "--strict")
    assert result.code == 2 and words in result.json["sweeps"][0]["unexamined"][0], result.output


def test_a_sweep_with_criteria_says_that_it_leaves_out_the_gradients_and_checks(kernfuzz, command):
    source = kernel("wide(x, mean)", 'kf.Sweep(criteria=[kf.RelMax("kernel", below=1)])', 'grads=["x"]')
    kernfuzz.write(source + "fused.backward(lambda grad_out: 1 / 0)\n@fused.check\ndef never(result): 1 / 0")
    result = sweep(command, "--strict")
    assert result.code == 0 and "not examined: the gradients, the check never:" in result.output


def test_a_path_that_cannot_run_is_skipped_and_never_passes(kernfuzz, command):
    absent = 'kf.target(total, backend="numpy", name="absent", requires="not_installed")(wide)'
    declared = f'kf.Sweep(paths={{"absent": {absent}}}, criteria=[kf.RelMax("kernel", "absent", below=1)'
    kernfuzz.write(kernel("wide(x, mean)", declared + "])"))
    nothing = sweep(command)
    assert nothing.code == 2 and nothing.json["sweeps"][0]["status"] == "skipped", nothing.output
    kernfuzz.write(kernel("wide(x, mean)", declared + ', kf.Finite("kernel")])'))
    some = sweep(command)
    assert some.code == 0 and [c["status"] for c in some.json["sweeps"][0]["criteria"]] == [
        "skipped",
        "passed",
    ]
    assert "1 of 2 criteria skipped" in some.output and "needs not_installed" in some.output


@pytest.mark.parametrize(
    ("body", "path", "code", "words"),
    [
        ("os.abort()", "wide", 1, "crash"),
        ("x[99]", "wide", 1, "IndexError"),
        ("wide(x, mean)", "lambda x: os.abort()", 2, "another path crashed"),
        ("wide(x, mean)", "lambda x: x", 2, "the path 'other' failed: out has the shape"),
        ("time.sleep(600)", "wide", 1, "hang"),
        ("wide(x, mean)", "lambda x: time.sleep(600)", 2, "shrink the grid"),
    ],
)
def test_only_the_kernels_own_faults_are_saved(kernfuzz, command, body, path, code, words):
    kernfuzz.write(kernel(body, f'kf.Sweep(paths={{"other": {path}}}, seeds=2, criteria=kf.Finite())'))
    result = sweep(command, "--timeout", "0.3s" if "sleep" in body + path else "60s", *GRID_OF_ONE)
    assert result.code == code and words in result.output, result.output
    assert bool(kernfuzz.files("corpus")) == (code == 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--grid", "colz=3"], "did you mean 'cols'"),
        (["--grid", "rows=65"], "rows = 65 is outside"),
        (["--grid", "mean=2"], "not among its choices"),
        (["--grid", "rows=1,cols=2"], "each --grid takes one axis"),
        (["--scales", "inf"], "finite numbers"),
        (["--name", "other"], "unknown sweep"),
        (["--dtype", "float16"], "no sweep ran"),
    ],
)
def test_bad_flags_are_named(kernfuzz, command, flags, words):
    kernfuzz.write(kernel("wide(x, mean)", None))
    result = sweep(command, *flags)
    assert result.code == 2 and words in result.output, result.output


@kf.op(x=kf.Tensor(kf.Dim("n", 1, 8)))
def copy(x):
    return x


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: kf.Sweep(criteria=[kf.RelMax("fused", below=1)]), "unknown path 'fused'"),
        (lambda: kf.Sweep(criteria=[kf.RelMax("kernel", "kernel", below=1)]), "with itself"),
        (lambda: kf.Sweep(criteria=[kf.ErrorRatio("kernel", at_most=2)]), "needs baseline="),
        (lambda: kf.Sweep(criteria=[kf.RelMax("kernel", below=np.inf)]), "finite number"),
        (lambda: kf.Sweep(criteria=[kf.Finite(dtype="float16")]), "unknown dtype"),
        (lambda: kf.Sweep(paths={"truth": copy}), "cannot be named"),
        (lambda: kf.Sweep(paths={"other": lambda y: y}), "unknown parameter 'y'"),
        (lambda: kf.Sweep(grid={"m": 1}), "unknown dim"),
        (lambda: kf.Sweep(grid={"n": []}), "no value"),
        (lambda: kf.Sweep(scaled="n"), "unknown float Tensor"),
        (lambda: [kf.Sweep(), kf.Sweep()], "two sweeps"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(declare, words):
    with pytest.raises(kf.DeclarationError, match=words):
        kf.target(copy, backend="numpy", name="copy", sweeps=declare())(lambda x: x)


def test_rel_max_excuses_only_the_nonfinite_values_that_the_reference_has():
    reference = np.array([np.nan, -np.inf, 4.0])
    assert rel_max(np.array([np.nan, -np.inf, 5.0]), reference) == pytest.approx(0.25)
    assert rel_max(np.array([0.0, -np.inf, 4.0]), reference) == np.inf
    assert rel_max(np.array([np.nan, -np.inf, np.nan]), reference) == np.inf
    assert rel_max(np.array([1e-12]), np.zeros(1)) == 1
