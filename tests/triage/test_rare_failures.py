"""A failure of one run in fifty. Seeded, it would follow from the history, so it is left to chance."""

import pytest

from kernfuzz.corpus.store import Corpus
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
