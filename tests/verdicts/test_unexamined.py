"""A pass says what it did not examine, is inconclusive where that is nearly all, and --strict fails on it."""

import os

import pytest

import kernfuzz as kf
from kernfuzz.campaign.reach import Reach
from kernfuzz.campaign.tally import Tally
from kernfuzz.campaign.unexamined import of_the_device
from kernfuzz.data.events import Unexamined
from kernfuzz.data.recipe import Case
from kernfuzz.data.tuning import Tuned
from kernfuzz.data.verdict import Judged, Outcome, Verdict
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.reports.text import unexamined_lines

KERNELS = """
N = kf.Dim("n", 1, 256)

@kf.op(x=kf.Tensor(N), flip=kf.Choice(False, True))
def double(x, flip):
    return x * (-2 if flip else 2)

def right(x, flip):
    return x * (-2 if flip else 2)

def target(name, kernel=right, op=double, **options):
    return kf.target(op, backend="numpy", name=name, **options)(kernel)

def skipping(condition):
    return lambda x, flip: kf.skip("not supported") if condition(x, flip) else right(x, flip)

target("whole", dtypes=["float32", "float16"])
target("no_half", skipping(lambda x, flip: x.dtype == np.float16), dtypes=["float32", "float16"])
target("no_long", skipping(lambda x, flip: len(x) > 100))
target("no_flip", skipping(lambda x, flip: flip))
target("capped", max_elements=100)
target("absent", requires="not_installed")
target("some_lost", lambda x, flip: np.empty(2**50) if len(x) > 200 else right(x, flip))
LONG = {"n": kf.Dim("n", 20_000, 30_000)}
target("most_lost", lambda x, flip: np.empty(2**50) if len(x) > 20_100 else right(x, flip), dims=LONG)

@kf.op(x=kf.Tensor(N))
def even_only(x):
    kf.assume(len(x) % 2 == 0 and len(x) < 200)
    return x * 2

target("assuming", lambda x: x * 2, even_only)

def drowned(x):
    "x, by a way that leaves a budget far above it."
    big = 1e12 * (abs(x) + 1)
    return (x + big) - big

@kf.op(x=kf.Tensor(N))
def fading(x):
    return np.concatenate([x[:64] * 2, drowned(x[64:])])

target("blind_past_64", lambda x: np.concatenate([x[:64] * 2, 0 * x[64:]]), fading)

@kf.op(x=kf.Tensor(N))
def first_drowned(x):
    return np.concatenate([drowned(x[:1]), x[1:] * 2])

target("blind_at_0", lambda x: np.concatenate([0 * x[:1], x[1:] * 2]), first_drowned)

@kf.op(x=kf.Tensor(N), flip=kf.Choice(False, True))
def total(x, flip):
    return (drowned(x) if flip or len(x) > 100 else x).sum()

target("blind_sums", lambda x, flip: (0 * x if flip or len(x) > 100 else x).sum(), total)

@kf.op(x=kf.Tensor(N))
def padded(x):
    return np.concatenate([x * 2, kf.unspecified(np.zeros(20 * len(x))), np.zeros(3)])

target("padding", lambda x: np.concatenate([x * 2, np.zeros(20 * len(x) + 3, x.dtype)]), padded)

@kf.op(x=kf.Tensor(N))
def pair(x):
    return {"y": x * 2, "z": drowned(x)}

def paired(x):
    return {"y": x * 2, "z": x.copy()}

def stepping(x, m):
    x += 1
    m += 1
    return x[:]

step = kf.op(x=kf.Tensor(N), m=kf.Tensor(N, low=0, high=1))(lambda x, m: x + 1)
target("state_left_out", stepping, step, mutates=["x", "m"])

target("blind_output", paired, pair)
target("tolerated", paired, pair, outputs={"z": kf.Output(atol=1e-3, rtol=1e-3)})
target("checked", paired, pair).check(lambda result, x: np.array_equal(result["z"], x))
target("related", paired, pair).relation(lambda call, x: np.array_equal(call(x=-x)["z"], -call()["z"]))
target("self_compared", paired, pair).relation(lambda call: np.array_equal(call()["z"], call()["z"]))
target("other_checked", paired, pair).check(lambda result, x: result["y"].shape == x.shape)

@target("assert_forgotten", paired, pair).check
def _(result, x):
    np.array_equal(result["z"], x)

@kf.op(x=kf.Tensor(N))
def doubled(x):
    return x * 2

doubled.vjp(lambda grad_out: {"x": drowned(grad_out * 2)})
target("blind_gradient", lambda x: x * 2, doubled, grads=["x"]).backward(lambda grad_out: {"x": 0 * grad_out})

@kf.op(x=kf.Tensor(N))
def shaky(x):
    big = 1e4 * (abs(x) + 1)
    return {"y": x * 2, "z": (x + big) - big}

target("blind_in_bfloat16", paired, shaky, dtypes=["float32", "bfloat16"])
"""
GAPS = {
    "whole": [],
    "assuming": [],
    "padding": [],
    "tolerated": [],
    "checked": [],
    "related": [],
    "state_left_out": ["m after the call: mutates= names it"],
    "no_half": ["float16: it is declared", "skipped cases: not supported"],
    "no_long": ["it is declared up to 256", "skipped cases"],
    "no_flip": ["flip = True", "skipped cases"],
    "capped": ["the cap on a case's elements ends it at 100"],
    "some_lost": ["it is declared up to 256", "cases lost to time or memory: out of memory"],
    "blind_past_64": ["out[64:256]: no element there was ever judged"],
    "blind_at_0": ["n = 1", "out[0:1]: no element there was ever judged"],
    "blind_sums": ["flip = True", "it is declared up to 256, but no such case was judged"],
    "blind_in_bfloat16": ["z in bfloat16: no element was judged"],
}
BLIND = {
    "blind_output": "z",
    "other_checked": "z",
    "self_compared": "z",
    "assert_forgotten": "z",
    "blind_gradient": "grad_x",
}


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 250, "--engine", "sampler")


@pytest.mark.parametrize("name", GAPS)
def test_a_pass_lists_exactly_its_gaps(run, name):
    target = run.target(name)
    assert target["status"] == "passed", run.output
    assert len(target["unexamined"]) == len(GAPS[name]), target["unexamined"]
    for sentence, words in zip(target["unexamined"], GAPS[name], strict=True):
        assert words in sentence and f"not examined: {sentence}" in run.output


@pytest.mark.parametrize("name", BLIND)
def test_an_output_that_nothing_judges_makes_the_target_inconclusive(run, name):
    assert run.target(name)["status"] == "inconclusive"
    assert f"under a tenth of {BLIND[name]} is judged in " in run.target(name)["reason"]
    assert "add a check or a tolerance" in run.target(name)["reason"]


@pytest.mark.parametrize("compute", [None, "float32"])
def test_a_wider_compute_is_advised_only_where_it_is_not_declared(kernfuzz, compute):
    options = f"dtypes=['bfloat16'], precision=kf.Precision(compute={compute!r})"
    source = f"{KERNELS}\ntarget('half', paired, pair, {options})"
    reason = kernfuzz("run", f"{kernfuzz.write(source)}::half", "--cases", 40).target("half")["reason"]
    assert "under a tenth of z" in reason and ("declare kf.Precision" in reason) == (compute is None)


def test_a_few_cases_that_judge_too_little_of_an_output_are_called_too_few(kernfuzz):
    name = next(iter(BLIND))
    run = kernfuzz("run", f"{kernfuzz.write(KERNELS)}::{name}", "--cases", 10, "--engine", "sampler")
    assert "10 cases may be too few" in run.target(name)["reason"]


@pytest.mark.parametrize(("values", "status"), [("zeros", "inconclusive"), ("ones", "passed")])
def test_zeros_from_inputs_of_zero_are_no_pass(kernfuzz, values, status):
    source = f"{KERNELS}\ntarget('flat', inputs={{'x': kf.Input(values={values!r})}})"
    target = kernfuzz("run", f"{kernfuzz.write(source)}::flat", "--cases", 5).target("flat")
    assert (target["status"], "only zeros" in target["reason"]) == (status, values == "zeros")


def test_losing_most_cases_is_inconclusive(run):
    assert run.target("most_lost")["status"] == "inconclusive"
    assert "were lost to time or memory" in run.target("most_lost")["reason"]
    assert run.code == 2


@pytest.mark.parametrize(
    ("names", "code"),
    [(["whole", "capped"], 0), (["whole", "no_half"], 2), (["whole", "absent"], 2), (["blind_past_64"], 2)],
)
def test_strict_fails_on_a_gap_or_a_skip_but_not_on_a_lasting_limit(run, shared_kernfuzz, names, code):
    assert {run.target(name)["status"] for name in names} <= {"passed", "skipped"}
    specs = [f"kernels.py::{name}" for name in names]
    strict = shared_kernfuzz("run", *specs, "--cases", 250, "--engine", "sampler", "--strict")
    assert strict.code == code and ("--strict is set" in strict.output) == bool(code), strict.output


def test_a_handful_of_cases_says_so_and_the_project_can_ask_for_strict(kernfuzz):
    (kernfuzz.path / "pyproject.toml").write_text("[tool.kernfuzz]\nstrict = true\n")
    arguments = ("run", f"{kernfuzz.write(KERNELS)}::whole", "--cases", 2)
    assert kernfuzz(*arguments).code == 2
    lax = kernfuzz(*arguments, "--no-strict")
    assert lax.code == 0 and any("too few cases" in gap for gap in lax.target("whole")["unexamined"])


def test_kf_fuzz_can_be_strict(kernfuzz):
    spec = f"{kernfuzz.path / kernfuzz.write(KERNELS)}::no_flip"
    kf.fuzz(spec, cases=100)
    with pytest.raises(RuntimeError, match="not examined: flip = True"):
        kf.fuzz(spec, cases=100, strict=True)


def test_many_gaps_are_summed_up_in_one_line():
    gaps = [Unexamined(f"thing {number}: a reason") for number in range(7)]
    assert len(unexamined_lines(gaps[:3])) == 3
    (line,) = unexamined_lines(gaps)
    assert "thing 4; and 2 more" in line


def test_configurations_that_autotuning_never_chose_are_a_lasting_gap():
    tuned = [Tuned("tiled", "BLOCK: 64", 3), Tuned("tiled", "BLOCK: 128", 3), Tuned("single", "BLOCK: 8", 1)]
    (gap,) = of_the_device([], tuned)
    assert gap.lasting and gap.text.startswith("1 of 3 autotune configurations of tiled")


def test_checks_keep_their_asserts_when_python_is_told_to_drop_them(kernfuzz):
    kernfuzz.write("""
        @kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))
        def double(x):
            return kf.unspecified(x * 2)

        @double.check
        def is_double(result, x):
            assert np.array_equal(result, (2 * x).astype(np.float32)) or abs(x).max() > 1e37

        kf.target(double, backend="numpy", name="good")(lambda x: x * 2)
        kf.target(double, backend="numpy", name="bad")(lambda x: x * 3)
    """)
    flags = ("--cases", 30, "--max-findings", 1)
    result = kernfuzz("run", "kernels.py", *flags, env=os.environ | {"PYTHONOPTIMIZE": "1"})
    assert [target["status"] for target in result.json["targets"]] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("allowance", "scale", "needing", "named"),
    [
        ("cancelled gate", 0, 4, 1),
        ("vanished quotient", 0, 4, 1),
        ("cancelled gate", 0, 3, 0),
        ("cancelled gate", 9, 40, 0),
        ("tied index", 0, 40, 0),
    ],
)
def test_an_allowance_is_named_if_plain_cases_often_need_it(allowance, scale, needing, named):
    space = space_of(kf.target(kf.op(x=kf.Tensor(4))(lambda x: x), name="t", backend="numpy")(lambda x: x))
    tally, case = Tally(Reach(space)), Case(plain_recipe(space, "float32", {})).with_array("x", scale=scale)
    for number in range(40):
        tally.add(case, Verdict(Outcome.PASSED, allowances=frozenset([allowance][: number < needing])))
    note = f'4 of 40 cases on plain inputs passed only by the allowance "{allowance}"'
    assert [hint.startswith(note) for hint in tally.hints()] == [True] * named
    assert any("declare kf.Precision" in hint for hint in tally.hints()) == (allowance == "vanished quotient")


@pytest.mark.parametrize(("others_judged", "named"), [(True, True), (False, False)])
def test_one_position_is_named_only_if_cases_that_judge_the_others_miss_it(others_judged, named):
    space = space_of(kf.target(kf.op(x=kf.Tensor(64))(lambda x: x), name="t", backend="numpy")(lambda x: x))
    reach, case = Reach(space), Case(plain_recipe(space, "float32", {}))
    everything, one = 2**64 - 1, 1 << 40
    for masks in [
        (everything - one, one),
        *[(everything - one, one) if others_judged else (0, everything)] * 5,
    ]:
        reach.add(case, Verdict(Outcome.PASSED, judged={"out": Judged(1, 64, 64, True, (0,), (masks,))}))
    assert reach.blind_stretches() == ({"out": (0, range(40, 41))} if named else {})


SHRUNKEN = """
dot = kf.op(a=kf.Tensor(16, 64, values="normal"), b=kf.Tensor(64, 16, values="normal"))(lambda a, b: a @ b)

for name, matmul, factor in ("right", "float16", 1), ("small", "float16", 0.9995), ("cut", "tf32", 0.9995):
    declare = kf.target(dot, backend="numpy", name=name, precision=kf.Precision(matmul=matmul))
    declare(lambda a, b, factor=factor: a @ b * np.float32(factor))
"""


def test_a_common_factor_is_hinted_at_unless_tf32_explains_it(kernfuzz):
    result = kernfuzz("run", kernfuzz.write(SHRUNKEN), "--cases", 100)
    hinted = [each["name"] for each in result.json["targets"] if "too small as a whole" in str(each["notes"])]
    assert (result.code, hinted) == (0, ["small"]), result.output
