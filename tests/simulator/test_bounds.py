"""Accesses outside a tensor, and their correct twins."""

import gc
import mmap

import numpy as np
import pytest
import torch

import kernfuzz as kf
from kernfuzz.backends.torch_backend import TorchBuffer
from kernfuzz.simulator.report import Stopped

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def move(source, target, start, loaded, stored):
    lane = tl.arange(0, 8)
    value = tl.load(source + start + lane, mask=lane < loaded, other=0.0)
    tl.store(target + lane, value, mask=lane < stored)


def only(watch):
    (fault,) = watch.faults
    assert fault.kind == "out-of-bounds" and not fault.may_damage_memory
    return fault.message


def test_a_load_outside_is_seen_even_if_its_lane_is_dropped(launch):
    assert not launch(move, 1, torch.ones(5), torch.ones(5), 0, 5, 5).faults
    message = only(launch(move, 1, torch.ones(5), torch.ones(5), 0, 6, 5))
    assert "program 0 loads source + 5 at" in message
    assert f"test_bounds.py:{move.fn.__code__.co_firstlineno + 3}, 1 past its last element" in message
    assert "source - 2" in (message := only(launch(move, 1, torch.ones(5), torch.ones(5), -2, 5, 5)))
    assert "2 before its start" in message


def test_a_stray_store_never_lands_even_in_another_argument(launch):
    memory = np.zeros(13, np.float32)
    memory[5:] = range(1, 9)
    target, source = torch.from_numpy(memory[:5]), torch.from_numpy(memory[5:])
    assert "stores target + 5" in only(launch(move, 1, source, target, 0, 8, 8))
    assert memory.tolist() == [1, 2, 3, 4, 5, *range(1, 9)]


def test_a_wrapper_s_view_may_reach_the_rest_of_its_storage(launch):
    assert not launch(move, 1, torch.ones(12)[4:6], torch.ones(8), -4, 8, 8).faults


def test_empty_tensors_may_be_masked_but_not_touched(launch):
    assert not launch(move, 1, torch.ones(0), torch.ones(0), 0, 0, 0).faults
    assert only(launch(move, 1, torch.ones(0), torch.ones(1), 0, 1, 1))


@pytest.mark.parametrize(
    ("layout", "count", "where"), [("dense", 7, "1 past its last"), ("sliced", 4, "in a gap between")]
)
def test_of_a_view_that_kernfuzz_made_only_the_elements_may_be_touched(launch, layout, count, where):
    source = TorchBuffer(np.ones((2, 3), np.float32), layout, 0, torch.device("cpu")).array.detach()
    assert not launch(move, 1, source, torch.ones(8), 0, count - 1, 8).faults
    assert where in only(launch(move, 1, source, torch.ones(8), 0, count, 8))


@triton.jit
def from_either(left, right, out, size):
    lane = tl.arange(0, 4)
    tl.store(out + lane, tl.load(tl.where(lane % 2 == 0, left, right) + lane, mask=lane < size, other=-1))


def test_the_lanes_of_one_load_may_go_to_several_tensors(launch):
    left, right, out = torch.arange(3), torch.arange(10, 13), torch.zeros(4, dtype=torch.int64)
    assert not launch(from_either, 1, left, right, out, 3).faults
    assert out.tolist() == [0, 11, 2, -1]
    assert "right + 3" in only(launch(from_either, 1, left, right, out, 4))


@triton.jit
def through_a_table(table, out, size):
    lane = tl.arange(0, 4)
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + lane, mask=lane < size, other=0.0)))


def test_tensors_are_found_by_their_addresses(launch):
    parts, out = [torch.ones(3), torch.full((3,), 2.0)], torch.zeros(2)
    table = torch.tensor([part.data_ptr() for part in parts])
    gc.freeze()  # as a worker does after its imports
    assert not launch(through_a_table, 2, table, out, 3).faults
    assert out.tolist() == [3, 6]
    assert only(launch(through_a_table, 2, table, out, 4))
    kept = []  # a torch truth's tensors have no address, and are passed over
    kf.from_torch(lambda x: kept.append(x) or x)(torch.ones(1).numpy())
    assert "a pointer to no tensor" in only(launch(through_a_table, 2, table * 0, out, 3))


@triton.jit
def word_at(raw, out, byte):
    tl.store(out, tl.load((raw + byte).to(tl.pointer_type(tl.int32))))


def test_a_misaligned_access_is_a_fault(launch):
    raw, out = torch.ones(8, dtype=torch.int8), torch.zeros(1, dtype=torch.int32)
    assert not launch(word_at, 1, raw, out, 4).faults and out.item() == 0x01010101
    assert "at no multiple of 4" in only(launch(word_at, 1, raw, out, 2))


@triton.jit
def row_start(x, out, row, stride, WIDE: tl.constexpr):
    tl.store(out, tl.load(x + (row.to(tl.int64) if WIDE else row) * stride))


def test_an_offset_that_wraps_names_the_element_that_was_meant(launch):
    stride = 2**30 + 64
    untouched = mmap.mmap(-1, 2 * stride + 4, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x, out = torch.frombuffer(untouched, dtype=torch.int8).as_strided((3, 4), (stride, 1)), torch.zeros(1)
    x[2, 0] = 5
    assert not launch(row_start, 1, x, out, 2, stride, True).faults and out.item() == 5
    with pytest.raises(Stopped, match=r"for x\[2, 0\]: a 32-bit offset has wrapped"):
        launch(row_start, 1, x, out, 2, stride, False)
    assert [fault.symptom for fault in launch.watch.faults] == ["wrap"]
    assert launch(row_start, 1, x, out, 3, stride, True).faults[0].symptom == "stray load"
