"""Triton's kernels thread by thread, from their PTX."""

import runpy
from pathlib import Path

import pytest
import torch

import kernfuzz as kf
from kernfuzz.backends import interpreters
from kernfuzz.backends.simulated import triton_threads
from kernfuzz.backends.simulated.device import NO_THREADS, THREAD_RACES
from kernfuzz.backends.simulated.triton_threads import RAN_AS_PTX
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import ThreadRisk
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import profile_of
from kernfuzz.generate.sampler import Step
from kernfuzz.generate.variants import Variants
from kernfuzz.simulator.report import NotModelled

triton = pytest.importorskip("triton")
tl = triton.language
scenarios = runpy.run_path(str(Path(__file__).parents[1] / "gpu" / "kernels" / "scenarios.py"))


@pytest.fixture
def threads(simulated_triton):
    with interpreters.Watch("cpu", False, threads=True) as watch:
        yield watch
    assert watch.broken is None, watch.broken


def obstacles(watch):
    return [limit.partition(": ")[2] for limit in watch.limits if limit.startswith(THREAD_RACES)]


@triton.jit
def reverse(x, N: tl.constexpr, BARRIER: tl.constexpr):
    lane = tl.arange(0, N)
    values = tl.load(x + lane)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + N - 1 - lane, values)


@pytest.mark.parametrize("barrier", [False, True])
def test_a_store_over_what_another_warp_has_yet_to_load_needs_a_barrier(threads, barrier):
    x = torch.arange(128.0)
    reverse[(1,)](x, 128, barrier)
    assert x.equal(torch.arange(128.0).flip(0)) and not obstacles(threads)
    assert [fault.symptom for fault in threads.faults] == ([] if barrier else ["race"])
    assert barrier or "of program 0 stores x[0]" in threads.faults[0].message


def test_without_it_the_race_is_named_as_not_examined(launch):
    watch = launch(reverse, 1, torch.arange(128.0), 128, False)
    assert watch.faults == [] and NO_THREADS in watch.limits


def not_modelled(*arguments):
    raise NotModelled("the simulator does not model tex")


@pytest.mark.parametrize(
    ("size", "change", "cause"),
    [
        (100, {}, "had another fault"),
        (128, {"MOST_BYTES": 0}, "tensors take over 0 MiB"),
        (128, {"_kernel_of": not_modelled}, "PTX did not run, as the simulator does not model tex"),
    ],
)
def test_a_launch_that_cannot_run_thread_by_thread_says_why(threads, monkeypatch, size, change, cause):
    for name, value in change.items():
        monkeypatch.setattr(triton_threads, name, value)
    reverse[(1,)](torch.zeros(size), 128, True)
    (obstacle,) = obstacles(threads)
    assert obstacle.endswith(cause)


@triton.jit
def doubled(x, total):
    lane = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + lane)
    tl.store(x + lane, 2 * values)
    tl.atomic_add(total, 0.1)


def test_warps_that_load_a_copy_and_drop_it_are_no_race(threads):
    x, total = torch.arange(1.0, 49), torch.zeros(1)
    doubled[(3,)](x, total)
    assert threads.faults == [] and not obstacles(threads)
    assert x.equal(2 * torch.arange(1.0, 49)) and total.item() == pytest.approx(0.3)


@triton.jit
def hinted(x, y, start):
    tl.store(y + tl.arange(0, 512), tl.load(x + tl.multiple_of(tl.load(start), 4) + tl.arange(0, 512)))


@pytest.mark.parametrize(("start", "symptoms"), [(4, []), (3, ["misaligned"])])
def test_a_false_hint_to_the_compiler_shows(threads, start, symptoms):
    with pytest.raises(RuntimeError) if symptoms else torch.no_grad():
        hinted[(1,)](torch.ones(516), torch.empty(512), torch.tensor([start]))
    assert [fault.symptom for fault in threads.faults] == symptoms


@triton.jit
def copied(x, y, start, WAY: tl.constexpr):
    if WAY == "assumes":
        tl.assume(start > 0)
    lane = tl.arange(0, 128)
    if WAY == "clears":
        tl.store(y + 127 - lane, 0.0)
    values = tl.load(x + (tl.multiple_of(2 * start, 2) if WAY == "hints" else start) + lane)
    tl.store((x if WAY == "in place" else y) + lane, values)


@pytest.mark.parametrize(
    ("way", "risk"),
    [("plain", "LOW"), ("hints", "SOME"), ("assumes", "SOME"), ("clears", "SOME"), ("in place", "HIGH")],
)
def test_a_launch_says_how_much_its_threads_could_show(launch, way, risk):
    assert launch(copied, 1, torch.ones(256), torch.empty(128), 2, way).thread_risk is ThreadRisk[risk]


@pytest.mark.parametrize(("risk", "count"), [("LOW", 4), ("SOME", 21), ("HIGH", 36)])
def test_the_riskier_kernel_has_more_cases_thread_by_thread_and_any_has_an_early_one(risk, count):
    profile = profile_of(
        kf.target(kf.op(x=kf.Tensor(4))(lambda x: x), name="copy", backend="numpy")(lambda x: x)
    )
    variants, step = (
        Variants(profile, 0),
        Step(Call("copy", Case(plain_recipe(profile.space, "float32", {})))),
    )
    variants.learn((), simulated=True, risk=ThreadRisk[risk])
    chosen = [variants.of(step).call.case.recipe.threads for _ in range(2000)]
    assert sum(chosen) == count and any(chosen[:24])


@pytest.mark.parametrize("start", [2, 0])
def test_a_false_assumption_is_a_warning(launch, start):
    watch = launch(copied, 1, torch.ones(256), torch.empty(128), start, "assumes")
    assert not watch.faults and ["tl.assume at" in each for each in watch.warnings] == [True][start:]


@triton.jit
def product(a, b, c, depth):
    i, total = tl.arange(0, 32), tl.zeros([32, 32], tl.float32)
    for start in range(0, depth, 32):
        k = start + i
        left = tl.load(a + i[:, None] * depth + k, k < depth, 0.0)
        total += tl.dot(left, tl.load(b + k[:, None] * 32 + i, k[:, None] < depth, 0.0))
    tl.store(c + i[:, None] * 32 + i, total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_pipelined_product_on_tensor_cores_is_exact_on_integers(threads, dtype):
    """Its PTX has asynchronous copies, `ldmatrix` and `mma`, in layouts that the compiler chose."""
    generator, c = torch.Generator().manual_seed(0), torch.empty(32, 32)
    a, b = (torch.randint(-8, 8, shape, generator=generator) for shape in ((32, 112), (112, 32)))
    product[(1,)](a.to(dtype), b.to(dtype), c, 112)
    assert (threads.faults, threads.hints) == ([], [RAN_AS_PTX]) and c.equal((a @ b).float())


@triton.jit
def plain_product(a, c, N: tl.constexpr):
    place = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tile = tl.load(a + place)
    tl.store(c + place, tl.dot(tile, tile, input_precision="ieee"))


@pytest.mark.parametrize(("size", "examined"), [(16, True), (128, False)])
def test_code_that_is_too_long_to_compile_is_named_as_not_examined(threads, size, examined):
    a, c = torch.ones(size, size), torch.empty(size, size)
    plain_product[(1,)](a, c, size)
    assert (c == size).all()
    assert (RAN_AS_PTX in threads.hints, not obstacles(threads)) == (examined, examined)


@triton.jit
def running_sum(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), tl.cumsum(tl.load(x + tl.arange(0, N))))


@pytest.mark.parametrize(("size", "examined"), [(512, True), (2**15, False)])
def test_a_scan_counts_with_its_rounds_of_shuffles(threads, size, examined):
    y = torch.empty(size)
    running_sum[(1,)](torch.ones(size), y, size)
    assert (y == torch.arange(1, size + 1)).all()
    assert (RAN_AS_PTX in threads.hints, not obstacles(threads)) == (examined, examined)


def test_a_launch_in_place_runs_thread_by_thread_however_long_its_code(threads, monkeypatch):
    monkeypatch.setattr(triton_threads, "MOST_THREAD_OPS", 0)
    reverse[(1,)](torch.arange(128.0), 128, False)
    assert [fault.symptom for fault in threads.faults] == ["race"]


@pytest.mark.parametrize("name", scenarios["SCENARIOS"])
def test_the_two_executors_agree(simulated_triton, name):
    if name == "narrowing" and triton.__version__.startswith("3.6."):
        pytest.skip("for capability 8.9, this Triton's PTX reaches fp8 by way of a truncated float16")
    run = scenarios["SCENARIOS"][name].run
    expected = run("cpu")
    with interpreters.Watch("cpu", False, threads=True) as watch:
        assert scenarios["differing"](name, run("cpu"), expected) == 0
    assert (watch.faults, watch.hints) == ([], [RAN_AS_PTX])


@triton.jit
def counted(counts, places, BARRIER: tl.constexpr, TAKES_TURNS: tl.constexpr):
    tl.store(counts + tl.arange(0, 32), 0)
    if BARRIER:
        tl.debug_barrier()
    place = tl.atomic_add(counts + tl.arange(0, 128) % 8, 1, sem="relaxed")
    if TAKES_TURNS:
        tl.store(places + tl.arange(0, 128), place)


@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize(
    ("dtype", "turns"), [(torch.int32, False), (torch.int32, True), (torch.float32, False)]
)
def test_counters_that_are_cleared_need_a_barrier(threads, barrier, dtype, turns):
    """Only plain counts can be compared. Otherwise the worst order's result goes to the judge."""
    counts = torch.full((32,), 7, dtype=dtype)
    counted[(1,)](counts, torch.empty(128, dtype=dtype), barrier, turns)
    compared = dtype is torch.int32 and not turns
    assert [fault.symptom for fault in threads.faults] == ["race"] * (compared and not barrier)
    assert (counts[:8] == 16).all() == (barrier or compared)
    assert ("atomically updates" in threads.hints[0]) == (not barrier and not compared)
