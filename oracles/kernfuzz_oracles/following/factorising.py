"""Cholesky's factor and determinants, spelled as eliminations so that the reruns meet a kernel's errors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..errors import Discard
from ..graph.ball import radius_of
from ..graph.node import current
from ..graph.rules import HEADROOM, REACH
from ..primitives.leaves import stop, widened
from ..primitives.linear import mixed_in, solution
from ..readings.bound import ball_of
from .declared_gradient import with_backward
from .indexing import lose
from .operands import lift_float, nominal
from .refusal import unfollowable
from .solving import solve, solve_triangular
from .tracked import Tracked, follows, is_complex

# Behind many steps the bound on a matrix says nothing. Its entries then count as off by this many roundings
# of their diagonal's size: in the registers, and in `compute`.
LOST_FINE, LOST_UNITS = 256, 8


def _square(a: Any, name: str) -> Tracked:
    if is_complex(a):
        raise unfollowable(f"{name} of a complex matrix")
    if np.ndim(a) < 2 or np.shape(a)[-1] != np.shape(a)[-2]:
        raise np.linalg.LinAlgError(f"{name} takes square matrices, not the shape {np.shape(a)}")
    return Tracked(lift_float(a))


def nearly_singular(a: Any) -> Any:
    """For each matrix, whether the roundings of one entry could make its determinant zero."""
    values, rules = nominal(a), current().rules
    count = values.shape[-1]
    inverse = abs(solution(values, np.eye(count)))
    off = abs(values) * max(HEADROOM * count * rules.fine, REACH * rules.unit) + HEADROOM * rules.tiny
    regular = (inverse.swapaxes(-1, -2) * off < 1).all((-2, -1))
    return ~regular & np.isfinite(values).all((-2, -1))


def _require_definite(a: Tracked) -> None:
    """A kernel may raise an error where its roundings could make a pivot negative.

    By Demmel's criterion, that depends on the least eigenvalue of the matrix scaled to a diagonal of ones.
    """
    ball, rules = ball_of(a.read()), current().rules
    diagonal = np.diagonal(ball.value, 0, -2, -1)
    sizes = np.sqrt(diagonal[..., :, None]) * np.sqrt(diagonal[..., None, :])
    scaled = np.tril(ball.value / sizes)
    off = np.minimum(np.tril(radius_of(ball) / sizes), LOST_FINE * rules.fine + LOST_UNITS * rules.unit)
    off = np.maximum(off, off.swapaxes(-1, -2)) + rules.unit + a.shape[-1] * rules.sum_unit
    largest = min(rules.limit, rules.saved_largest) / HEADROOM
    in_range = (diagonal > rules.tiny / rules.unit).all() and (diagonal < largest).all()
    if not (
        in_range
        and np.isfinite(scaled).all()
        and (np.linalg.eigvalsh(scaled)[..., 0] > REACH * np.linalg.norm(off, axis=-1).max(-1)).all()
    ):
        raise Discard("implied, as the matrix of a Cholesky factor must be clearly positive definite")


def _factor_of(panel: Any) -> Any:
    """Of the first columns of a matrix. By halves, so that all the steps together keep n²·log n values."""
    half, count = panel.shape[-1] // 2, panel.shape[-1]
    if not half:
        return panel / np.sqrt(panel[..., :1, :])
    left = _factor_of(panel[..., :half])
    right = _factor_of(panel[..., half:, half:] - left[..., half:, :] @ left[..., half:count, :].mT)
    above = np.zeros((*panel.shape[:-2], half, count - half), bool)
    return np.concatenate([left, np.concatenate([above, right], -2)], -1)


def lower_factor(a: Any, *, symmetric: bool = True) -> Any:
    """It reads the lower triangle. The gradient is for the whole matrix, and jax's is not made symmetric."""
    a = _square(a, "cholesky")
    if not a.size:
        return a
    _require_definite(a)
    count, factor = a.shape[-1], _factor_of(Tracked(stop(a.read())))

    def backward(grads: list[Any]) -> list[Any]:
        inner = factor.mT @ np.tril(grads[0])
        inner = np.where(np.eye(count, dtype=bool), inner / 2, np.tril(inner))
        grad = solve(factor.mT, solve(factor.mT, inner).mT).mT
        return [(grad + grad.mT) / 2 if symmetric else grad]

    return with_backward([factor], [a], backward)[0] if a.read().active else factor


@follows(np.linalg.cholesky)
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    return cholesky(a, lower=not upper)


def cholesky(a: Any, lower: bool = False, **ignored: Any) -> Any:
    """As scipy's, which gives the upper factor unless it is told otherwise."""
    return lower_factor(a) if lower else lower_factor(np.swapaxes(a, -1, -2)).mT


def cho_factor(a: Any, lower: bool = False, **ignored: Any) -> tuple[Any, bool]:
    return cholesky(a, lower), lower


def cho_solve(c_and_lower: tuple[Any, bool], b: Any, **ignored: Any) -> Any:
    factor, lower = c_and_lower
    return solve_triangular(factor, solve_triangular(factor, b, int(not lower), lower), int(lower), lower)


class Elimination(NamedTuple):
    # L below the diagonal, and U on and above it.
    packed: Any
    # The row that each step swaps with its own, and the order of the rows after all steps.
    swaps: np.ndarray
    order: np.ndarray


def _rows(a: Any, order: np.ndarray) -> Any:
    return np.take_along_axis(a, order[..., None], -2)


def _by_halves(panel: Any) -> Elimination:
    half = panel.shape[-1] // 2
    if not half:
        best, rows = abs(nominal(panel)).argmax(-2), np.arange(panel.shape[-2])
        order = np.where(rows == 0, best, np.where(rows == best, 0, rows))
        pivot, below = np.split(_rows(panel, order), [1], -2)
        return Elimination(np.concatenate([pivot, below / pivot], -2), best, order)
    left = _by_halves(panel[..., :half])
    corner, lower = np.split(left.packed, [half], -2)
    upper, rest = np.split(_rows(panel[..., half:], left.order), [half], -2)
    upper = solve_triangular(corner, upper, lower=True, unit_diagonal=True) if half > 1 else upper
    right = _by_halves(rest - lower @ upper)
    halves = [
        np.concatenate(each, -1) for each in ([corner, upper], [_rows(lower, right.order), right.packed])
    ]
    later = np.take_along_axis(left.order[..., half:], right.order, -1)
    swaps = np.concatenate([left.swaps, right.swaps + half], -1)
    return Elimination(np.concatenate(halves, -2), swaps, np.concatenate([left.order[..., :half], later], -1))


def eliminated(a: Any) -> Elimination:
    """With the truth's own pivots. A kernel may choose others, so use it only where that changes nothing."""
    a, rules = _square(a, "a determinant or an inverse"), current().rules
    if not a.size:
        return Elimination(a, *[np.zeros(a.shape[:-1], int)] * 2)
    factors = _by_halves(Tracked(widened(a.read(), mixed_in(nominal(a), rules) + rules.tiny)))
    # Libraries differ in what they make of a singular matrix, most of all in its gradient.
    lose(factors.packed, np.broadcast_to(nearly_singular(a)[..., None, None], a.shape))
    return factors


def _pivots_and_parity(a: Any) -> tuple[Any, np.ndarray]:
    packed, swaps, _ = eliminated(a)
    return np.diagonal(packed, 0, -2, -1), 1 - (swaps != np.arange(swaps.shape[-1])).sum(-1) % 2 * 2


@follows(np.linalg.det)
def det(a: Any, **ignored: Any) -> Any:
    pivots, parity = _pivots_and_parity(a)
    return np.prod(pivots, -1) * parity


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@follows(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    pivots, parity = _pivots_and_parity(a)
    return SlogdetResult(np.prod(np.sign(pivots), -1) * parity, np.sum(np.log(abs(pivots)), -1))
