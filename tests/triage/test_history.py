"""Failures that depend on earlier calls."""

import math
import random

import pytest

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import VALUES
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.history import failing_suffix, fewest_calls
from kernfuzz.triage.reproduce import reproduce
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

SPOILER = """
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 100)))
def double(x):
    return 2 * x

SPOILED = []

@kf.target(double, backend="numpy")
def kernel(x):
    if len(x) == 77:
        SPOILED.append(True)
    return 2 * x + bool(SPOILED and len(x) == 5)
"""


def test_a_culprit_among_a_thousand_calls_is_found_in_under_sixty_reruns(kernfuzz):
    with Worker(WorkerSettings((str(kernfuzz.path / kernfuzz.write(SPOILER)),))) as worker:
        space = worker.catalog().profiles["kernel"].space
        log = [
            Call("kernel", Case(plain_recipe(space, "float32", {"n": 10 + n % 50}, n))) for n in range(1000)
        ]
        culprit, victim = (Call("kernel", Case(plain_recipe(space, "float32", {"n": n}))) for n in (77, 5))
        log[137] = culprit
        experiments = Experiments(worker, VALUES)
        assert reproduce(experiments, log, victim, space, math.inf).calls == (culprit, victim)
    assert experiments.reruns < 60


@pytest.mark.parametrize("count", [1, 2, 5])
def test_every_needed_call_is_kept_and_no_other(count):
    for seed in range(30):
        needed = sorted(random.Random(seed).sample(range(1000), count))

        def fails(history, needed=needed):
            return set(needed) <= set(history)

        assert fewest_calls(failing_suffix(range(1000), fails), fails, math.inf) == needed


def test_no_history_is_blamed_when_none_reproduces():
    assert failing_suffix(range(100), lambda history: False) is None


def test_a_culprit_in_another_target_is_named_shrunk_and_saved(kernfuzz):
    kernfuzz.write("""
        @kf.op(x=kf.Tensor(kf.Dim("n", 1, 100)))
        def double(x):
            return 2 * x

        FLAG = []

        @kf.target(double, backend="numpy")
        def culprit(x):
            FLAG.extend([1] * (len(x) > 20))
            return 2 * x

        @kf.target(double, backend="numpy")
        def victim(x):
            return 2 * x + bool(FLAG)

        @kf.target(double, backend="numpy")
        def repaired(x):
            return 2 * x
    """)
    finding = kernfuzz("run", "kernels.py", "--cases", 50).finding("victim")
    assert (finding["kind"], finding["history"], finding["dims"]) == ("stale-state", ["culprit"], {"n": 1})
    assert "after call 1: culprit, float32, n=21" in kernfuzz("corpus", "show", finding["id"]).output
    assert kernfuzz("replay", "kernels.py::victim").code == 1
    assert kernfuzz("replay", "kernels.py::victim", "--against", "repaired").code == 0
    triaged = kernfuzz("triage", finding["id"], "kernels.py")
    assert (triaged.code, f"victim  stale-state  {finding['id']}" in triaged.output) == (1, True)
