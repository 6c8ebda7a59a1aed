"""Each case's truth, computed once: kept for the next case, or ready before its turn."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kernfuzz.checks.caller import Caller
from kernfuzz.checks.lookahead import Lookahead
from kernfuzz.checks.truth import Expectation, expect, values_key
from kernfuzz.checks.truth_cache import expect_cached
from kernfuzz.data.recipe import Case
from kernfuzz.declare.options import Skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe
from kernfuzz.phase import Phase
from kernfuzz_oracles import DeclarationError, Discard, Unfollowable

# Far above float64's rounding, and far below float32's.
SAME_ANSWER = 1e-10


@contextlib.contextmanager
def blaming(stage: str) -> Iterator[None]:
    """What the user's code raises in here is a fault of the declaration, and never of the kernel."""
    try:
        yield
    except (Discard, Skip, MemoryError, HarnessError):
        raise
    except (DeclarationError, Unfollowable) as error:
        raise HarnessError(f"{stage}: {error}") from error
    except BaseException as error:
        raise HarnessError(f"{stage} raised {describe(error)}") from error


def two_answers(op: str, output: str, cause: str = "") -> str:
    return (
        f"the truth {op!r} gives two answers in {output} for one input{cause}: make it depend on its "
        "arguments alone, and take any randomness from a kf.Seed"
    )


def same_answer(first: np.ndarray, second: np.ndarray) -> bool:
    """Of two float64 truths, which may have summed in another order."""
    size = float(np.max(abs(first), where=np.isfinite(first), initial=0))
    return first.shape == second.shape and np.allclose(first, second, 0, SAME_ANSWER * size, equal_nan=True)


def require_one_answer(caller: Caller, first: Expectation, case: Case) -> None:
    """Before a kernel is blamed: the truth, computed again, must pass its own first answer."""
    target = first.target
    with caller.clock.during(Phase.TRUTH, then=Phase.CHECKING), blaming(f"the truth {target.op.name!r}"):
        try:
            second = expect(target, case, first.inputs).everything
        except Discard:
            second = {}
    for name, out in first.everything.items():
        value = second[name].value if name in second else None
        if value is None or value.shape != out.value.shape or not _passes(first, name, value):
            raise HarnessError(two_answers(target.op.name, name))


def _passes(first: Expectation, name: str, value: np.ndarray) -> bool:
    return value.tobytes() == first.everything[name].value.tobytes() or not first.compare(name, value).failed


class Expectations:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._latest: tuple[Any, Expectation] | None = None
        self._lookahead = Lookahead(functools.partial(self._compute, quick=True))

    def of(self, target: Target, case: Case, *, quick: bool = False) -> Expectation:
        key = values_key(target, case)
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1]
        self._latest = None
        if (expectation := self._lookahead.take(key)) is None:
            start = time.monotonic()
            with self._caller.clock.during(Phase.TRUTH):
                expectation = self._compute(target, case, quick=quick)
            self._lookahead.note(target, case, time.monotonic() - start)
        self._latest = (key, expectation)
        return expectation

    def prepare(self, target: Target, case: Case) -> None:
        """Compute the next case's truth now, while a device is busy with the present one."""
        if self._latest:
            self._lookahead.prepare(target, case, self._latest[0])

    def forget(self) -> None:
        self._latest = None

    def _compute(self, target: Target, case: Case, *, quick: bool) -> Expectation:
        with blaming("making the inputs"):
            inputs = self._caller.inputs_of(target, case)
        if case.raises:
            return Expectation(target, case.recipe.dtype, inputs, "dict", {})
        with blaming(f"the truth {target.op.name!r}"):
            gaps = target.op.screen and target.op.screen(inputs)
            expectation = expect_cached(target, case, inputs, quick=quick)
        return attrs.evolve(expectation, gaps=frozenset(gaps)) if gaps else expectation
