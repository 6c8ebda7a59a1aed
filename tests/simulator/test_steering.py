"""Steering, on traces that are worked out here from a condition's source."""

import ast
import itertools
import pickle
import random

import attrs
import pytest

import kernfuzz as kf
from kernfuzz.backends.simulated.outline import outlined
from kernfuzz.data.recipe import Case
from kernfuzz.data.trace import Covered, Fork, Trace
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.generate.steering import SHARE, Steering
from kernfuzz.reports.text import coverage_lines
from kernfuzz.workers.outlines import Outlines


@kf.op(
    x=kf.Tensor(kf.Dim("m", 1, 200), kf.Dim("n", 4, 2000, multiple_of=4)),
    k=kf.Choice(*range(0, 300, 3), None),
)
def double(x, k):
    return x * 2


SPACE = space_of(kf.target(double, name="twice", backend="numpy", dtypes=["float32"])(lambda x, k: x * 2))


class Search:
    """`top` stands for the largest of the values."""

    def __init__(self, condition, seed=0):
        source = f"def kernel():\n    if {condition}:\n        pass\n"
        self.own = outlined(ast.parse(source).body[0], source, "kernels.py", 1)
        self.steering, self.choose = Steering(SPACE, str(seed)), random.Random(seed).randrange
        self.steered, self.hits, self.calls = [], [], 0

    def trace(self, recipe):
        names = recipe.dims | {"k": recipe.options["k"] or 0, "top": 1.7 * 2.0 ** recipe.arrays["x"].scale}
        outline, key = self.own.outline, self.own.outline.key

        def value(node):
            return float(eval(compile(ast.Expression(node), "", "eval"), names))

        taken = bool(value(self.own.forks[0].test))
        compared = {(key, n): tuple(map(value, sides)) for n, sides in enumerate(self.own.comparisons)}
        return Trace({key: 1 | taken << 1 | outline.bit(0, taken)}, compared, {key: outline})

    def call(self, recipe, failing):
        trace = self.trace(recipe)
        taken = trace.ran[self.own.outline.key] & 2
        self.steering.learn(Case(recipe), trace, passed=not (failing and taken))
        self.calls += 1
        self.hits += [recipe] if taken else []

    def run(self, calls, *, steer=True, failing=False):
        while self.calls < calls:
            dealt = list(self.steering.deal()) if steer else []
            self.steered += dealt
            for recipe in dealt or [draw_recipe(self.choose, SPACE) for _ in range(48)]:
                self.call(recipe, failing)
        return self


@pytest.mark.parametrize(
    "condition",
    [
        "n == 1236 and m == 77",
        "not (n != 8 * m + 100 or m < 50)",
        "(k == 123) & (n // 64 == 19)",
        "top > 1e21 and top < 3e21 and m == 45",
    ],
)
def test_a_rare_branch_is_reached_and_then_varied(condition):
    assert not Search(condition).run(600, steer=False).hits
    search = Search(condition).run(600)
    assert len({repr(recipe) for recipe in search.hits}) >= 5
    assert len(search.steered) <= SHARE * search.calls + 1
    assert [SPACE.objection(recipe) for recipe in search.steered] == [None] * len(search.steered)
    assert max(SPACE.excess(recipe.dims, 2**62) for recipe in search.steered) <= 1


def test_a_seed_gives_the_same_cases():
    first, second, other = (Search("n == 1236 and m == 77", seed).run(200).steered for seed in (1, 1, 2))
    assert first == second != other


@pytest.mark.parametrize("condition, most", [("m % 2 == 0", 0), ("3 == 4", 0), ("0", 0), ("n < 0", 100)])
def test_a_common_or_impossible_branch_costs_little(condition, most):
    assert len(Search(condition).run(1500).steered) <= most


def test_a_branch_that_fails_is_not_sought_again():
    search = Search("n == 1236").run(100, failing=True)
    assert search.hits
    steered = len(search.steered)
    assert len(search.run(600, failing=True).steered) == steered


def test_nothing_is_dealt_without_a_simulated_kernel():
    assert not list(Steering(SPACE, "0").deal())


def test_the_source_crosses_from_a_worker_once():
    search, sent, received, messages = Search("n == 1236"), Outlines(), Outlines(), []
    for trace in itertools.repeat(search.trace(draw_recipe(search.choose, SPACE)), 2):
        sent.strip(verdict := Verdict(Outcome.PASSED, trace=trace))
        messages.append(pickle.dumps(verdict))
        received.restore(arrived := pickle.loads(messages[-1]))
        assert arrived.trace == trace
    assert [b"n == 1236" in message for message in messages] == [True, False]


@pytest.mark.parametrize("repeats", [lambda m, n: n > 1996, lambda m, n: m * n > 60_000, lambda m, n: False])
def test_a_loop_with_no_second_round_gets_the_largest_sizes_once_and_then_new_values(repeats):
    source = "def kernel():\n    for i in range(n):\n        pass\n"
    outline = outlined(ast.parse(source).body[0], source, "kernels.py", 1).outline
    steering, choose, steered = Steering(SPACE, "0"), random.Random(0).randrange, []
    for _ in range(30):
        dealt = list(steering.deal())
        steered += dealt
        for recipe in dealt or [draw_recipe(choose, SPACE, {"m": 3, "n": 8}) for _ in range(48)]:
            ran = 0b11 | outline.bit(0, True) | outline.bit(0, False) * repeats(**recipe.dims)
            steering.learn(Case(recipe), Trace({outline.key: ran}, {}, {outline.key: outline}), passed=True)
    values = {recipe.arrays["x"].seed for recipe in steered if repeats(**recipe.dims)}
    assert len(values) >= 5 if repeats(200, 2000) else len(steered) == 3


def test_a_stored_loop_whose_rounds_were_not_noted_is_not_said_to_have_had_one():
    source = "def kernel():\n    for i in range(n):\n        pass\n"
    outline = outlined(ast.parse(source).body[0], source, "kernels.py", 1).outline
    stored = attrs.evolve(outline, forks=(Fork(2, 0, True, (0, 3), ()),))
    once, older = (Covered(each, 0b11 | outline.bit(0, True)) for each in (outline, stored))
    assert (once.never_repeated, once.never_taken, older.never_repeated) == ([2], [], [])
    assert coverage_lines([once]) == ["no passing case went round a loop twice at kernels.py:2 in kernel"]
