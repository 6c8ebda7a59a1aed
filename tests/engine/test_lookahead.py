"""While a device is busy, the host computes the next truth. The device here is a mock that says it is."""

import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.backends.interface import Backend
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import profile_of
from kernfuzz.phase import PhaseClock

RAISES, DISCARDED, WRONG = 3, 4, 5


class Lazy:
    """A result that notes when it is first read back."""

    def __init__(self, values, events):
        self.values, self.events = values, events

    def __array__(self, dtype=None, copy=None):
        self.events.append(f"read {len(self.values)}")
        self.events = []
        return self.values


@pytest.fixture
def run(monkeypatch):
    def run(sizes, *, busy=True, stress=False):
        events = []

        @kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))
        def double(x):
            events.append(f"truth {len(x)}")
            kf.assume(len(x) != DISCARDED)
            return x * [2][len(x) == RAISES]

        @kf.target(double, backend="numpy")
        def kernel(x):
            events.append(f"launch {len(x)}")
            return Lazy(x + x + np.float32(len(x) == WRONG), events)

        monkeypatch.setattr(Backend, "is_busy", lambda self, outputs: busy)
        runner, space = Runner({"kernel": kernel}, "cpu", PhaseClock()), profile_of(kernel).space
        cases = [Case(plain_recipe(space, "float32", {"n": n}, 1)).with_recipe(stress=stress) for n in sizes]
        calls = [Call("kernel", case) for case in cases]
        pairs = zip(calls, [*calls[1:], None], strict=True)
        return [runner.run(call, following=following).outcome for call, following in pairs], ", ".join(events)

    return run


def test_the_next_truth_is_computed_once_between_the_launch_and_the_read(run):
    outcomes, events = run([9, 8, 7])
    assert events == "truth 9, launch 9, truth 8, read 9, launch 8, truth 7, read 8, launch 7, read 7"
    assert outcomes == [Outcome.PASSED] * 3


@pytest.mark.parametrize(
    ("sizes", "options"), [([9, 8], {"busy": False}), ([9, 8], {"stress": True}), ([9, 64], {})]
)
def test_an_idle_device_a_stressed_call_and_an_untried_size_get_no_overlap(run, sizes, options):
    assert run(sizes, **options)[1].startswith("truth 9, launch 9, read 9, truth")


def test_each_case_keeps_its_own_verdict(run):
    sizes = [9, RAISES, 9, DISCARDED, 8, WRONG, 8, 8]
    outcomes, _ = run(sizes)
    assert outcomes == run(sizes, busy=False)[0]
    assert outcomes[1::2] == [Outcome.BROKEN, Outcome.DISCARDED, Outcome.FAILED, Outcome.PASSED]
