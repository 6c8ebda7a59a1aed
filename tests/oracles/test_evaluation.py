import functools
import inspect
import threading

import numpy as np
import pytest

import kernfuzz_oracles as oracles

X = np.array([1, 2, 3], np.float32)


def evaluate(truth, **inputs):
    return oracles.evaluate(truth, inputs or {"x": X}, dtype="float32")


@pytest.mark.parametrize(
    ("truth", "form", "names"),
    [
        (lambda x: x, "array", ["out"]),
        (lambda x: 2.5, "array", ["out"]),
        (lambda x: (x, None, x > 1), "tuple", ["out0", "out2"]),
        (lambda x: {"y": x.sum(), "z": None}, "dict", ["y"]),
    ],
)
def test_outputs_are_named_by_their_form(truth, form, names):
    evaluation = evaluate(truth)
    assert (evaluation.form, list(evaluation.outputs)) == (form, names)
    assert all(type(output.value) is np.ndarray for output in evaluation.outputs.values())


@pytest.mark.parametrize("returned", [None, "text", ((1, 2), 3), {1: 2.0}, np.ones(2, complex)])
def test_a_truth_that_returns_no_arrays_is_a_bad_declaration(returned):
    with pytest.raises(oracles.DeclarationError, match="the truth returned"):
        evaluate(lambda x: returned)


@pytest.mark.parametrize("plain", [False, True])
def test_a_truth_cannot_damage_its_callers_arrays(plain):
    def truth(x, counts, grad_out):
        x += 1
        counts += 1
        grad_out["y"][0] = 5
        return x + counts + grad_out["y"]

    inputs = {"x": np.zeros(1), "counts": np.zeros(1, int), "grad_out": {"y": np.zeros(1)}}
    assert oracles.evaluate(truth, inputs, dtype="float64", plain=plain).outputs["out"].value == 7
    assert (inputs["x"], inputs["counts"], inputs["grad_out"]["y"]) == (0, 0, 0)


def write_into_a_plain_array(x):
    out = np.arange(3) / 2
    out[0] = x[0] / 3
    return out


@pytest.mark.parametrize(
    ("truth", "step", "line"),
    [
        (lambda x: np.linalg.eigvals(np.diag(x)), "np.linalg.eigvals", 0),
        (lambda x: np.nextafter(x, 0), "nextafter", 0),
        (lambda x: np.tanh(x * 1j), "tanh of complex", 0),
        (lambda x: np.sort(x * 1j), "sort of complex", 0),
        (lambda x: x.astype(np.float32).view(np.uint32), "bits", 0),
        (lambda x: x.tobytes(), "tobytes", 0),
        (write_into_a_plain_array, "write into a plain array", 2),
    ],
)
def test_a_step_that_cannot_be_followed_is_named_with_its_line_and_the_way_out(truth, step, line):
    with pytest.raises(oracles.Unfollowable, match=step) as raised:
        evaluate(truth)
    assert f"{__file__}:{inspect.getsourcelines(truth)[1] + line}." in str(raised.value)
    assert "kf.opaque" in str(raised.value)
    assert "kf.Output(rtol=" in str(raised.value)


def test_a_truths_own_exception_is_passed_on_and_its_names_are_restored():
    def truth(x):
        raise KeyError(float(np.zeros(1)[0]))

    before = dict(globals())
    with pytest.raises(KeyError):
        evaluate(truth)
    assert globals() == before


def test_other_threads_and_libraries_get_plain_arrays_while_a_truth_runs():
    made = []

    def truth(x):
        thread = threading.Thread(target=lambda: made.append(np.zeros(2)))
        thread.start()
        thread.join()
        made.extend([np.hamming(3), np.zeros(2, int), np.full(2, True), np.array([1, 2])])
        return x

    evaluate(truth)
    assert [type(array) for array in made] == [np.ndarray] * 5


def test_helpers_in_other_modules_are_followed():
    helpers = type(np)("helpers")
    exec(
        "from numpy import ones\ndef padded(x, n):\n  out = ones(n)\n  out[:3] = x\n  return out",
        vars(helpers),
    )
    by_partial = functools.partial(helpers.padded, n=4)
    for truth in (lambda x: helpers.padded(x, 4), lambda x: by_partial(x)):
        assert evaluate(truth).outputs["out"].value.tolist() == [1, 2, 3, 1]


def test_a_write_does_not_reach_earlier_results_or_copies():
    def truth(x):
        x = x / 3
        x[0] = 5
        negated, copied, whole = -x, x.copy(), x[...] * 1
        x[1:] = x[:2] / 7
        return negated, copied, whole

    for output in evaluate(truth).outputs.values():
        assert abs(output.value).tolist() == [5, 2 / 3, 1]
        assert output.radius[2] > output.radius[1]


@functools.cache
def cached_table(size):
    return np.cos(np.arange(size) / 3)


def test_a_cached_helper_keeps_nothing_of_an_evaluation():
    radii = [
        oracles.evaluate(lambda: cached_table(3), {}, dtype=dtype).outputs["out"].radius[1]
        for dtype in ("bfloat16", "float32")
    ]
    assert radii[0] > 1000 * radii[1]
    assert type(cached_table(3)) is np.ndarray


def test_a_truth_that_goes_through_another_library_is_refused_not_misjudged():
    torch = pytest.importorskip("torch")
    with pytest.raises(oracles.Unfollowable, match="test_evaluation"):
        evaluate(lambda x: torch.from_numpy(x).sum().numpy())
