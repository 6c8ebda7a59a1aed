"""One fault gives one finding, two give two, and a known one hides no other."""

import pytest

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


@pytest.mark.parametrize("pair", PAIRS)
def test_two_faults_with_one_symptom_give_two_findings(run, pair):
    assert len(run.target("_".join(pair))["findings"]) == 2, run.output


def test_one_limit_on_the_area_is_one_finding_whatever_shape_it_shrinks_to(run):
    dims = run.finding("area")["dims"]
    assert 48 < dims["rows"] * dims["cols"] <= 2 * 49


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
