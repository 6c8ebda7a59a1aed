"""Linear systems and inverses, numpy's and scipy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..primitives import linear
from .operands import lift_float
from .tracked import Tracked, follows, track


@follows(np.linalg.solve)
def solve(a: Any, b: Any, **ignored: Any) -> Any:
    """scipy's options say what kind of matrix it is, which changes only how the answer is found."""
    if ignored.get("transposed"):
        a = np.swapaxes(a, -1, -2)
    if np.ndim(a) < 2 or np.shape(a)[-1] != np.shape(a)[-2]:
        raise np.linalg.LinAlgError(f"solve takes square matrices, not the shape {np.shape(a)}")
    if np.ndim(b) == 1:
        return solve(a, track(b)[:, None])[..., 0].copy()
    return Tracked(linear.solve(lift_float(a), lift_float(b)))


@follows(np.linalg.inv)
def inv(a: Any, **ignored: Any) -> Any:
    return solve(a, np.eye(np.shape(a)[-1] if np.ndim(a) else 0, dtype=bool))


def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False, **ignored: Any
) -> Any:
    triangle = np.tril(a, -unit_diagonal) if lower else np.triu(a, int(unit_diagonal))
    if unit_diagonal:
        triangle = np.where(np.eye(np.shape(a)[-1], dtype=bool), 1.0, triangle)
    return solve(triangle, b, transposed=trans not in (0, "N"))


@follows(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        return _matrix_power(inv(a), -n)
    if n < 2:
        return a.copy() if n else np.zeros_like(a) + np.eye(a.shape[-1])
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half
