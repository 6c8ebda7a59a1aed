"""What a finding or a pass tells its reader, where a wrong word would mislead."""

import re

import pytest

from kernfuzz.corpus.store import Corpus

KERNELS = """
N, M = kf.Dim("n", 1, 200), kf.Dim("m", 1, 16)
WIDE = kf.Precision(compute="float32")

def target(op, name, kernel, **options):
    kf.target(op, backend="numpy", name=name, **options)(kernel)

@kf.op(x=kf.Tensor(N, low=-4, high=4))
def third(x):
    return x / 3

target(third, "in_half", lambda x: (x / 3).astype(np.float16).astype(x.dtype))
target(third, "slightly_off", lambda x: x / np.float32(3.000005))
target(third, "wrong_constant", lambda x: x / np.float32(3.01))
target(third, "off_when_long", lambda x: x / np.float32(3.001 if len(x) > 64 else 3))
target(third, "off_at_one", lambda x: x / 3 + np.float32(1e-4) * (x == 1))

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 8)), m=M)
def scaled(x, m):
    return x * m

target(scaled, "related", lambda x, m: x * m + (m == 2 * len(x)))
target(scaled, "square", lambda x, m: x * m + (m == len(x) == 3))

@kf.op(x=kf.Tensor(N))
def branching(x):
    return x if x[0] / 3 * 3 >= x[0] else x + 0

target(branching, "doubted", lambda x: x.copy())

@kf.op(x=kf.Tensor(N), y=kf.Tensor(N))
def residual(x, y):
    return {"sum": x + y, "quarter": (x + y) / 4}

same = kf.op(x=kf.Tensor(1))(lambda x: x.copy())
target(same, "at_the_top", lambda x: np.where(abs(x) > 65000, 0, x), dtypes=["float16"])

target(same, "nan_in_half", lambda x: x * np.float16(np.nan), dtypes=["float16"])

blend = kf.op(x=kf.Tensor(N), y=kf.Tensor(N))(lambda x, y: 0.75 * x + 0.25 * y)
ENDS = [kf.Example(inputs={"x": [3e38], "y": [-3e38]})]
target(blend, "lerp", lambda x, y: x + (y - x) / 4)
target(blend, "lerp_asked", lambda x, y: x + (y - x) / 4, examples=ENDS)
target(blend, "nan_when_large", lambda x, y: np.where(abs(x) > 1e30, np.nan, x + (y - x) / 4))
target(blend, "zero_at_the_end", lambda x, y: np.where(abs(x) > 1e38, 0, 0.75 * x + 0.25 * y))

wide = kf.op(x=kf.Tensor(40))(lambda x: x.copy())
target(wide, "when_spread", lambda x: x + (x.min() < -200 < 200 < x.max()))

target(wide, "when_level", lambda x: x + (x == 1).all())

CALLS = []

def short_of_memory(x):
    CALLS.append(1)
    if len(CALLS) % 7 == 0:
        raise MemoryError
    return x + 1

target(same, "steady", short_of_memory)

EXAMPLES = [kf.Example(inputs={"x": [60000.0], "y": [60000.0]})]
target(residual, "from_stored", lambda x, y: {"sum": x + y, "quarter": (x + y) / 4},
       dtypes=["float16"], examples=EXAMPLES)
target(kf.op(**residual.inputs)(lambda x, y: (x + y) / 4), "hidden_sum", lambda x, y: (x + y) / 4,
       dtypes=["float16"], examples=EXAMPLES)
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 1500, "--max-findings", 1)


def shown(run, name):
    return run.output.partition(run.finding(name)["id"])[2].partition("replay:")[0]


@pytest.mark.parametrize("name", ["in_half", "slightly_off", "wrong_constant", "off_when_long", "off_at_one"])
def test_a_looser_precision_is_offered_only_for_what_looks_like_its_rounding(run, name):
    assert ("add precision=" in shown(run, name)) == (name == "in_half")


def test_the_values_that_a_small_failure_needs_are_shown(run):
    assert "x = [1.0]" in shown(run, "off_at_one")
    assert "scale" not in run.finding("off_at_one")["does_not_need"]
    assert "x = " not in shown(run, "related")


def test_the_range_of_a_larger_input_is_shown_only_where_its_values_matter(run):
    low, high = map(float, re.findall(r"x from (\S+) to (\S+)", shown(run, "when_spread"))[0])
    assert low <= -200 and high >= 200
    assert "x all 1\n" in shown(run, "when_level")
    assert "x from " not in shown(run, "off_when_long")


def test_shrinking_keeps_values_within_their_declaration(run, shared_kernfuzz):
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    top = corpus.load(corpus.find(run.finding("at_the_top")["id"])).victim.case.literals
    assert 65000 < abs(top["x"]) <= 65504


def test_a_run_that_lacked_memory_does_not_make_a_failure_flaky(run):
    finding = run.finding("steady")
    assert (finding["kind"], finding["failures"]) == ("mismatch", finding["runs"])


def test_sizes_that_fail_in_proportion_are_not_given_as_the_only_ones(run):
    related = run.finding("related")
    assert not related["needs"] and not any("=" in need for need in related["only_with"])
    assert run.finding("square")["needs"] == ["n = 3", "m = 3"]


def test_a_dim_that_no_shape_shows_is_named_though_an_axis_has_its_size(run):
    assert "m=3" in shown(run, "square")


def test_the_line_that_leaves_cases_unjudged_is_named(run):
    assert "went unjudged: at kernels.py:29 the truth branches" in run.target("doubted")["notes"][0]
    assert run.target("from_stored")["notes"] == []


def test_a_rearranged_formula_may_overflow_only_on_drawn_values_at_the_end_of_the_range(run):
    assert run.target("lerp")["status"] == "passed"
    kinds = [run.finding(name)["kind"] for name in ("lerp_asked", "nan_when_large", "zero_at_the_end")]
    assert kinds == ["nonfinite", "nonfinite", "mismatch"]


def test_an_output_may_come_from_another_that_overflowed_but_not_from_a_hidden_sum(run):
    assert run.target("from_stored")["status"] == "passed"
    assert run.finding("hidden_sum")["kind"] == "nonfinite"


def test_an_overflow_is_put_down_to_the_range_of_float16_only_where_a_step_of_the_truth_leaves_it(run):
    blamed = ["beyond float16's range" in shown(run, name) for name in ("hidden_sum", "nan_in_half")]
    assert blamed == [True, False]
    assert "x = [" in shown(run, "nan_in_half")
