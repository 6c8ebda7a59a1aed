"""What one result of a truth should be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .budget import Budget


@attrs.frozen(eq=False)
class Expected:
    """What one output, or one gradient, should be: its `value`, to within its `radius`."""

    # float64, or the integers or booleans that the truth returned.
    value: np.ndarray
    _radius: np.ndarray | Budget | None = attrs.field(default=None, repr=False)
    unspecified: np.ndarray | None = None
    # Other right answers: tied indices, or the updates that may win a row.
    alternatives: Any = None
    # The part of the radius that is choice and not rounding, which a plain tolerance must still allow.
    leeway: Callable[[], np.ndarray | None] | None = None
    # Where NaN and infinity are legal too, though a finite result must still be right.
    may_overflow: Callable[[], np.ndarray] | None = None
    # The radius if products are regrouped, or None where that cannot matter.
    regrouped: Callable[[], np.ndarray | None] | None = None
    # What else the comparison may ask of the graph, by name.
    _answer: Callable[[str], Any] = attrs.field(default=lambda question: None, kw_only=True, repr=False)

    @property
    def radius(self) -> np.ndarray | None:
        """None when exact, and infinite where an element is not judged. It is worked out on first use."""
        return self._radius.screened if isinstance(self._radius, Budget) else self._radius


def budget_of(expected: Expected) -> Budget | None:
    return expected._radius if isinstance(expected._radius, Budget) else None


def also_answering(expected: Expected, question: str, answer: Callable[[], Any]) -> Expected:
    return attrs.evolve(
        expected, answer=lambda asked: answer() if asked == question else ask(expected, asked)
    )


def ask(expected: Expected, question: str) -> Any:
    return expected._answer(question)
