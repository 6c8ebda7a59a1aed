"""A ranking behind many steps is decided by the estimate, so a deep router is judged."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.following import deciding

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 16)).astype(np.float32)
MIX = np.linalg.qr(RANDOM.normal(size=(16, 16)))[0].astype(np.float32)
RANKINGS = {
    "argmax": lambda scores, rank=0: np.argsort(scores)[:, -2] if rank else np.argmax(scores, -1),
    "argsort": lambda scores, rank=0: np.argsort(scores)[:, -1 - rank],
}


def scores_of(x, mix):
    for _ in range(14):
        x = x @ mix
    return x


def routed(choose):
    return lambda x, mix, **rank: x[np.arange(len(x)), choose(scores_of(x, mix), **rank)]


def expected_of(truth):
    return oracles.evaluate(truth, {"x": X, "mix": MIX}, dtype="float32").outputs["out"]


@pytest.mark.parametrize("name", RANKINGS)
def test_the_right_choice_passes_and_the_runner_up_fails(name):
    truth = routed(RANKINGS[name])
    right, wrong = (oracles.compare(truth(X, MIX, rank=rank), expected_of(truth)) for rank in (0, 1))
    assert not right.failed and right.judged == len(X)
    assert wrong.wrong.all() and wrong.estimated


def test_the_bound_alone_decides_none_of_them(monkeypatch):
    monkeypatch.setattr(deciding, "MOST_ESTIMATES", 0)
    truth = routed(RANKINGS["argmax"])
    assert oracles.compare(truth(X, MIX), expected_of(truth)).judged == 0


def test_scores_that_tie_within_the_estimate_may_go_either_way():
    def truth(x, mix):
        first = scores_of(x, mix)[:, 0]
        return np.argmax(np.stack([first, first * (1 + 1e-6), first - 1], -1), -1)

    verdicts = [oracles.compare(np.full(len(X), index), expected_of(truth)).failed for index in range(3)]
    assert verdicts == [False, False, True]


def test_a_loop_that_ranks_at_every_step_runs_its_steps_again_only_so_often(monkeypatch):
    def truth(x, mix):
        x = scores_of(x, mix)
        return np.stack([np.argmax(x := x @ mix, -1) for _ in range(40)])

    asked, with_reruns = [], deciding.Budget._with
    monkeypatch.setattr(deciding.Budget, "_with", lambda *given: asked.append(1) or with_reruns(*given))
    expected_of(truth)
    assert len(asked) == 2 * deciding.MOST_ESTIMATES
