"""What is generated keeps to the declaration, is hostile, and follows from the seed."""

import hashlib
import itertools

import hypothesis
import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.checks.truth import values_key
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import profile_of
from kernfuzz.generate.sampler import Sampler
from kernfuzz.patterns.indices import INDEX_PATTERNS, OFFSET_PATTERNS, make_indices, make_offsets
from kernfuzz.patterns.layouts import LAYOUTS, STRIDE_ZERO, placement
from kernfuzz.patterns.values import PATTERNS, make_values

ROWS, COLS = kf.Dim("rows", 0, 40), kf.Dim("cols", 8, 512, multiple_of=8)
PICKS, HEADS = kf.Dim("picks", 1, 40), kf.Dim.of("heads", 1, 3, 12)


@kf.op(
    x=kf.Tensor(ROWS, COLS // 2 + 1, low=-3, high=5),
    mask=kf.Tensor(HEADS, dtype="bool"),
    small=kf.Tensor(HEADS, dtype="int8", low=2),
    unique=kf.Indices(2, PICKS, below=ROWS, unique=True, sorted=True, dtype="int32"),
    slots=kf.Indices(PICKS, below=COLS, sentinel=-1),
    offsets=kf.Offsets(HEADS, COLS, min_length=2),
    cols=COLS,
    mode=kf.Choice("a", None, [1, 2]),
    seed=kf.Seed(bits=5),
    doubled=kf.Derived(lambda x: 2 * x),
)
def everything(x, mask, small, unique, slots, offsets):
    return x


@kf.op(x=kf.Tensor(kf.Dim("rows", 1, 256), kf.Dim("cols", 1, 8192)))
def identity(x):
    return x


def target_of(op, **options):
    return kf.target(op, backend="numpy", name="kernel", **options)(op.truth.function)


def cases_of(target, count, seed=0, hypothesis_share=0.0):
    steps = Sampler(profile_of(target), seed, hypothesis_share=hypothesis_share).steps
    return list(itertools.islice((step.call.case for step in steps if step.role == "case"), count))


@pytest.mark.parametrize("hypothesis_share", [0, 1])
def test_every_input_keeps_to_its_declaration(hypothesis_share):
    target = target_of(everything, dtypes=["float32", "bfloat16", "float8_e4m3fn"])
    for case in cases_of(target, 300, hypothesis_share=hypothesis_share):
        got, dims = expand_inputs(target, case), case.recipe.dims
        x, unique, offsets = got["x"].astype(float), got["unique"], got["offsets"]
        assert (got["x"].dtype.name, x.shape) == (case.recipe.dtype, (dims["rows"], got["cols"] // 2 + 1))
        assert ((x >= -3) & (x <= 5)).all()
        assert (got["doubled"].astype(float) == 2 * x).all()
        assert got["cols"] in range(8, 513, 8)
        assert (got["mask"].dtype, len(got["mask"]) in (1, 3, 12)) == (bool, True)
        assert (got["small"].dtype, (got["small"] >= 2).all()) == (np.int8, True)
        assert (unique.dtype, (np.diff(unique) > 0).all()) == (np.int32, True)
        assert 0 <= unique.min() <= unique.max() < dims["rows"]
        assert -1 <= got["slots"].min() <= got["slots"].max() < got["cols"]
        assert (offsets[0], offsets[-1], len(offsets)) == (0, got["cols"], dims["heads"] + 1)
        assert (np.diff(offsets) >= 2).all()
        assert (got["mode"] in ("a", None, [1, 2]), got["seed"] in range(32)) == (True, True)


@pytest.mark.parametrize("seed", range(3))
def test_bounds_and_both_sides_of_each_power_of_two_come_early(seed):
    recipes = [case.recipe for case in cases_of(target_of(identity), 1000, seed)]
    edges = {2**exponent + shift for exponent in range(1, 13) for shift in (-1, 0, 1)} | {8192}
    assert edges <= {recipe.dims["cols"] for recipe in recipes}
    assert np.median([recipe.dims["rows"] * recipe.dims["cols"] for recipe in recipes]) < 4096
    assert {recipe.arrays["x"].pattern for recipe in recipes} >= {"offset", "integers", "ties", "negative"}
    assert {recipe.arrays["x"].layout for recipe in recipes} >= {"transposed", "sliced", "broadcast"}


def test_a_tail_of_one_dim_meets_every_tiny_size_of_another():
    met = {tuple(case.recipe.dims.values()) for case in cases_of(target_of(identity), 5000)}
    assert set(itertools.product(range(1, 9), (2**exponent + 1 for exponent in range(4, 13)))) <= met


def test_late_in_a_run_more_layouts_share_a_truth_unless_the_kernel_is_interpreted():
    def shared(interpreted):
        target = target_of(identity)
        sampler = Sampler(profile_of(target), 0, hypothesis_share=0)
        sampler.interpreted = interpreted
        cases = (step.call.case for step in sampler.steps if step.role == "case")
        keys = [values_key(target, case) for case in itertools.islice(cases, 3000, 4000)]
        return np.mean([first == second for first, second in itertools.pairwise(keys)])

    assert shared(interpreted=True) < 0.3 < shared(interpreted=False)


def test_the_numbers_in_an_imported_module_change_no_case(tmp_path, monkeypatch):
    def recipes():
        return [case.recipe for case in cases_of(target_of(identity), 100, 7, 1.0)]

    before = recipes()
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {list(range(100, 3000, 7))}")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("many_numbers")
    assert recipes() == before


def test_one_seed_gives_the_same_cases_and_another_gives_others():
    first, again, other = (
        [case.recipe for case in cases_of(target_of(identity), 200, seed, 0.2)] for seed in (7, 7, 8)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "banned"),
    [
        ({"contiguous": True}, set(LAYOUTS) - {"dense", "unaligned"}),
        ({"mutates": ["x"]}, set(STRIDE_ZERO)),
        ({"inputs": {"x": kf.Input(aligned=True)}}, {"unaligned", "sliced"}),
    ],
)
def test_a_kernel_gets_only_the_layouts_that_it_takes(options, banned):
    layouts = {case.recipe.arrays["x"].layout for case in cases_of(target_of(identity, **options), 400)}
    assert len(layouts) > 1
    assert not layouts & banned


@pytest.mark.parametrize("nonfinite", [False, True])
def test_nan_and_infinity_come_only_when_asked_for(nonfinite):
    target = target_of(identity, nonfinite=nonfinite, dtypes=["float16"], max_elements=64)
    finite = all(np.isfinite(expand_inputs(target, case)["x"]).all() for case in cases_of(target, 400))
    assert finite != nonfinite


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in STRIDE_ZERO])
def test_no_two_elements_share_an_address(layout):
    for shape in [(), (5,), (3, 1), (2, 3, 4), (2, 3, 1, 5)]:
        where = placement(layout, shape)
        addresses = {where.offset + np.dot(index, where.strides) for index in np.ndindex(shape)}
        assert len(addresses) == np.prod(shape)
        assert max(addresses) == where.span(shape) - 1


def test_recipes_of_version_1_expand_to_the_bytes_that_they_always_did():
    """A large saved input is only its recipe. This digest never changes: a new pattern gets its own."""
    values = """zeros ones counts integers normal uniform constant positive negative ties sparse ascending
        descending offset cancelling outlier_first outlier_last outliers row_scales mixed_scales subnormal
        swing giants"""
    indices = "identity first last equal unique near_pair far_pair random sorted reversed runs skewed ends"
    offsets = "even all_first all_last random with_empty near_tiles"
    assert set(values.split()) <= set(PATTERNS)
    assert set(indices.split()) <= set(INDEX_PATTERNS)
    assert set(offsets.split()) <= set(OFFSET_PATTERNS)
    digest = hashlib.sha256()
    for seed in range(4):
        for pattern, dtype in itertools.product(values.split(), ("float64", "bfloat16", "int32")):
            special = "mixed" if seed == 3 and dtype != "int32" else "none"
            digest.update(make_values((5, 37), dtype, pattern, seed, 2.0**seed, special).tobytes())
        for pattern in indices.split():
            options = {
                "unique": False,
                "ascending": False,
                "sentinel": -1,
                "special": ("none", "some")[seed % 2],
            }
            digest.update(make_indices((3, 50), 20 + 100 * seed, pattern, seed, **options).tobytes())
        for pattern in offsets.split():
            digest.update(make_offsets(9, 300, seed, pattern, seed).tobytes())
    assert digest.hexdigest()[:16] == "85b66e6ea77b8c87"


def test_the_strategy_serves_a_users_own_test_and_shrinks():
    settings = hypothesis.settings(database=None, derandomize=True, max_examples=200)
    strategy = kf.cases(target_of(identity, max_elements=512))
    found = hypothesis.find(strategy, lambda inputs: inputs["x"].shape[1] > 1, settings=settings)
    assert (found["x"].dtype, found["x"].shape[0]) == (np.float32, 1)
    assert found["x"].shape[1] <= 8


@pytest.mark.parametrize("seed", range(5))
def test_a_compiled_target_meets_every_dtype_in_its_first_shapes(seed):
    dtypes, op = (
        ["float32", "bfloat16", "float16"],
        kf.op(x=kf.Tensor(kf.Dim("n", 1, 999), kf.Dim("m", 1, 99)))(lambda x: x),
    )
    profile = profile_of(kf.target(op, name="copy", backend="jax", dtypes=dtypes)(lambda x: x))
    cases = (step.call.case for step in Sampler(profile, seed, hypothesis_share=0).steps)
    heads = itertools.groupby(cases, lambda case: case.recipe.dims)
    assert [next(group).recipe.dtype for _, group in itertools.islice(heads, 3)] == dtypes


def test_the_heaviest_cases_wait_until_a_short_run_has_met_others():
    op = kf.op(x=kf.Tensor(kf.Dim("rows", 1, 4096), kf.Dim("cols", 1, 4096)))(lambda x: x)
    target = kf.target(op, name="copy", backend="numpy")(lambda x: x)
    runs = [
        [np.prod([*case.recipe.dims.values()]) for case in cases_of(target, 80, seed)] for seed in range(8)
    ]
    assert max(max(sizes[:16]) for sizes in runs) <= 2**16 < max(map(max, runs))


@pytest.mark.parametrize(
    ("options", "listed"),
    [({}, True), ({"precision": kf.Precision(compute="float32")}, False), ({"dtypes": ["float32"]}, False)],
)
def test_a_float32_state_beside_16_bits_is_listed_as_loosely_judged(options, listed):
    op = kf.op(mean=kf.Tensor(4, dtype="float32"), x=kf.Tensor(4))(lambda mean, x: {"mean": mean + x})
    options = {"name": "update", "backend": "numpy", "dtypes": ["bfloat16"], "mutates": ["mean"]} | options
    gaps = profile_of(kf.target(op, **options)(lambda mean, x: None)).gaps
    assert [gap.partition(":")[0] for gap in gaps] == ["the float32 digits of mean"] * listed
