"""Scatters: legal reordering is a note; a lost update or a mixed row is a finding."""

import pytest

KERNELS = """
import random

ROWS, N, WIDTH = kf.Dim("rows", 1, 16), kf.Dim("n", 1, 64), kf.Dim("width", 1, 8)
INPUTS = dict(table=kf.Tensor(ROWS, WIDTH), rows=kf.Indices(N, below=ROWS), updates=kf.Tensor(N, WIDTH))

@kf.op(**INPUTS)
def add(table, rows, updates):
    np.add.at(table, rows, updates)
    return table

@kf.op(**INPUTS)
def overwrite(table, rows, updates):
    return kf.any_winner(table, rows, updates)

def summing(name, order):
    @kf.target(add, backend="numpy", name=name)
    def kernel(table, rows, updates):
        out, kept = table.copy(), order(rows)
        np.add.at(out, rows[kept], updates[kept])
        return out

def collides(rows):
    return rows[-1] in rows[:-1]

summing("reordered", lambda rows: np.random.permutation(len(rows)))
summing("lost", lambda rows: np.arange(len(rows) - collides(rows)))
summing("doubled", lambda rows: np.r_[: len(rows), [len(rows) - 1] * collides(rows)].astype(int))
summing("racing", lambda rows: np.arange(len(rows) - (collides(rows) and random.random() < 0.3)))

@kf.target(overwrite, backend="numpy")
def any_order(table, rows, updates):
    out, order = table.copy(), np.random.permutation(len(rows))
    out[rows[order]] = updates[order]
    return out

@kf.target(overwrite, backend="numpy")
def torn(table, rows, updates):
    out = table.copy()
    for column in range(out.shape[1]):
        order = np.random.permutation(len(rows))
        out[rows[order], column] = updates[order, column]
    return out

@kf.op(**INPUTS)
def judged_alone(table, rows, updates):
    return kf.unspecified(updates.sum() * 0 + 1, where=len(rows) != 1)

@kf.target(judged_alone, backend="numpy")
def no_scatter(table, rows, updates):
    return np.float32(2)
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 200, "--max-findings", 1)


def test_a_sum_in_any_order_is_a_note(run):
    assert run.target("reordered")["status"] == "passed"
    assert "legal reordering" in run.target("reordered")["notes"][0]


def test_any_whole_winner_is_a_note_with_its_tally(run):
    assert run.target("any_order")["status"] == "passed"
    assert "mixed × 0" in run.target("any_order")["notes"][0]


@pytest.mark.parametrize(
    ("name", "kind", "fate"),
    [("lost", "mismatch", "lost"), ("doubled", "mismatch", "applied twice"), ("racing", "race", "lost")],
)
def test_a_lost_or_doubled_update_is_named(run, name, kind, fate):
    finding = run.finding(name)
    assert (finding["kind"], finding["dims"]) == (kind, {"rows": 1, "width": 1, "n": 2})
    assert any(line.startswith(f"update 1 (rows[1] = 0) was {fate}") for line in finding["explanation"]), (
        run.output
    )
    assert "duplicates in rows" in finding["needs"]


def test_a_mixed_row_is_a_race_with_a_tally_of_winners(run):
    finding = run.finding("torn")
    assert (finding["kind"], finding["dims"]) == ("race", {"rows": 1, "width": 2, "n": 2})
    tally = next(line for line in finding["explanation"] if line.startswith("row 0 in 100 runs"))
    assert "update 0 × " in tally
    assert "update 1 × " in tally
    assert "mixed × 0" not in tally


def test_a_variation_that_is_not_judged_explains_nothing(run):
    assert not any("update" in line for line in run.finding("no_scatter")["explanation"]), run.output
