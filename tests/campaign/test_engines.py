"""Atheris as a driver, alone and in the default mix."""

import importlib.util
import json
import os

import pytest

needs_atheris = pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="Atheris is not installed")

# The condition is in a module that the kernel imports only as it runs.
DISPATCH = """
@kf.target(double, backend="numpy")
def rare(x):
    import tuning
    y = x * 2
    if tuning.special(*x.shape):
        y[:, -1] = 0
    return y
"""
TUNING = "def special(n, d):\n    return n % 128 == 77 and d == 96\n"


def without_atheris(kernfuzz, how):
    """An environment in which importing it does something else."""
    (kernfuzz.path / "site").mkdir()
    name, text = {
        "missing": ("sitecustomize.py", "import sys; sys.modules['atheris'] = None"),
        "broken": ("atheris.py", "raise ImportError('wrong Python')"),
    }[how]
    (kernfuzz.path / "site" / name).write_text(text)
    return os.environ | {"PYTHONPATH": str(kernfuzz.path / "site")}


@needs_atheris
def test_atheris_finds_a_fault_behind_a_condition_and_keeps_its_inputs(kernfuzz, declare):
    kernfuzz.write(TUNING, "tuning.py")
    arguments = ("run", f"{declare(DISPATCH)}::rare", "--engine", "atheris", "--max-findings", 1)
    assert kernfuzz(*arguments, "--cases", 5000).finding("rare")["dims"] == {"n": 77, "d": 96}
    stored = json.loads((kernfuzz.path / ".kernfuzz/atheris/rare.json").read_text())["inputs"]
    assert any(recipe["dims"]["n"] % 128 == 77 for recipe in stored)
    kernfuzz.write(TUNING.replace(" and d == 96", ""), "tuning.py")
    assert kernfuzz(*arguments, "--seed", 2).finding("rare")["found_at"] <= len(stored)


@needs_atheris
def test_the_default_mix_uses_atheris_late_and_repeats_with_its_seed(kernfuzz, declare, logged):
    source = """
    import sys

    @kf.target(double, backend="numpy", max_elements=2**8)
    def branching(x):
        log("calls", "atheris" in sys.modules, x.shape, zlib.crc32(x.tobytes()))
        return x + x if len(x) % 7 == 3 and x.shape[1] == 11 else x * 2
    """
    runs = []
    for _ in range(2):
        result = kernfuzz("run", f"{declare(source)}::branching", "--cases", 2650, env=os.environ)
        assert result.code == 0 and result.target("branching")["notes"] == [], result.output
        runs.append(logged("calls", clear=True))
    assert runs[0] == runs[1]
    explored = [line.startswith("True") for line in runs[0]]
    assert not any(explored[:2000]) and sum(explored) >= 500 and not explored[-1]


@needs_atheris
def test_the_default_mix_spares_a_kernel_whose_python_has_no_branch_or_number(kernfuzz, declare):
    source = """
    import sys

    @kf.target(double, backend="numpy", max_elements=4)
    def straight(x):
        return x + x + ("atheris" in sys.modules)

    @kf.target(double, backend="numpy", max_elements=4)
    def numbered(x):
        return x * 2 + ("atheris" in sys.modules)
    """
    file = declare(source)
    result = kernfuzz("run", f"{file}::straight", f"{file}::numbered", "--cases", 2200, "--max-findings", 1)
    assert (result.target("straight")["status"], result.target("straight")["cases"]) == ("passed", 2200)
    assert result.finding("numbered")["found_at"] > 2000


@needs_atheris
def test_a_crash_under_atheris_is_a_finding_and_its_own_doing_is_not(kernfuzz, declare, logged):
    source = """
    @kf.target(double, backend="numpy", max_elements=2**10)
    def crashing(x):
        if x.shape[1] == 43:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x * 2

    def helper(x):
        return x * 2

    PLAIN = helper.__code__.co_code

    @kf.target(double, backend="numpy", max_elements=2**10, examples=[kf.Example(dims={"n": 9, "d": 5})])
    def compiling(x):
        log("shapes", x.shape)
        assert helper.__code__.co_code == PLAIN, "unknown bytecode"
        return helper(x)
    """
    result = kernfuzz(
        "run", f"{declare(source)}::c*", "--engine", "atheris", "--cases", 400, "--max-findings", 1
    )
    assert (result.finding("crashing")["kind"], result.finding("crashing")["dims"]["d"]) == ("crash", 43)
    assert (result.target("compiling")["status"], result.target("compiling")["cases"]) == ("passed", 400)
    assert "the sampler took over" in result.output
    assert logged("shapes")[0] == "(9, 5)"


@pytest.mark.parametrize(("how", "advice"), [("missing", "kernfuzz[atheris]"), ("broken", "wrong Python")])
def test_asking_for_an_atheris_that_is_not_there_says_why(kernfuzz, declare, how, advice):
    result = kernfuzz("run", f"{declare()}::good", "--engine", "atheris", env=without_atheris(kernfuzz, how))
    assert result.code == 2 and advice in result.output


def test_the_default_mix_goes_on_without_a_broken_atheris(kernfuzz, declare):
    spec = declare("tiny = kf.target(double, backend='numpy', name='tiny', max_elements=4)(lambda x: x * 2)")
    result = kernfuzz("run", f"{spec}::tiny", "--cases", 2100, env=without_atheris(kernfuzz, "broken"))
    assert (result.code, result.target("tiny")["cases"]) == (0, 2100)
    assert "wrong Python" in result.output
