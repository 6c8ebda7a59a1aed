"""A `needs` line holds on fresh cases, both ways."""

import pytest

KERNELS = """
import os
ROWS, COLS = kf.Dim("rows", 1, 64), kf.Dim("cols", 1, 4096)

@kf.op(x=kf.Tensor(ROWS, COLS), mode=kf.Choice("a", "b", "c"))
def double(x, mode):
    return x * 2

def planted(name, fault, **options):
    @kf.target(double, backend="numpy", name=name, max_elements=2**14, **options)
    def kernel(x, mode):
        return x * (3 if fault(x, *x.shape, mode) else 2)

planted("in_a_range", lambda x, rows, cols, mode: os.abort() if cols > 1000 else cols > 10, dims={"rows": 1})
planted("far_end", lambda x, rows, cols, mode: 10 < cols <= 3000)
planted("no_power", lambda x, rows, cols, mode: cols.bit_count() > 1)
planted("no_multiple", lambda x, rows, cols, mode: cols > 4 and cols % 4)
planted("half_tail", lambda x, rows, cols, mode: cols % 128 > 64)
planted("small_tail", lambda x, rows, cols, mode: cols > 256 and 0 < cols % 256 <= 8)
planted("powers", lambda x, rows, cols, mode: cols >= 64 and cols.bit_count() == 1)
planted("two_ranges", lambda x, rows, cols, mode: 10 <= cols <= 20 or 600 <= cols <= 660)
planted("area", lambda x, rows, cols, mode: rows * cols > 5000)
planted("wide", lambda x, rows, cols, mode: cols > 2 * rows)
planted("square", lambda x, rows, cols, mode: rows == cols > 5)
planted("two_modes", lambda x, rows, cols, mode: mode == "b" or (mode == "c" and cols > 1))
planted("strided", lambda x, rows, cols, mode: not x.flags.c_contiguous)

planted("unless_whole_tiles", lambda x, rows, cols, mode: rows * cols % 4096)

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 32)), before=kf.Choice(*range(4)), after=kf.Choice(*range(4)))
def padded(x, before, after):
    return x * 2

@kf.target(padded, backend="numpy")
def pads_fill_it(x, before, after):
    return x * (3 if len(x) == before + after + 4 and after > 1 else 2)

LAST = [None]

@kf.target(double, backend="numpy", dims={"rows": 1, "cols": kf.Dim("cols", 1, 12)}, contiguous=True)
def after_twice_the_width(x, mode):
    stale, LAST[0] = LAST[0] == 2 * x.shape[1] > 2, x.shape[1]
    return x * (3 if stale else 2)
"""
# What is stated, and what is given as not enough.
NEEDS = {
    "far_end": (["cols from 11 to 3000"], []),
    "no_power": (["cols not a power of two"], []),
    "no_multiple": (["cols not a multiple of 4 (from 5)"], []),
    "half_tail": (["cols 65 to 127 past a multiple of 128"], []),
    "small_tail": (["cols 1 to 8 past a multiple of 256 (from 257)"], []),
    "powers": (["cols a power of two (from 64)"], []),
    "wide": ([], ["cols at least 3"]),
    "strided": (["x not contiguous"], []),
    "after_twice_the_width": (["cols from 2 to 6", "an earlier call"], []),
}


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 200, "--seed", 3)


@pytest.mark.parametrize("name", NEEDS)
def test_what_is_printed_is_the_planted_trigger(run, name):
    finding = run.finding(name)
    assert (finding["needs"], finding["only_with"]) == NEEDS[name]


def test_a_range_ends_where_it_does_and_so_is_one_finding(run):
    findings = {each["kind"]: each["needs"] for each in run.target("in_a_range")["findings"]}
    assert findings == {"mismatch": ["cols from 11 to 1000"], "crash": ["cols at least 1001"]}
    assert len(run.target("in_a_range")["findings"]) == 2


@pytest.mark.parametrize("name", ["area", "square"])
def test_a_relation_between_dims_is_not_given_as_a_bound_on_each(run, name):
    finding = run.finding(name)
    true = {"rows at least 6", "cols at least 6"} if name == "square" else {"rows at least 2"}
    assert not finding["needs"] and set(finding["only_with"]) <= true
    assert "size" not in finding["does_not_need"]


def test_an_option_that_fails_only_at_other_sizes_is_not_ruled_out(run):
    findings = run.target("two_modes")["findings"]
    assert findings
    for finding in findings:
        said = " ".join(finding["needs"] + finding["only_with"])
        assert "'b'" in said and "'c'" in said and "cols" not in said


def test_sizes_and_options_in_a_relation_are_not_given_one_by_one(run):
    for finding in run.target("pads_fill_it")["findings"] or pytest.fail(run.output):
        assert not finding["needs"] and set(finding["only_with"]) <= {"n at least 6", "after = 2 or 3"}


def test_needs_that_whole_tiles_escape_are_not_called_enough(run):
    assert not run.finding("unless_whole_tiles")["needs"]


def test_a_range_is_not_stated_where_another_fails_too(run):
    assert run.target("two_ranges")["findings"]
    assert not any(finding["needs"] for finding in run.target("two_ranges")["findings"])


def test_needs_that_are_not_enough_are_tried_on_hostile_values_too(kernfuzz):
    file = kernfuzz.write("""
        @kf.op(x=kf.Tensor(kf.Dim("rows", 1, 64), kf.Dim("cols", 1, 64)), mode=kf.Choice("a", "b"))
        def double(x, mode):
            return x * 2

        @kf.target(double, backend="numpy")
        def kernel(x, mode):
            return x * (3 if x.shape[1] > 2 * len(x) and (mode == "a" or abs(x).max() > 100) else 2)
    """)
    finding = kernfuzz("run", file, "--cases", 100, "--max-findings", 1).finding("kernel")
    assert (finding["options"], finding["only_with"]) == ({"mode": "a"}, ["cols at least 3"])


def test_duplicates_are_no_need_where_only_indices_in_their_own_order_pass(kernfuzz):
    file = kernfuzz.write("""
        @kf.op(keys=kf.Indices(kf.Dim("count", 2, 16), below=kf.Dim("bins", 1, 16)))
        def same(keys):
            return keys

        @kf.target(same, backend="numpy", dtypes=["float32"], contiguous=True)
        def kernel(keys):
            return np.arange(len(keys))
    """)
    finding = kernfuzz("run", file, "--cases", 20, "--max-findings", 1).finding("kernel")
    assert finding["dims"] == {"count": 2, "bins": 1} and finding["needs"] == finding["only_with"] == []
