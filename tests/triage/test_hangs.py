"""Slow work and hangs, on a stand-in worker whose calls take a stated time."""

import math
from types import SimpleNamespace

import pytest

import kernfuzz as kf
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import HANG, Outcome, Verdict
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hangs import OnlySlow, rule_out_slowness
from kernfuzz.workers.losses import hung

TIMEOUT = 0.5


class Worker:
    settings = SimpleNamespace(timeout=TIMEOUT)

    def __init__(self, seconds_of, first_call_extra):
        self.seconds_of, self.first_call_extra = seconds_of, first_call_extra

    def restart(self):
        self.extra = self.first_call_extra

    def run(self, calls, timeout=None, **_):
        seconds = self.seconds_of(calls[0].case.recipe.dims["n"])
        if seconds > (timeout or TIMEOUT) + self.extra:
            self.restart()
            return [hung(TIMEOUT, "")]
        self.extra = 0
        return [Verdict(Outcome.PASSED, seconds=seconds)]


def examine(kernel_seconds, first_call_extra):
    copy = kf.op(x=kf.Tensor(kf.Dim("n", 1, 128)))(lambda x: x)
    space = space_of(kf.target(copy, backend="numpy", name="copy")(lambda x: x.copy()))
    call = Call("copy", Case(plain_recipe(space, "float32", {"n": 128})))
    return rule_out_slowness(Experiments(Worker(kernel_seconds, first_call_extra), HANG), call, space)


@pytest.mark.parametrize("first_call_extra", [0, 0.2])
def test_work_that_grows_with_the_size_is_only_slow_even_if_a_half_returns_only_once(first_call_extra):
    with pytest.raises(OnlySlow):
        examine(lambda n: n / 100, first_call_extra)


@pytest.mark.parametrize("first_call_extra", [0, 0.2])
def test_a_call_that_is_quick_below_some_size_hangs(first_call_extra):
    assert examine(lambda n: math.inf if n > 40 else 0.001, first_call_extra).shows(HANG)
