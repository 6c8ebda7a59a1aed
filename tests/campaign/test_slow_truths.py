"""Cases whose truths are slow wait for the others, and none is lost."""

import contextlib
import functools
import itertools
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kernfuzz as kf
from kernfuzz.campaign.supply import Supply
from kernfuzz.data.recipe import Call
from kernfuzz.generate.sampler import Step
from kernfuzz_oracles.errors import GraphTooLarge
from kernfuzz_oracles.evaluation import Setting, evaluate_in

KERNELS = """
from kernfuzz.checks import truth

truth.QUICK_STEPS = 40


def note(file, what):
    with open(file, "a") as log:
        print(what, file=log)


@kf.op(x=kf.Tensor(4), depth=kf.Choice(*{depths}))
def deep(x, depth):
    note("truths.txt", "begun")
    for _ in range(depth):
        x = x * 2 / 2
    note("truths.txt", "ended")
    return x


@kf.target(deep, backend="numpy", dtypes=["float32"])
def logged(x, depth):
    note("depths.txt", depth)
    return x.copy()
"""


def depths_met(kernfuzz, depths, *flags):
    result = kernfuzz("run", kernfuzz.write(KERNELS.format(depths=depths)), "--cases", 300, *flags)
    assert result.code == 0 and result.target("logged")["cases"] == 300, result.output
    assert "not run" not in result.output
    return [int(line) for line in (kernfuzz.path / "depths.txt").read_text().split()]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_few_slow_truths_run_after_the_first_half(kernfuzz, workers):
    met = depths_met(kernfuzz, [*range(1, 8), 30], "--engine", "sampler", "--workers", workers)
    assert 30 not in met[: 120 if workers == 1 else 10] and met.count(30) > 20
    if workers == 1:
        start = met.index(30)
        assert met[start : start + 8] == [30] * 8


def test_where_all_truths_are_slow_few_are_begun_in_vain(kernfuzz):
    depths_met(kernfuzz, [30, 31], "--engine", "sampler")
    truths = (kernfuzz.path / "truths.txt").read_text()
    assert 0 < truths.count("begun") - truths.count("ended") < 75


def test_slow_truths_come_next_once_half_of_the_time_is_over():
    calls = SimpleNamespace(lock=threading.RLock(), tally=SimpleNamespace(cases=0), worth_running=bool)
    steps = (Step(Call("t", number)) for number in itertools.count())
    supply = Supply(calls, steps, SimpleNamespace(applied=iter), list, math.inf, shared=False)
    supply.put_off(supply.take())
    assert [(step.call.case, step.call.can_wait) for step in supply.take()] == [(1, True)]
    assert supply.slow_cases == 1
    supply.half_time = True
    taken = [(step.call.case, step.call.can_wait) for step in supply.take()]
    assert (taken, supply.slow_cases) == ([(0, False), (2, False), (3, False)], 0)


def test_a_truth_cannot_hide_that_it_was_given_up():
    def swallowing(x):
        with contextlib.suppress(Exception):
            return functools.reduce(np.multiply, [x] * 9)
        return 0.0

    def wrapping(x):
        try:
            return functools.reduce(np.multiply, [x] * 9)
        except Exception as error:
            raise RuntimeError from error

    for truth in swallowing, wrapping:
        with pytest.raises(GraphTooLarge):
            evaluate_in(Setting(most_steps=5), truth, {"x": np.ones(2)}, dtype="float64")


def test_a_table_outlives_the_truth_that_was_given_up():
    @functools.cache
    def table():
        made = torch.zeros(4)
        made[::2] = torch.arange(2.0).sin()
        return made

    @kf.from_torch
    def truth(x):
        kept = table()
        return functools.reduce(torch.mul, [x] * 99) + kept

    with pytest.raises(GraphTooLarge):
        evaluate_in(Setting(most_steps=50), truth, {"x": np.ones(4)}, dtype="float64")
    value = evaluate_in(Setting(), truth, {"x": np.ones(4)}, dtype="float64").outputs["out"].value
    assert value == pytest.approx([1, 1, 1 + np.sin(1), 1])
