"""Hypothesis as a driver: over recipes for the engine, and over inputs for a user's own tests."""

import concurrent.futures
import functools
from typing import TYPE_CHECKING, Any, TypeVar

from kernfuzz.data.recipe import Case, Recipe
from kernfuzz.declare.op import Op
from kernfuzz.declare.target import Target, truth_as_target
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import space_of
from kernfuzz.generate.space import Space
from kernfuzz_oracles import DeclarationError, Discard

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

T = TypeVar("T")
# Hypothesis mixes in the literals of whichever modules are imported, where they are within a draw's range.
# None is this large, so a seed gives the same cases in every process.
BEYOND_LITERALS = 3**81


def _recipes(space: Space, first: int = 0) -> "SearchStrategy[Recipe]":
    """Each choice is drawn from `first` upwards. Hypothesis shrinks well only from 0."""
    from hypothesis import strategies

    @strategies.composite
    def recipes(draw: Any) -> Recipe:
        return draw_recipe(lambda bound: draw(strategies.integers(first, first + bound - 1)) - first, space)

    return recipes()


def hypothesis_recipes(space: Space, seed: int, count: int) -> list[Recipe]:
    """Hypothesis only generates: failures go to our reducer, which survives crashes."""
    return _own_thread().submit(lambda: _examples(_recipes(space, BEYOND_LITERALS), seed, count)).result()


@functools.cache
def _own_thread() -> concurrent.futures.Executor:
    """Older releases of Hypothesis keep global state, and newer ones collect garbage in each new thread."""
    return concurrent.futures.ThreadPoolExecutor(1, "hypothesis")


def warm_up() -> None:
    """In the background: Hypothesis's import and first draws take as long as several hundred cases."""
    _own_thread().submit(_first_draws)


def _first_draws() -> None:
    from hypothesis import strategies

    _examples(strategies.tuples(*[strategies.integers(0, 2**32)] * 32), 0, 8)


def _examples(strategy: "SearchStrategy[T]", seed: int, count: int) -> list[T]:
    import hypothesis

    drawn: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        drawn.append(example)

    collect()
    return drawn


def cases(subject: Op | Target) -> "SearchStrategy[dict[str, Any]]":
    """A Hypothesis strategy for the inputs of an op (in float32) or a target, as a dict of numpy values."""
    import hypothesis

    if isinstance(subject, Op):
        declared = truth_as_target(subject)
    elif isinstance(subject, Target):
        declared = subject
    else:
        raise DeclarationError(f"cases takes an op or a target, not {subject!r}")

    def expand(recipe: Recipe) -> dict[str, Any]:
        try:
            inputs = expand_inputs(declared, Case(recipe))
        except Discard:
            hypothesis.reject()
        return {name: value.copy() if hasattr(value, "dtype") else value for name, value in inputs.items()}

    return _recipes(space_of(declared)).map(expand)
