"""A harmless fault that is in every case, and is marked known, must not hide wrong results."""

import json

import pytest

COMMON = """
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 60), low=1, high=4))
def twice(x):
    return 2 * x
"""
STRAY = """
import torch, triton, triton.language as tl

@triton.jit
def scale(x, out, n):
    lanes = tl.arange(0, 64)
    tl.store(out + lanes, tl.load(x + lanes) * FACTOR, lanes < n)
    EXTRA

@kf.target(twice, backend="torch", dtypes=["float32"], contiguous=True)
def kernel(x):
    out = torch.empty_like(x)
    scale[(2,)](x, out, len(x))
    return out
"""
SCRIBBLING = """
@kf.target(twice, backend="numpy", dtypes=["float32"], contiguous=True)
def kernel(x):
    x *= FACTOR
    return x.copy()
"""
RACE = "tl.store(out, 2 * tl.load(x) + tl.program_id(0))"


def source(kernel, factor=2, extra="pass"):
    return COMMON + kernel.replace("FACTOR", str(factor)).replace("EXTRA", extra)


def mark_known(kernfuzz, text):
    run = kernfuzz("run", kernfuzz.write(text), "--cases", 20)
    assert kernfuzz("corpus", "known", run.finding("kernel")["id"], "--reason", "harmless").code == 0
    return run.finding("kernel")["kind"]


@pytest.mark.parametrize(("kernel", "kind"), [(STRAY, "out-of-bounds"), (SCRIBBLING, "input-mutated")])
def test_wrong_results_show_behind_a_harmless_fault(kernfuzz, kernel, kind):
    pytest.importorskip("triton")
    assert mark_known(kernfuzz, source(kernel)) == kind
    right = kernfuzz.write(source(kernel))
    run = kernfuzz("run", right, "--cases", 20)
    assert (run.code, kernfuzz("replay", right).code) == (0, 0)
    assert "may be wrong" not in run.output

    wrong = kernfuzz.write(source(kernel, factor=5))
    replay = kernfuzz("replay", wrong)
    assert replay.code == 1 and "now fails differently, as mismatch" in replay.output
    run = kernfuzz("run", wrong, "--cases", 20)
    assert (run.code, run.finding("kernel")["kind"], run.finding("kernel")["dims"]) == (
        1,
        "mismatch",
        {"n": 1},
    )
    assert "behind a known fault" in run.output
    assert kernfuzz("replay", kernfuzz.write(source(kernel))).code == 0


def test_a_fault_that_was_known_with_wrong_results_covers_them_and_says_so(kernfuzz):
    mark_known(kernfuzz, source(SCRIBBLING, factor=5))
    path = kernfuzz.write(source(SCRIBBLING, factor=5))
    run = kernfuzz("run", path, "--cases", 20)
    assert (run.code, kernfuzz("replay", path).code) == (0, 0)
    assert "whose results may be wrong): harmless" in run.output


def test_repeats_are_still_compared_behind_a_known_fault(kernfuzz):
    steady = source(SCRIBBLING).replace("contiguous=True", "contiguous=True, deterministic=True")
    mark_known(kernfuzz, steady)
    unsteady = steady.replace("x.copy()", "np.where(np.random.rand(len(x)) < 0.5, x, np.nextafter(x, 0))")
    run = kernfuzz("run", kernfuzz.write(unsteady), "--cases", 200, "--seed", 1, "--max-findings", 1)
    assert run.finding("kernel")["kind"] == "nondeterministic" and "differs between identical" in run.output


def test_a_second_fault_is_reported_once_the_first_is_known(kernfuzz):
    pytest.importorskip("triton")
    assert mark_known(kernfuzz, source(STRAY, extra=RACE)) == "out-of-bounds"
    path = kernfuzz.write(source(STRAY, extra=RACE))
    assert kernfuzz("replay", path).code == 0
    run = kernfuzz("run", path, "--cases", 20)
    assert (run.code, run.finding("kernel")["kind"]) == (1, "race")


def test_a_known_race_from_a_gpu_is_known_in_the_simulator(kernfuzz):
    pytest.importorskip("triton")
    masked = STRAY.replace("x + lanes)", "x + lanes, lanes < n)")
    assert mark_known(kernfuzz, source(masked, extra=RACE)) == "race"
    (saved,) = kernfuzz.path.glob("corpus/*/*/*.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"symptom": "values", "where": "cuda"}))
    replay = kernfuzz("replay", "kernels.py")
    assert replay.code == 0 and "1 known" in replay.output, replay.output


OUTPUTS = """
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 60), low=1, high=4))
def both(x):
    return {"y": 2 * x, "z": 3 * x}

@kf.target(both, backend="numpy", dtypes=["float32"], contiguous=True, grads=["x"])
def kernel(x):
    return {"y": np.float32(2.001) * x, "z": 3 * x * (len(x) < FIRST_WRONG)}

@kernel.backward
def backward(grad_out):
    return {"x": FACTOR * grad_out["y"] + 3 * grad_out["z"]}
"""


def outputs(first_wrong=99, factor=2):
    return OUTPUTS.replace("FIRST_WRONG", str(first_wrong)).replace("FACTOR", str(factor))


def test_a_check_that_a_known_output_fails_does_not_cover_the_gradients(kernfuzz):
    check = "\nkernel.check(lambda result, x: result['y'] == 2 * x)"
    mark_known(kernfuzz, outputs() + check)
    run = kernfuzz("run", kernfuzz.write(outputs(factor=5) + check), "--cases", 20)
    assert run.finding("kernel")["kind"] == "gradient"


@pytest.mark.parametrize(
    ("change", "words", "replayed"),
    [({"first_wrong": 1}, "z[0] = 0", 1), ({"first_wrong": 9}, "z[", 0), ({"factor": 5}, "grad_x[0]", 0)],
)
def test_one_known_wrong_output_hides_no_other(kernfuzz, change, words, replayed):
    mark_known(kernfuzz, outputs())
    assert kernfuzz("run", "kernels.py", "--cases", 20).code == 0
    wrong = kernfuzz.write(outputs(**change))
    assert kernfuzz("replay", wrong).code == replayed
    run = kernfuzz("run", wrong, "--cases", 20)
    assert run.code == 1 and run.finding("kernel")["message"].startswith(words), run.output
    assert run.finding("kernel")["dims"] == {"n": change.get("first_wrong", 1)}
    assert kernfuzz("replay", kernfuzz.write(outputs())).code == 0


def test_two_known_outputs_and_a_gradient_that_was_wrong_from_the_start(kernfuzz):
    mark_known(kernfuzz, outputs(factor=5))
    mark_known(kernfuzz, outputs(first_wrong=1, factor=5))
    run = kernfuzz("run", "kernels.py", "--cases", 40)
    assert (run.code, kernfuzz("replay", "kernels.py").code) == (0, 0), run.output
    assert "whose gradients may be wrong): harmless" in run.output


SEGMENTS = """
N = kf.Dim("n", 1, 60)

@kf.op(x=kf.Tensor(N), bounds=kf.Offsets(kf.Dim("segments", 1, 8), N))
def sums(x, bounds):
    return np.stack([x[a:b].sum() for a, b in zip(bounds, bounds[1:])])

@kf.target(sums, backend="numpy", contiguous=True)
def kernel(x, bounds):
    out = np.float32([x[a:b].sum() if b > a else 1 for a, b in zip(bounds, bounds[1:])])
    out[1:] *= SIGN
    return out
"""


def test_a_known_fault_of_particular_values_does_not_answer_for_cases_that_it_spared(kernfuzz):
    def outcomes(sign):
        path = kernfuzz.write(SEGMENTS.replace("SIGN", str(sign)))
        return kernfuzz("replay", path), kernfuzz("run", path, "--cases", 10, "--max-findings", 1)

    known = kernfuzz("run", kernfuzz.write(SEGMENTS.replace("SIGN", "1")), "--cases", 10).finding("kernel")
    assert known["needs"] == ["segments at least 2", "an empty segment in bounds"]
    kernfuzz("corpus", "known", known["id"], "--reason", "later")
    assert [each.code for each in outcomes(1)] == [0, 0]
    other_inputs = SEGMENTS.replace("Tensor(N)", "Tensor(N, scale=100)").replace("SIGN", "abs(x).max() < 20")
    flaky = "import itertools\nS = itertools.cycle([-1, 1, 1])" + SEGMENTS.replace("SIGN", "next(S)")
    for source in (other_inputs, flaky):
        assert kernfuzz("replay", kernfuzz.write(source)).json["cases"][0]["status"] == "known"
    replay, run = outcomes(-1)
    for each in (replay, run):
        assert (
            each.code == 1 and f"a case that passed beside the known {known['id']} now fails" in each.output
        )
    first, *rest = run.target("kernel")["findings"]
    for accepted, status in (([first], "failed"), (rest, "known")):
        for finding in accepted:
            kernfuzz("corpus", "known", finding["id"], "--reason", "it has spread")
        cases = kernfuzz("replay", "kernels.py").json["cases"]
        assert next(case["status"] for case in cases if case["id"] == known["id"]) == status
