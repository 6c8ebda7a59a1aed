"""A fault of the user's declaration or truth is named, exits with 2, and is never the kernel's."""

import os

import pytest

GOOD = """
N = kf.Dim("n", 1, 64)

@kf.op(x=kf.Tensor(N))
def double(x):
    return 2 * x

@kf.target(double, backend="numpy")
def kernel(x):
    return x + x
"""
TRUTH = "return 2 * x"
BROKEN = {
    "an import error": ("import no_such_package\n" + GOOD, "no_such_package", "kernels.py:3"),
    "a syntax error": (GOOD + "def (", "SyntaxError", "kernels.py:"),
    "an unknown dtype": (GOOD.replace('"numpy"', '"numpy", dtypes=["float24"]'), "float24", "kernels.py:"),
    "a truth that raises": (GOOD.replace(TRUTH, "return x[100]"), "IndexError", "kernels.py:8"),
    "a truth that crashes": (GOOD.replace(TRUTH, "import os; os.abort()"), "in the truth", "kernels.py"),
    "a dropped radius": (GOOD.replace(TRUTH, "return np.nextafter(x / 3, 0)"), "nextafter", "kernels.py:8"),
    "a strict assume": (
        GOOD.replace(TRUTH, "kf.assume(len(x) == 59); " + TRUTH),
        "kf.assume",
        "kernels.py:8",
    ),
    "sizes beyond memory": (GOOD.replace("64", "2**40"), "memory limit", "kernels.py"),
    "no target": ("x = 1", "declares no target", "kernels.py"),
    "two of one name": (GOOD + GOOD, "two targets are named", "kernels.py"),
}


@pytest.mark.parametrize("mistake", BROKEN)
def test_a_broken_file_is_named_and_saves_nothing(kernfuzz, mistake):
    source, cause, place = BROKEN[mistake]
    result = kernfuzz("run", kernfuzz.write(source), "--cases", 400)
    assert (result.code, cause in result.output, place in result.output) == (2, True, True), result.output
    assert "Traceback" not in result.output
    assert not any(target["findings"] for target in result.json["targets"])
    assert not kernfuzz.files("corpus")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "no such file or folder: missing.py"),
        (["kernels.py::kernal"], "'kernel'"),
        (["kernels.py", "--device", "gpu0"], "unknown device 'gpu0'"),
        (["kernels.py", "--time", "soon"], "--time must be a positive duration"),
        (["kernels.py", "--corpus", "kernels.py/corpus"], "cannot write to the corpus kernels.py/corpus"),
    ],
)
def test_bad_usage_is_named(kernfuzz, arguments, cause):
    kernfuzz.write(GOOD)
    result = kernfuzz("run", *arguments)
    assert (result.code, cause in result.output) == (2, True), result.output
    assert result.json["exit_code"] == 2


@pytest.mark.parametrize("command", ["run --json", "replay --junit", "lower --json", "report -o"])
def test_a_report_never_replaces_a_source_file(kernfuzz, command):
    before = (kernfuzz.path / kernfuzz.write(GOOD)).read_text()
    (kernfuzz.path / "pyproject.toml").write_text("[tool.kernfuzz]\ntargets = ['kernels.py']")
    result = kernfuzz(*command.split(), "kernels.py")
    assert result.code == 2 and "kernels.py is a source file" in result.output
    assert (kernfuzz.path / "kernels.py").read_text() == before


def test_a_pass_that_checked_nothing_is_no_pass(kernfuzz):
    kernfuzz.write(
        GOOD
        + """
@kf.op(x=kf.Tensor(N))
def anything(x):
    return kf.unspecified(x)

kf.target(anything, backend="numpy", name="vacuous")(lambda x: x)
kf.target(double, backend="numpy", name="elsewhere", requires="no_such_package")(lambda x: x)
"""
    )
    result = kernfuzz("run", "kernels.py", "--cases", 50)
    statuses = {target["name"]: target["status"] for target in result.json["targets"]}
    assert statuses == {"kernel": "passed", "vacuous": "inconclusive", "elsewhere": "skipped"}
    assert (result.code, result.target("vacuous")["unjudged"]) == (2, 50)
    assert "needs no_such_package" in result.output
    assert kernfuzz("run", "kernels.py::elsewhere").code == 2
    assert kernfuzz("run", "kernels.py::elsewhere", "kernels.py::kernel", "--cases", 5).code == 0


def test_a_kernels_text_stays_text(kernfuzz):
    kernfuzz.write(
        GOOD
        + r"""
@kf.target(double, backend="numpy", name="../[bold]up")
def hostile(x):
    raise ValueError("\x1b[2J[red]wiped[/red]")
"""
    )
    result = kernfuzz("run", "kernels.py::../*", "--cases", 5, env=os.environ | {"FORCE_COLOR": "1"})
    assert (result.code, "\x1b[2J" in result.output) == (1, False)
    assert r"\x1b[2J[red]wiped[/red]" in result.output
    homes = [path.parents[2].name.rpartition(".")[2] for path in kernfuzz.path.rglob("case*.json")]
    assert sorted(homes) == ["corpus", "findings"]
