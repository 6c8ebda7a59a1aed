"""Masked lanes with no `other` get a warning only where they can change what is stored."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def use(x, out, size, HOW: tl.constexpr):
    lane = tl.arange(0, 8)
    live = lane < size
    value = tl.load(x + lane, mask=live)
    harmless = tl.load(x + 8 + lane, mask=live)
    if HOW == "sum":
        value += tl.sum(value)
    elif HOW == "max":
        value -= tl.max(value)
    elif HOW == "loop":
        total = tl.zeros([8], tl.float32)
        for _ in range(size):
            total += value
        value = total * tl.sum(total)
    elif HOW == "branch":
        if tl.sum(value) > 100:
            tl.store(out + 8, 1.0)
        value = harmless
    elif HOW == "index":
        value = harmless + tl.sum(tl.load(x + value.to(tl.int32) % 7))
    elif HOW == "selected":
        value += tl.sum(tl.where(live, value, 0.0))
    elif HOW == "selected otherwise":
        value += tl.sum(tl.where(lane >= size, 0.0, value))
    elif HOW == "times zero":
        value += tl.sum(value * tl.load(x + lane, mask=live, other=0.0))
    elif HOW == "scan":
        value = tl.cumsum(value)
    elif HOW == "scan backwards":
        value = tl.cumsum(value, reverse=True)
    tl.store(out + lane, value * harmless, mask=live)


@pytest.mark.parametrize("how", ["sum", "max", "loop", "branch", "index", "scan backwards"])
def test_lanes_that_reach_something_are_named(launch, how):
    assert not launch(use, 1, torch.ones(16), torch.zeros(9), 8, how).warnings
    watch = launch(use, 1, torch.ones(16), torch.zeros(9), 5, how)
    (warning,) = watch.warnings
    assert f"test_undefined_lanes.py:{use.fn.__code__.co_firstlineno + 4} masks off" in warning
    assert " or " not in warning and not watch.faults


@pytest.mark.parametrize("how", ["apart", "selected", "selected otherwise", "times zero", "scan"])
def test_lanes_that_reach_nothing_are_quiet(launch, how):
    assert not launch(use, 1, torch.ones(16), torch.zeros(9), 5, how).warnings


def test_the_lanes_are_zero_as_on_nvidia_s_gpus(launch):
    launch(use, 1, torch.ones(16), out := torch.zeros(9), 5, "sum")
    assert out.tolist() == [6] * 5 + [0] * 4
