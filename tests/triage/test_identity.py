"""One fault gives one finding, two give two, and a known one hides no other."""

import pytest

from kernfuzz.triage.capture import portable

KERNELS = """
ROWS, COLS = kf.Dim("rows", 1, 64), kf.Dim("cols", 1, 1024)

@kf.op(x=kf.Tensor(ROWS, COLS), flip=kf.Choice(False, True))
def shifted(x, flip):
    return x + (-1 if flip else 1)

FAULTS = {
    "tail": lambda x, flip: x.shape[1] > 128 and x.shape[1] % 128 == 1,
    "tiles": lambda x, flip: x.shape[1] % 256 == 0,
    "tall": lambda x, flip: x.shape[0] > 32,
    "second_row": lambda x, flip: x.shape[0] > 1,
    "strides": lambda x, flip: x.shape[1] > 1 and x.strides[1] != x.itemsize,
    "option": lambda x, flip: flip,
    "huge": lambda x, flip: np.abs(x).max() > 1e20,
    "area": lambda x, flip: x.size > 48,
}

def planted(name, *faults):
    @kf.target(shifted, backend="numpy", name=name)
    def kernel(x, flip):
        y = x + np.float32(-1 if flip else 1)
        return -y - 7 if any(FAULTS[fault](x, flip) for fault in faults) else y
"""
# Each is one fault, though what it needs of one dim depends on another, or on luck.
SINGLES = """
@kf.target(shifted, backend="numpy", contiguous=True)
def wide_only(x, flip):
    return x + np.float32(-1 if flip else 1) + (x.shape[1] > 2 * x.shape[0]) * np.float32(9)

@kf.target(shifted, backend="numpy", contiguous=True)
def odd_tile_count(x, flip):
    wrong = -(-x.shape[0] // 8) % 2 == 1 and x.shape[1] > 128
    return x + np.float32(-1 if flip else 1) + wrong * np.float32(9)

@kf.target(shifted, backend="numpy", contiguous=True)
def padded_to_a_power(x, flip):
    return x + np.float32(-1 if flip else 1) + (x.shape[1].bit_count() > 1) * np.float32(9)

@kf.op(x=kf.Tensor(kf.Dim("cols", 1, 4096)))
def total(x):
    return x.sum()

@kf.target(total, backend="numpy", dtypes=["float16"])
def half_accumulator(x):
    return x.cumsum(dtype=np.float16)[-1]

@kf.op(x=kf.Tensor(kf.Dim("rows", 64, 256), kf.Dim("cols", 1, 256)))
def copied(x):
    return x.copy()

@kf.target(copied, backend="numpy", inputs={"x": kf.Input(layouts=["dense", "broadcast"])})
def reads_far_outside(x):
    return np.lib.stride_tricks.as_strided(x, x.shape, (x.shape[1] * 4, 4)).copy()
"""
PAIRS = [
    ("tail", "tiles"),
    ("tail", "tall"),
    ("second_row", "tail"),
    ("strides", "tail"),
    ("option", "huge"),
    ("tall", "huge"),
]


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    lines = [f"planted('{first}_{second}', '{first}', '{second}')" for first, second in PAIRS]
    source = KERNELS + "\n".join([*lines, "planted('area', 'area')"])
    return shared_kernfuzz("run", shared_kernfuzz.write(source), "--cases", 500)


@pytest.fixture(scope="module")
def singles(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS + SINGLES, "singles.py"), "--cases", 120)


@pytest.mark.parametrize("pair", PAIRS)
def test_two_faults_with_one_symptom_give_two_findings(run, pair):
    assert len(run.target("_".join(pair))["findings"]) == 2, run.output


def test_one_limit_on_the_area_is_one_finding_whatever_shape_it_shrinks_to(run):
    dims = run.finding("area")["dims"]
    assert 48 < dims["rows"] * dims["cols"] <= 2 * 49


@pytest.mark.parametrize(
    ("name", "dims"),
    [
        ("padded_to_a_power", {"rows": 1, "cols": 3}),
        ("wide_only", {"rows": 1, "cols": 3}),
        ("odd_tile_count", {"rows": 1, "cols": 129}),
    ],
)
def test_a_fault_with_no_simple_rule_is_still_one_finding(singles, name, dims):
    assert singles.finding(name)["dims"] == dims


def test_a_limit_that_moves_with_another_dim_is_not_given_as_a_need(singles):
    assert singles.finding("wide_only")["only_with"] == ["cols at least 3"]


def test_a_rounding_fault_shrinks_past_the_values_that_first_showed_it(singles):
    assert singles.finding("half_accumulator")["dims"]["cols"] <= 6  # three terms can show it


def test_a_read_beyond_the_guard_band_is_not_taken_for_stale_state(singles):
    finding = singles.target("reads_far_outside")["findings"][0]
    assert (finding["kind"], finding["dims"]) == ("out-of-bounds", {"rows": 64, "cols": 1})


def test_a_known_finding_neither_fails_a_run_nor_hides_another(kernfuzz):
    names = ["_".join(pair) for pair in PAIRS]
    alone = KERNELS + "\n".join(f"planted('{'_'.join(pair)}', '{pair[0]}')" for pair in PAIRS)
    first = kernfuzz("run", kernfuzz.write(alone), "--cases", 300, "--max-findings", 1)
    for name in names:
        assert kernfuzz("corpus", "known", first.finding(name)["id"], "--reason", "upstream").code == 0
    before = kernfuzz.files("corpus")

    again = kernfuzz("run", "kernels.py", "--cases", 200, "--seed", 2)
    assert again.code == 0, again.output
    assert all(again.target(name)["known"] for name in names)
    assert kernfuzz.files("corpus") == before

    both = KERNELS + "\n".join(f"planted('{'_'.join(pair)}', *{pair})" for pair in PAIRS)
    last = kernfuzz("run", kernfuzz.write(both), "--cases", 500, "--seed", 2, "--max-findings", 1)
    assert [len(last.target(name)["findings"]) for name in names] == [1] * len(names), last.output


def test_a_second_run_reports_the_saved_finding_and_saves_no_twin(kernfuzz):
    kernfuzz.write(KERNELS + "planted('tail', 'tail')")
    ids = [kernfuzz("run", "kernels.py", "--cases", 150, "--seed", s).finding("tail")["id"] for s in (1, 2)]
    assert ids[0] == ids[1]
    assert len(list((kernfuzz.path / "corpus" / "tail").iterdir())) == 1


@pytest.mark.parametrize("folder", ["/opt/env", ".venv", "../env"])
def test_a_saved_log_names_a_librarys_file_as_it_is_imported(folder):
    file = f"{folder}/lib/python3.11/site-packages/fast/norm.py"
    assert portable(f"{file}:3 in run (at {file}:9)") == "fast/norm.py:3 in run (at fast/norm.py:9)"


def test_one_line_that_raises_alike_is_one_finding_and_two_lines_are_two(kernfuzz):
    file = kernfuzz.write("""
        same = kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)), flip=kf.Choice(False, True))(lambda x: x.copy())

        @kf.target(same, backend="numpy", contiguous=True)
        def one_line(x, flip):
            assert not (len(x) == 1 and flip or len(x) % 8 == 0 and not flip)
            return x.copy()

        @kf.target(same, backend="numpy", contiguous=True)
        def two_lines(x, flip):
            assert not (len(x) == 1 and flip)
            assert not (len(x) % 8 == 0 and not flip)
            return x.copy()
    """)
    run = kernfuzz("run", file, "--cases", 300)
    assert [len(run.target(name)["findings"]) for name in ("one_line", "two_lines")] == [1, 2]
