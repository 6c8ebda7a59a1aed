"""What the simulator sees, as a user meets it: found, shrunk, saved and replayed."""

import pytest

pytest.importorskip("triton")

KERNELS = """
import torch, triton, triton.language as tl
from kernfuzz.simulator.ttir.ops import OPS

SIZE, COUNT = kf.Dim("size", 1, 4), kf.Dim("count", 1, 8)
OPTIONS = dict(backend="torch", dtypes=["float32"], contiguous=True)
INPUTS = dict(rows=kf.Indices(COUNT, below=SIZE), updates=kf.Tensor(COUNT), table=kf.Tensor(SIZE))

@kf.op(**INPUTS)
def added(rows, updates, table):
    np.add.at(table := table.copy(), rows, updates)
    return table

@kf.op(**INPUTS)
def overwritten(rows, updates, table):
    return kf.any_winner(table, rows, updates, elementwise=True)

@triton.jit
def scatter(table, rows, updates, HOW: tl.constexpr):
    place, update = table + tl.load(rows + tl.program_id(0)), tl.load(updates + tl.program_id(0))
    if HOW == "racing":
        tl.store(place, tl.load(place) + update)
    elif HOW == "stored":
        tl.store(place, update)
    elif HOW == "waiting":
        while tl.atomic_add(rows, 0) >= 0:
            pass
    else:
        tl.atomic_add(place, tl.floor(update) if HOW == "floored" else update)

def scattering(how):
    def kernel(rows, updates, table):
        if how == "floored":  # a slip of the simulator's own
            OPS["math.floor"] = type(OPS["math.floor"])(lambda op: lambda x: 1 / 0, OPS["math.floor"].nature)
        scatter[(len(rows),)](table := table.clone(), rows, updates, how)
        return table
    return kernel

for how in ("racing", "atomic", "waiting", "floored"):
    kf.target(added, name=how, **OPTIONS)(scattering(how))
kf.target(overwritten, name="stored", **OPTIONS)(scattering("stored"))

@triton.jit
def flip(x, length, BARRIER: tl.constexpr):
    lane = tl.arange(0, 128)
    values = tl.load(x + lane, lane < length, 0.0)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + length - 1 - lane, values, lane < length)

flipped = kf.op(x=kf.Tensor(kf.Dim("length", 60, 64)))(lambda x: x[::-1])

@kf.target(flipped, mutates=["x"], **OPTIONS)
def unguarded(x):
    flip[(1,)](x, len(x), False)

@kf.target(flipped, mutates=["x"], **OPTIONS)
def guarded(x):
    flip[(1,)](x, len(x), True)
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    file = shared_kernfuzz.write(KERNELS)
    return shared_kernfuzz(
        "run", file, "--cases", 40, "--workers", 1, "--device", "cpu", "--engine", "sampler"
    )


def test_a_scatter_without_atomics_is_one_race_with_its_two_accesses(run):
    finding = run.finding("racing")
    assert (finding["kind"], finding["where"]) == ("race", "simulated GPU")
    assert "program 0 stores table[0] at kernels.py:" in run.output and "is lost when program 1" in run.output
    assert "duplicates in rows" in run.output


@pytest.mark.parametrize("name", ["atomic", "stored", "guarded"])
def test_atomics_and_stores_that_the_truth_lets_collide_pass(run, name):
    assert (run.target(name)["status"], list(run.target(name)["where"])) == ("passed", ["simulated GPU"])


def test_a_saved_race_is_shown_at_the_lines_that_it_has_now(run, shared_kernfuzz):
    def line(result):
        return int(result.output.partition("program 0 stores table[0] at ")[2].split(",")[0].split(":")[1])

    moved = shared_kernfuzz.write("\n" * 7 + KERNELS, "moved.py")
    again = shared_kernfuzz("run", f"{moved}::racing", "--cases", 10, "--workers", 1, "--engine", "sampler")
    assert again.finding("racing")["id"] == run.finding("racing")["id"] and line(again) == line(run) + 7


def test_a_wait_that_cannot_end_is_a_hang_with_its_line(run):
    assert run.finding("waiting")["kind"] == "hang"
    assert "no program can go on: nothing changes for program 0 in the loop at kernels.py:" in run.output


def test_a_slip_of_the_simulator_is_not_the_kernels(run):
    assert (run.target("floored")["status"], run.target("floored")["findings"]) == ("inconclusive", [])
    assert "the simulator failed, not the kernel" in run.output and run.code == 2


def test_a_race_between_warps_is_found_replayed_and_passed_by_the_barrier(run, shared_kernfuzz):
    assert run.finding("unguarded")["kind"] == "race"
    assert not any("threads of one" in gap for gap in run.target("guarded")["unexamined"])
    assert shared_kernfuzz("replay", "kernels.py::unguarded").code == 1
    assert shared_kernfuzz("replay", "kernels.py::unguarded", "--against", "guarded").code == 0
