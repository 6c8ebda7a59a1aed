"""Whose fault a failure is, when it needs earlier calls: the victim's, another target's, or the truth's."""

import contextlib
import itertools
import random
import time
from collections.abc import Mapping, Sequence

import numpy as np

from kernfuzz.checks.expectations import require_one_answer, same_answer, two_answers
from kernfuzz.checks.runner import Runner
from kernfuzz.checks.trial import specified
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Verdict
from kernfuzz.declare.options import Skip
from kernfuzz.errors import HarnessError, TruthAtFault
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.sampler import HEAVY
from kernfuzz.generate.space import Space
from kernfuzz.workers.worker import Worker
from kernfuzz_oracles import Discard

# The latest other targets in the log are suspects, each with its latest calls, and for this long.
MAX_SUSPECTS, SUSPECT_CALLS, SUSPECT_SECONDS = 6, 300, 2.0
# A truth that gives another answer one time in ten shows it in this many, but once in 38,000.
TRUTH_REPEATS, TRUTH_SECONDS = 100, 1.0
# Of a history, the truths of this many calls are computed again.
TRUTH_HISTORY = 1000


class Unclaimed(Exception):
    """A crash in a process that several targets shared, which none of them shows again."""


class DamagedBy(Exception):
    """The failure is the doing of another target, which damages memory when it runs alone."""

    def __init__(self, log: Sequence[Call], call: Call, verdict: Verdict | None) -> None:
        self.log, self.call, self.verdict = log, call, verdict


def _provoking(calls: Sequence[Call], space: Space) -> list[Call]:
    """The calls as they were, and then again among others, whose allocations meet the damage."""
    choose, name = random.Random(0).randrange, calls[0].target
    recipes = (draw_recipe(choose, space) for _ in range(SUSPECT_CALLS))
    others = [Call(name, Case(recipe)) for recipe in recipes if space.weight(recipe.dims) <= HEAVY]
    return [*calls, *itertools.chain.from_iterable(zip(itertools.cycle(calls), others))]


def rule_out_damage(worker: Worker, history: Sequence[Call], suspects: Mapping[str, Space]) -> None:
    """Run each suspect alone. Raises DamagedBy if it writes out of bounds or crashes."""
    names = dict.fromkeys(call.target for call in reversed(history) if call.target in suspects)
    for name in list(names)[:MAX_SUSPECTS]:
        calls = _provoking([call for call in history if call.target == name][-SUSPECT_CALLS:], suspects[name])
        worker.restart()
        for number, verdict in enumerate(worker.run(calls, seconds=SUSPECT_SECONDS)):
            if verdict.failure and verdict.failure.may_damage_memory:
                raise DamagedBy(calls[:number], calls[number], verdict)
            if verdict.signal:  # in the truth, say: the damage is plain, though no one call shows it
                raise DamagedBy(calls[:number], calls[number], None)


def _answers(runner: Runner, calls: Sequence[Call]) -> dict[str, np.ndarray]:
    """In a worker: the last call's truth, after those of the others. It must stand being repeated."""
    for call in calls[-TRUTH_HISTORY - 1 : -1]:
        with contextlib.suppress(Discard, Skip):
            runner.expectation_of(runner.targets[call.target], call.case)
    first = runner.expectation_of(runner.targets[calls[-1].target], calls[-1].case)
    deadline = time.monotonic() + TRUTH_SECONDS
    for _ in range(TRUTH_REPEATS):
        if time.monotonic() < deadline:
            require_one_answer(runner, first, calls[-1].case)
    return {
        name: np.asarray(specified(first, name, out.value), np.float64)
        for name, out in first.everything.items()
    }


def rule_out_the_truth(worker: Worker, calls: Sequence[Call], op: str) -> None:
    """Raises TruthAtFault if the truth's answer is left to chance, or changes with the calls before it."""

    def answers(calls: Sequence[Call]) -> dict[str, np.ndarray]:
        worker.restart()
        try:
            return worker.request(_answers, calls)
        except HarnessError as error:
            raise TruthAtFault(str(error)) from None

    after = answers(calls)
    if len(calls) > 1:
        alone, again = answers(calls[-1:]), answers(calls[-1:])
        # Constants that are drawn on import differ between processes, but the kernel has them too.
        for name in (name for name in alone if same_answer(alone[name], again[name])):
            if not same_answer(alone[name], after[name]):
                raise TruthAtFault(two_answers(op, name, ", depending on the calls before it"))
