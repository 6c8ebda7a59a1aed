"""A saved failure that no longer guards anything says so, and can be renamed or removed."""

import shutil
import subprocess
import sys

import pytest

KERNELS = """
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))
def double(x):
    ASSUME
    return x * 2

@kf.target(double, backend="numpy", dtypes=["float32", "float16"])
def halves(x):
    SKIP
    return x * (3 if FAULTY and x.dtype == np.float16 and len(x) > 9 else 2)

@kf.target(double, backend="numpy")
def other(x):
    return x * (3 if FAULTY else 2)
"""
MENDED = KERNELS.replace("FAULTY", "False")
CHANGES = {
    "narrowed": ('["float32", "float16"]', '["float32"]', "float16 is not among its dtypes"),
    "assumed": ("ASSUME", "kf.assume(len(x) < 5)", "kf.assume rejects it"),
    "skipped": ("SKIP", "kf.skip('no longer')", "no longer"),
    "unjudged": ("return x * 2", "return x * 2 if len(x) < 5 else kf.unspecified(x)", "no element is judged"),
}


def write(project, source, name="kernels.py"):
    return project.write(source.replace("ASSUME", "pass").replace("SKIP", "pass"), name)


@pytest.fixture(scope="module")
def found(shared_kernfuzz):
    run = shared_kernfuzz(
        "run", write(shared_kernfuzz, KERNELS.replace("FAULTY", "True")), "--max-findings", 1
    )
    return run.finding("halves")["id"]


@pytest.fixture(autouse=True)
def corpus(found, shared_kernfuzz, kernfuzz):
    shutil.copytree(shared_kernfuzz.path / "corpus", kernfuzz.path / "corpus")


def test_a_mended_kernel_is_guarded_in_silence_even_under_strict(kernfuzz):
    result = kernfuzz("replay", write(kernfuzz, MENDED), "--strict")
    assert result.code == 0 and "warning" not in result.output
    assert [target["unexamined"] for target in result.json["targets"]] == [[], []]


@pytest.mark.parametrize("change", CHANGES)
def test_a_case_that_its_target_no_longer_takes_is_loud_and_fails_strict(kernfuzz, found, change):
    old, new, words = CHANGES[change]
    result = kernfuzz("replay", write(kernfuzz, MENDED.replace(old, new)))
    assert result.code == 0 and "1 saved failure no longer guards anything" in result.output, result.output
    assert f"kernfuzz corpus remove {found}" in result.output
    assert words in result.target("halves")["unexamined"][0]
    assert kernfuzz("replay", "kernels.py", "--strict", "--junit", "replay.xml").code == 2
    assert "no longer guards" in (kernfuzz.path / "replay.xml").read_text()


UNBOUNDED = """
@kf.op(x=kf.Tensor(2, values=["ones"]))
def forgotten(x):
    y = x * 0.3
    for _ in range(30):  # each step doubles the error
        y = 3.9 * y * (1 - y)
    return SHOWN(y)

@kf.target(forgotten, backend="numpy")
def kernel(x):
    return np.full(2, RESULT, x.dtype)
"""


def test_a_saved_nan_is_guarded_where_any_number_would_pass_and_nan_would_not(kernfuzz):
    def declare(shown, result):
        return kernfuzz.write(UNBOUNDED.replace("SHOWN", shown).replace("RESULT", result), "unbounded.py")

    found = kernfuzz("run", declare("", "np.nan"), "--cases", 1).finding("kernel")["id"]
    assert f"passed   {found}" in kernfuzz("replay", f"{declare('', '0')}::kernel").output
    lost = kernfuzz("replay", f"{declare('kf.unspecified', '0')}::kernel")
    assert "no element is judged any more" in lost.output


def test_a_case_that_lacks_its_hardware_fails_strict_but_is_not_called_lost(kernfuzz):
    write(kernfuzz, MENDED.replace('dtypes=["float32", "float16"]', 'dtypes=["float16"], requires="cuda"'))
    result = kernfuzz("replay", "kernels.py")
    assert result.code == 0 and "no longer guard" not in result.output
    assert kernfuzz("replay", "kernels.py", "--strict").code == 2


def test_renaming_a_target_and_its_file_is_loud_and_the_advice_mends_it(kernfuzz, found):
    write(kernfuzz, MENDED.replace("def halves", "def renamed"), "moved.py")
    result = kernfuzz("replay", "moved.py")
    assert result.code == 0 and "kernels.py no longer declares halves" in result.output
    assert "kernfuzz corpus rename" in result.output
    assert kernfuzz("replay", "moved.py", "--strict").code == 2
    kernfuzz("corpus", "known", found, "--reason", "later")
    assert kernfuzz("corpus", "rename", "halves", "moved.py::renamed").code == 0
    write(kernfuzz, KERNELS.replace("FAULTY", "True").replace("def halves", "def renamed"), "moved.py")
    (case,) = kernfuzz("replay", "moved.py::renamed", "--strict").json["cases"]
    assert (case["id"], case["target"], case["status"]) == (found, "renamed", "known")
    assert "replay: kernfuzz replay moved.py::renamed" in kernfuzz("corpus", "show", found).output


def test_the_cases_of_a_file_that_is_only_not_asked_for_are_left_in_peace(kernfuzz):
    write(kernfuzz, MENDED)
    write(kernfuzz, MENDED.replace("def halves", "def third"), "more.py")
    result = kernfuzz("replay", "more.py::other", "--strict")
    assert result.code == 0 and "1 saved case of other targets not replayed" in result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["halfs", "new"], "did you mean 'halves'"),
        (["halves", "no.py::new"], "no such file"),
        (["halves", " "], "name"),
    ],
)
def test_a_bad_rename_names_the_cause_and_changes_nothing(kernfuzz, arguments, words):
    before, result = kernfuzz.files("corpus"), kernfuzz("corpus", "rename", *arguments)
    assert result.code == 2 and words in result.output and kernfuzz.files("corpus") == before


def test_pytest_warns_of_it_and_fails_it_under_strict(kernfuzz):
    write(kernfuzz, MENDED.replace(*CHANGES["narrowed"][:2]))
    command = [sys.executable, "-m", "pytest", "--kernfuzz-targets", "kernels.py"]
    for flags, code in (([], 0), (["--kernfuzz-strict"], 1)):
        done = subprocess.run([*command, *flags], cwd=kernfuzz.path, capture_output=True, text=True)
        assert done.returncode == code and "no longer guards anything" in done.stdout, done.stdout


def test_a_git_lfs_pointer_is_called_one(kernfuzz):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 136\n"
    next(kernfuzz.path.glob("corpus/halves/*/inputs.safetensors")).write_text(pointer)
    result = kernfuzz("replay", write(kernfuzz, MENDED))
    assert result.code == 2 and "inputs.safetensors is a Git LFS pointer" in result.output
    assert "truncated" not in result.output


DEMANDS = """
import itertools
double = kf.op(x=kf.Tensor(kf.Dim("n", 1, 4), low=1, high=2))(lambda x: x / 3)
calls = itertools.count()

@kf.target(double, backend="numpy", deterministic=DEMANDED)
def varying(x):
    return np.nextafter(x / 3, np.float32(9)) if next(calls) % 2 else x / 3

checked = kf.target(double, backend="numpy", name="checked")(lambda x: x / 3)
if DEMANDED:
    @checked.check
    def negative(result):
        assert (result < 0).all()
"""


def test_a_case_whose_demand_is_gone_no_longer_guards(kernfuzz):
    flags = ("--corpus", "other")
    kernfuzz("run", kernfuzz.write(DEMANDS.replace("DEMANDED", "True")), "--max-findings", 1, *flags)
    result = kernfuzz("replay", kernfuzz.write(DEMANDS.replace("DEMANDED", "False")), *flags)
    assert "has no check negative any more" in result.output, result.output
    assert "has no deterministic output any more" in result.output and result.code == 2


STEP = """
@kf.op(p=kf.Tensor(4), m=kf.Tensor(4, low=LOW))
def step(p, m):
    return OUTPUTS

@kf.target(step, backend="numpy", mutates=["p", "m"], contiguous=True)
def stepper(p, m):
    return {"z": m + 1, "w": m + 1}
"""


@pytest.mark.parametrize(
    ("wrong", "status", "words"), [("m", "skipped", "no element of m"), ("z", "passed", "renamed")]
)
def test_a_wrong_output_that_left_the_truth_is_no_silent_pass(kernfuzz, wrong, status, words):
    def declared(outputs, low=0):
        return kernfuzz.write(STEP.replace("OUTPUTS", outputs).replace("LOW", str(low)), "step.py")

    both = f'{{"p": p + 0, "{wrong}": m + 2}}'
    shutil.rmtree(kernfuzz.path / "corpus")
    kernfuzz("run", declared(both), "--cases", 1)
    (case,) = kernfuzz("replay", declared('{"p": p + 0, "w": m + 1}')).json["cases"]
    assert case["status"] == status and words in case["detail"]
    (case,) = kernfuzz("replay", declared(both, low=1000)).json["cases"]
    assert case["detail"] == "the values of m are outside its declaration"


def test_triage_refuses_a_case_that_replay_skips(kernfuzz, found):
    result = kernfuzz("triage", found, write(kernfuzz, MENDED.replace(*CHANGES["narrowed"][:2])))
    assert result.code == 2 and "float16 is not among its dtypes" in result.output
