"""Launches that cannot end, that pass a limit, or that the simulator cannot run."""

import pytest
import torch

from kernfuzz.declare.options import Skip
from kernfuzz.errors import describe
from kernfuzz.simulator import memory, scheduler
from kernfuzz.simulator.report import Stopped
from kernfuzz.simulator.ttir.ops import arithmetic

triton = pytest.importorskip("triton")
tl = triton.language


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@triton.jit
def take_lock(lock, GIVE_BACK: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if GIVE_BACK:
        tl.atomic_xchg(lock, 0)


def test_a_lock_that_is_never_freed_hangs_at_once(launch):
    assert not launch(take_lock, 100, ints(0), True).faults
    with pytest.raises(Stopped, match=r"no program can go on: .* program 1 and 98 more in the loop at"):
        launch(take_lock, 100, ints(0), False)
    assert [fault.kind for fault in launch.watch.faults] == ["hang"]


@triton.jit
def wait_for_all(counter, missing):
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < tl.num_programs(0) + missing:
        pass


def test_programs_may_wait_for_those_that_have_not_started(launch):
    assert not launch(wait_for_all, 500, ints(0), 0, schedule=3).faults
    with pytest.raises(Stopped):
        launch(wait_for_all, 500, ints(0), 2)


@triton.jit
def count_to(out, stop, step):
    i = 0
    while i != stop:
        tl.store(out, i)
        i += step


def test_a_loop_that_stores_the_same_for_ever_hangs(launch):
    with pytest.raises(Stopped, match="no program can go on"):
        launch(count_to, 1, ints(0), 4, 0)


def test_a_long_loop_is_called_endless_only_where_nothing_is_that_large(launch, monkeypatch):
    monkeypatch.setattr(scheduler, "SUSPECT_ROUNDS", 200)
    monkeypatch.setattr(scheduler, "MOST_ROUNDS", 1000)
    with pytest.raises(Stopped, match="is endless: it went round 200 times"):
        launch(count_to, 1, ints(0), 5, 2)
    assert not launch(count_to, 1, out := ints(0), 1000, 2).faults and out.item() == 998
    with pytest.raises(Skip, match="passes the simulator's limit of 1,000 rounds"):
        launch(count_to, 1, ints(0), 4000, 2)
    assert not launch.watch.faults


@triton.jit
def stride_to(out, stop, step):
    for i in range(0, stop, step):
        tl.store(out, i)


def test_a_counted_loop_is_refused_before_it_starts(launch):
    with pytest.raises(Stopped, match="its step is 0"):
        launch(stride_to, 1, ints(0), 4, 0)
    assert not launch(stride_to, 1, ints(0), 0, 0).faults
    with pytest.raises(Skip, match="limit of 262,144 rounds"):
        launch(stride_to, 1, out := ints(7), 2**30, 2)
    assert out.item() == 7


def test_grids_beyond_a_limit(launch):
    with pytest.raises(Skip, match="the grid is beyond the simulator's limit"):
        launch(stride_to, 2**30, ints(0), 0, 2)
    with pytest.raises(RuntimeError, match="invalid argument"):  # as on a GPU
        launch(stride_to, (1, 65_536), ints(0), 0, 2)
    assert not launch(stride_to, (1, 65_535), ints(0), 0, 2).faults
    assert launch(stride_to, (3, 0), ints(0), 4, 2).interpreter is None


def test_a_record_that_is_cut_short_says_so(launch, monkeypatch):
    assert memory.UNRECORDED not in launch(stride_to, 1, ints(0), 40, 2).limits
    monkeypatch.setattr(memory, "MOST_RECORDED", 10)
    assert memory.UNRECORDED in launch(stride_to, 1, ints(0), 40, 2).limits


@triton.jit
def with_assembly(out, wanted):
    if wanted > 0:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        tl.store(out, lane)


def test_what_is_not_modelled_is_a_skip_that_names_it_if_it_is_reached(launch):
    assert launch(with_assembly, 1, ints(0), 0).interpreter == "simulated GPU"
    with pytest.raises(Skip, match=r"inline assembly 'mov.u32 \$0, %laneid;' \(at .*test_endings.py:\d+\)"):
        launch(with_assembly, 1, ints(0), 2)


@triton.jit(debug=True)
def checked(x):
    tl.device_assert(tl.load(x + tl.program_id(0)) > 0, 'x is "small" }> é')


def test_a_device_assertion_raises_with_its_words(launch):
    assert not launch(checked, 2, ints(1, 2)).faults
    with pytest.raises(RuntimeError, match=r'assert triggered at .*test_endings.py:\d+: x is "small" }> é'):
        launch(checked, 2, ints(1, 0))


@triton.jit
def doubled(x):
    tl.store(x, tl.load(x) * 2)


def test_triton_s_check_for_integer_overflow_comes_with_debug(launch):
    assert not launch(doubled, 1, ints(2**30)).faults
    assert not launch(doubled, 1, ints(2**29), debug=True).faults
    with pytest.raises(RuntimeError, match="int32 overflow detected"):
        launch(doubled, 1, ints(2**30), debug=True)


@triton.jit
def uneven(out):
    tl.store(out + tl.arange(0, 3), 1)


def test_a_kernel_that_does_not_compile_gets_triton_s_own_error(launch):
    with pytest.raises(triton.CompilationError, match=r"tl.arange\(0, 3\)"):
        launch(uneven, 1, ints(0, 0, 0))


@triton.jit
def calls_uneven(out):
    uneven(out)


def test_the_cause_of_a_compiler_s_error_comes_first_even_from_a_called_function(launch):
    with pytest.raises(triton.CompilationError) as caught:
        launch(calls_uneven, 1, ints(0, 0, 0))
    lines = "in `tl.store(out + tl.arange(0, 3), 1)`, in `uneven(out)`"
    text, _, place = describe(caught.value).rpartition(" (at ")
    assert text == f"CompilationError: arange's range must be a power of 2, {lines}"
    assert place.endswith(f"test_endings.py:{calls_uneven.fn.__code__.co_firstlineno + 2})")
    assert launch.watch.uncompiled == ("simulated GPU", "calls_uneven") and launch.watch.interpreter is None


@triton.jit
def cosine(x):
    tl.store(x, tl.cos(tl.load(x)))


def test_a_fault_of_the_simulator_is_not_the_kernel_s(launch, monkeypatch):
    monkeypatch.setitem(arithmetic._FLOAT, "math.cos", lambda x: x[5])
    with pytest.raises(Skip, match="the simulator failed, not the kernel"):
        launch(cosine, 1, torch.zeros(1))
    assert "IndexError" in launch.watch.broken and not launch.watch.faults
