"""A failure of one run in fifty. Seeded, it would follow from the history, so it is left to chance."""

import math
from unittest.mock import Mock

import pytest

import kernfuzz as kf
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import VALUES, Failure, Kind, Outcome, Verdict
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import profile_of
from kernfuzz.triage.reproduce import reproduce
from kernfuzz.triage.rerun import rerun
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

KERNELS = """
import random

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 600)))
def double(x):
    return 2 * x

@kf.target(double, backend="numpy")
def sometimes(x):
    return 2 * x + (len(x) > 40 and random.random() < 0.02)
"""


@pytest.fixture(scope="module")
def finding(shared_kernfuzz):
    run = shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 2000, "--max-findings", 1)
    return run.finding("sometimes")


def test_it_is_found_and_shrunk_with_its_rate(finding):
    low, high = finding["rate_interval"]
    assert finding["kind"] == "nondeterministic"
    assert 41 <= finding["dims"]["n"] <= 2 * 41
    assert 0.003 < low < high < 0.08


def test_it_fails_nineteen_replays_in_twenty(finding, shared_kernfuzz):
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    saved = corpus.load(corpus.find(finding["id"]))
    with Worker(WorkerSettings((f"{shared_kernfuzz.path}/kernels.py",))) as worker:
        caught = sum(rerun(worker, saved)[-1].failure is not None for _ in range(200))
    assert caught >= 190


class Scripted:
    """Experiments in which a lone call fails as `series` says, and any history changes its damage."""

    symptom, worker = VALUES, Mock()

    def __init__(self, series):
        self._series = [self.fresh([None]) if shown else Verdict(Outcome.PASSED) for shown in series]

    def shows(self, verdict):
        return verdict.shows(VALUES)

    def series(self, *arguments, **options):
        return self._series

    def fresh(self, calls):
        return Verdict(
            Outcome.FAILED,
            failure=Failure(Kind.MISMATCH, VALUES, ""),
            damage=f"after a history: {len(calls) > 1}",
        )


@pytest.mark.parametrize(("series", "stale"), [([1, 1, 1, 1], True), ([1, 0, 1, 0], False)])
def test_a_failure_that_comes_and_goes_is_not_put_down_to_a_history(series, stale):
    target = kf.target(kf.op(x=kf.Tensor(4))(lambda x: x), name="copy", backend="numpy")(lambda x: x)
    space = profile_of(target).space
    victim = Call("copy", Case(plain_recipe(space, "float32", {})))
    found = reproduce(Scripted(series), [victim], victim, space, math.inf)
    assert (found.fails_alone, found.rate) == ((True, None) if stale else (False, 0.5))


WIPED = """
import itertools

calls = itertools.count(1)

@kf.op(x=kf.Tensor(3))
def double(x):
    return 2 * x

@kf.target(double, backend="numpy")
def unwritten(x):
    return 2 * x + (np.empty_like(x) if next(calls) % 9 else 0)

@kf.target(double, backend="numpy")
def written(x):
    return 2 * x + bool(next(calls) % 9)
"""


@pytest.mark.parametrize("name", ["unwritten", "written"])
def test_poison_is_named_though_it_is_wiped_now_and_then(kernfuzz, name):
    """As another process on the same GPU wipes it from shared memory."""
    run = kernfuzz("run", f"{kernfuzz.write(WIPED)}::{name}", "--cases", 20, "--max-findings", 1)
    assert ("changes with what fresh memory holds" in run.output) is (name == "unwritten"), run.output
    assert run.finding(name)["kind"] == "nondeterministic"
