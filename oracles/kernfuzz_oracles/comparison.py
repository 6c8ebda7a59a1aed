"""Holding a kernel's output against what was expected of it."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from .allowances import ALLOWANCES, ANY_WINNER, TIED_INDEX
from .budget import Budget, Stretched
from .expected import Expected, ask, budget_of
from .formats import FLOAT64, Format, format_of, is_float, nearest, spacing
from .graph.ball import Ball, peak
from .graph.rules import HEADROOM, REACH, flushes
from .primitives.ordering import Ties
from .winners import MIXED, Contest

# Enough elements for a median that is good to a few percent.
SLACK_SAMPLE = 256

# Beside this share of inexact elements, exact ones are left out of that median: the copied part of a rotary
# embedding says nothing of the rest. Fewer are exceptions, as the ties of a quantiser are.
INEXACT_SHARE = 0.125

# Two budgets that each come from a few reruns can differ by less than this factor by chance.
MUCH_WIDER = 3

# Frameworks convert float64 to 16 bits through float32, which can move a value this far past a tie.
DOUBLE_ROUNDING = 1 + 2.0**-12


@attrs.frozen(eq=False)
class Comparison:
    """The verdict on one output: whether it `failed`, and the `ratios` of error to budget."""

    # Each element's error over its allowed error. Above 1 is wrong.
    ratios: np.ndarray
    allowed: np.ndarray
    # The largest ratio and where it is, or 0 and None when there are no elements.
    ratio: float
    worst: tuple[int, ...] | None
    # The worst element is wrong, and it or its truth is NaN or infinite.
    nonfinite: bool
    # How many elements would have failed had they been zero, or are zero in truth.
    judged: int
    # The truth, with the winners that the kernel chose.
    value: np.ndarray
    # For any_winner, by contested row: the update that won, −1 for a mixture, −2 for none of them.
    winners: dict[int, int] | None = None
    mixed: bool = False
    # The names of the allowances without which more elements would be wrong.
    allowances: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    # The failure rests on the reruns' estimate: no element is beyond the bound, or they decided a ranking.
    estimated: bool = attrs.field(default=False, kw_only=True)
    # It failed only because the gradients of tied maxima do not add up to the whole.
    unshared: bool = attrs.field(default=False, kw_only=True)

    @property
    def failed(self) -> bool:
        return self.ratio > 1

    @property
    def elements(self) -> int:
        return self.ratios.size

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return np.asarray(self.ratios > 1)

    @functools.cached_property
    def slack(self) -> float | None:
        """The median allowed error, as a share of the value, over judged elements that are not zero."""
        # An odd stride does not stay in one column of a tile.
        for stride in ((self.elements // SLACK_SAMPLE) | 1, 1):
            size, allowed = abs(self.value.flat[::stride].astype(np.float64)), self.allowed.flat[::stride]
            telling = (size > allowed) & (size < np.inf)
            shares = np.sort(allowed[telling] / size[telling])
            if np.count_nonzero(shares) > INEXACT_SHARE * shares.size:
                shares = shares[shares > 0]
            if shares.size:
                return float(shares[shares.size // 2])
        return None


@attrs.frozen
class _Tolerance:
    rtol: float
    atol: float


def _allowed(value: np.ndarray, size: np.ndarray, radius: Any, stored: Format | None) -> np.ndarray:
    """The budget, and the rounding of the output to its dtype."""
    if stored is None:
        return (
            np.zeros(value.shape) if radius is None else np.where(radius * REACH < 0.5, 0.0, radius * REACH)
        )
    floor = stored.smallest_normal if flushes(stored) else stored.smallest / 2
    if radius is not None:
        allowed = size * (stored.unit_roundoff / REACH)
        allowed += radius
        allowed *= REACH
        allowed += floor
        if not radius.size or radius.flat[radius.argmin()] > 0:
            return allowed
    exact = np.zeros(value.shape)
    if stored != FLOAT64:
        inexact = nearest(value, stored) != value
        exact = np.where(inexact, spacing(value, stored) * (DOUBLE_ROUNDING / 2), 0.0)
    if flushes(stored):
        exact = np.where(size < stored.smallest_normal, np.maximum(size, exact), exact)
    return exact if radius is None else np.where(radius == 0, exact, allowed)


def _integer_error(got: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Exact for 64-bit integers too, which float64 cannot tell apart."""
    error = abs(got.astype(np.float64) - value.astype(np.float64))
    return np.where(got == value, 0.0, np.maximum(error, 1.0))


def _measure(
    got: np.ndarray, ball: Ball, tolerance: _Tolerance | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each element's ratio, its allowed error, and the size of its truth. The arrays are not 0-d."""
    stored = format_of(got.dtype) if is_float(got.dtype) else None
    value = ball.value.astype(np.float64, copy=False)
    size = abs(value)
    if stored is None and ball.value.dtype.kind != "f":
        error = _integer_error(got, ball.value)
    else:
        error = got.astype(np.float64)
        error -= value
        np.abs(error, out=error)
    if tolerance is not None:
        allowed = size * tolerance.rtol + tolerance.atol
        allowed = allowed if ball.radius is None else allowed + REACH * ball.radius
    elif ball.radius is None and peak(error) == 0:
        return error, error, size
    else:
        allowed = _allowed(value, size, ball.radius, stored)
    ratios = error / allowed
    # An error that is NaN or infinite leaves no finite ratio. A format without infinity may saturate instead.
    if not peak(ratios) <= (FLOAT64.largest if stored is None or stored.has_infinity else 1):
        ratios[error == 0] = 0
        allowed = np.where(np.isfinite(value), allowed, 0.0)
        if ball.radius is not None:
            allowed[np.isinf(ball.radius)] = np.inf
        if stored is not None or ball.value.dtype.kind == "f":
            _judge_extremes(ratios, got.astype(np.float64), value, allowed, stored)
    return ratios, allowed, size


def _judge_extremes(
    ratios: np.ndarray, got: np.ndarray, value: np.ndarray, allowed: np.ndarray, stored: Format | None
) -> None:
    """Decide, in place, the elements that involve NaN, an infinity or the end of the output's range."""
    ratios[~(np.isfinite(got) & np.isfinite(value))] = np.inf
    legal = (got == value) | (np.isnan(got) & np.isnan(value)) | np.isinf(allowed)
    if stored is not None:
        for sign in (1, -1):
            furthest = sign * value + allowed
            beyond = furthest > stored.largest
            if stored.has_infinity:
                legal |= beyond & (got == sign * np.inf)
            else:
                legal |= beyond & (np.isnan(got) | (got == sign * stored.largest))
    ratios[legal] = 0


def is_close(got: np.ndarray, expected: Expected) -> bool:
    """Whether an output passes under any budget that it could have, which is far cheaper to tell."""
    budget, value = budget_of(expected), expected.value
    if budget is None or expected.alternatives is not None or not (got.ndim and is_float(got.dtype)):
        return False
    stored = format_of(got.dtype)
    with np.errstate(all="ignore"):
        error = got.astype(np.float64)
        error -= value
        np.abs(error, out=error)
        if value.dtype.kind == "f" and (share := budget.sure_share):
            excess = abs(value)
            excess *= -(REACH * share + stored.unit_roundoff)
            excess += error  # NaN where the truth is not finite
            # What underflows may be lost, but an exact zero has no error at all.
            lost = stored.smallest_normal if flushes(stored) else stored.smallest / 2
            if (most := peak(excess)) <= 0 or (most <= lost and (excess <= abs(value)).all()):
                return True
        return peak(error) == 0 or not _compare(got, expected, budget.least, None).failed


def compare(
    got: np.ndarray, expected: Expected, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Judge an output, in the dtype that the kernel gave it, by the budget or else by a plain tolerance."""
    got, budget = np.asarray(got), budget_of(expected)
    if got.shape != expected.value.shape:
        raise ValueError(f"the output has shape {got.shape}, and its truth {expected.value.shape}")
    tolerance = None if rtol is None and atol is None else _Tolerance(rtol or 0.0, atol or 0.0)
    with np.errstate(all="ignore"):
        if tolerance is not None and expected.value.dtype.kind == "f":
            radius = None if expected.unspecified is None else np.where(expected.unspecified, np.inf, 0.0)
            return _with_allowances(got, expected, radius, tolerance)
        if budget is None:
            return _with_allowances(got, expected, expected.radius, tolerance)
        # The reruns wait until the bound is passed, and most of them until the first few are failed.
        comparison = _with_allowances(got, expected, budget.bound, tolerance)
        if comparison.failed and budget.results.decided_by_estimate:
            return attrs.evolve(comparison, estimated=True)
        if not comparison.failed and budget.screened is not budget.bound:
            comparison = _compare(got, expected, budget.screened, tolerance)
            if comparison.failed:
                comparison = _with_allowances(got, expected, budget.confirmed, tolerance)
                comparison = attrs.evolve(comparison, estimated=comparison.failed)
        for further in (_with_numbers, _with_whole_shares):
            comparison = comparison if comparison.failed else further(got, expected, comparison)
        return comparison


def widest(got: np.ndarray, expected: Expected, *, rtol: float | None, atol: float | None) -> np.ndarray:
    """The error allowed at each element with every rerun and allowance, of a result like this one."""
    tolerance = None if rtol is None and atol is None else _Tolerance(rtol or 0.0, atol or 0.0)
    budget, far = (
        budget_of(expected),
        np.where(got == 0, 0, np.where(expected.value > 0, -1, 99)).astype(got.dtype),
    )
    with np.errstate(all="ignore"):
        radius = budget.confirmed if budget else expected.radius
        for allowance in (each for each in ALLOWANCES if each.for_exact):
            so_far = np.zeros(got.shape) if radius is None else radius
            if (wider := allowance.radius(expected, expected.value.astype(got.dtype), so_far)) is not None:
                radius = np.asarray(np.maximum(so_far, wider))
        if tolerance is not None and expected.value.dtype.kind == "f":
            radius = None if expected.unspecified is None else np.where(expected.unspecified, np.inf, 0.0)
        return _with_allowances(far, expected, radius, tolerance).allowed


def latent(expected: Expected) -> tuple[str, float] | None:
    """The allowance that would widen a typical element's budget the most, if by much, and the share of its
    value that the element could then be off by. No pass needs to have used it."""
    budget, size = budget_of(expected), abs(expected.value)
    if budget is None or size.dtype.kind != "f" or budget.bound is None:
        return None
    if not (telling := (size > 0) & (size < np.inf)).any():
        return None

    def slack(of: Budget | Stretched) -> float:
        return float(np.median(REACH * of.screened[telling] / size[telling]))

    with np.errstate(all="ignore"):
        wider = ((each.name, ask(expected, each.question)) for each in ALLOWANCES)
        slacks = {name: slack(each) for name, each in wider if each is not None}
        name = max(slacks, key=slacks.__getitem__, default=None)
        return (name, slacks[name]) if name and slacks[name] > MUCH_WIDER * slack(budget) else None


def _with_allowances(
    got: np.ndarray, expected: Expected, radius: Any, tolerance: _Tolerance | None
) -> Comparison:
    comparison, used = _compare(got, expected, radius, tolerance), []
    for allowance in ALLOWANCES:
        if not comparison.failed:
            break
        if not (allowance.with_budget if tolerance is None else allowance.with_tolerance):
            continue
        so_far = np.zeros(got.shape) if radius is None else radius
        if (wider := allowance.radius(expected, got, so_far)) is not None:
            radius, before = np.asarray(np.maximum(so_far, wider)), np.count_nonzero(comparison.wrong)
            comparison = _compare(got, expected, radius, tolerance)
            if np.count_nonzero(comparison.wrong) < before:
                used.append(allowance.name)
    return attrs.evolve(comparison, allowances=(*comparison.allowances, *used)) if used else comparison


def _failing(comparison: Comparison, ratios: np.ndarray, **why: Any) -> Comparison:
    worst = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    return attrs.evolve(comparison, ratios=ratios, ratio=float(ratios.max()), worst=worst, **why)


def _with_numbers(got: np.ndarray, expected: Expected, comparison: Comparison) -> Comparison:
    """A bound that has piled up beyond the output's range admits any number. It is no reason for NaN or an
    infinity, which need an allowance there as anywhere."""
    if not is_float(got.dtype) or np.isfinite(got).all():
        return comparison
    largest = format_of(got.dtype).largest
    odd = ~np.isfinite(got) & (abs(comparison.value) < largest / HEADROOM) & (comparison.allowed > largest)
    if expected.unspecified is not None:
        odd &= ~expected.unspecified
    used = dict.fromkeys(comparison.allowances)
    # First those that need no reruns, and then the plain reruns.
    for allowance in sorted(ALLOWANCES, key=lambda each: (not each.nonfinite, not each.by_plain_reruns)):
        if odd.any() and (excused := odd & allowance.lets_overflow(expected, largest)).any():
            odd, used[allowance.name] = odd & ~excused, None
    if odd.any():
        return _failing(comparison, np.where(odd, np.inf, comparison.ratios), nonfinite=True, estimated=True)
    return attrs.evolve(comparison, allowances=tuple(used))


def shared_error(
    expected: Expected, dtype: np.dtype[Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """A gradient's positions that belong to tied maxima, their groups, and each group's allowed error."""
    if (tied := ask(expected, "tied")) is None or not is_float(dtype):
        return None
    value = expected.value.reshape(-1)[tied.members]
    radius = np.zeros(value.shape) if tied.radius is None else tied.radius.reshape(-1)[tied.members]
    # Shares are rounded, and one element may hold what the truth spreads over all.
    stored = format_of(dtype)
    each = REACH * radius + 4 * stored.unit_roundoff * abs(value) + stored.smallest_normal
    return tied.members, tied.groups, np.bincount(tied.groups, each)


def _with_whole_shares(got: np.ndarray, expected: Expected, comparison: Comparison) -> Comparison:
    if comparison.allowances or (shared := shared_error(expected, got.dtype)) is None:
        return comparison
    (members, groups, allowed), flat = shared, got.reshape(-1).astype(np.float64)
    # The shares of windows that overlap may cancel, so their own sizes count too.
    allowed = allowed + np.bincount(groups, abs(flat[members])) * format_of(got.dtype).unit_roundoff
    errors = abs(np.bincount(groups, flat[members] - expected.value.reshape(-1)[members]))
    over = np.where(np.isfinite(errors + allowed), errors / allowed, 0.0)[groups]
    if not (over > 1).any():
        return comparison
    ratios = np.array(comparison.ratios)
    ratios.reshape(-1)[members] = np.where(over > 1, over, ratios.reshape(-1)[members])
    return _failing(comparison, ratios, unshared=True)


def _compare(got: np.ndarray, expected: Expected, radius: Any, tolerance: _Tolerance | None) -> Comparison:
    shape, winners, mixed = got.shape, None, False
    ball, alternatives = Ball(expected.value, radius), expected.alternatives
    if isinstance(alternatives, Contest):
        ball, winners = alternatives.resolve(got, lambda rows, updates: _measure(rows, updates, tolerance)[0])
        mixed = not alternatives.elementwise and MIXED in winners.values()
    elif isinstance(alternatives, Ties):
        ball = Ball(np.where(alternatives.accepts(got), got, expected.value))
    other = alternatives is not None and not np.array_equal(ball.value, expected.value, equal_nan=True)
    used = ((TIED_INDEX if isinstance(alternatives, Ties) else ANY_WINNER),) if other else ()
    if not shape:
        got, ball = got[None], Ball(ball.value[None], None if ball.radius is None else ball.radius[None])
    ratios, allowed, size = _measure(got, ball, tolerance)
    if ratios.size == 0:
        return Comparison(ratios, allowed, 0.0, None, False, 0, ball.value, winners)
    worst = int(ratios.argmax())
    ratio = float(ratios.flat[worst])
    judged = np.count_nonzero(size > allowed)
    if judged < size.size:
        judged = np.count_nonzero((size > allowed) | (~(size > 0) & (allowed < np.inf)))
    finite = ratio <= 1 or (np.isfinite(float(got.flat[worst])) and np.isfinite(ball.value.flat[worst]))
    value = ball.value
    if not shape:
        ratios, allowed, value = (array.reshape(shape) for array in (ratios, allowed, value))
    index = tuple(map(int, np.unravel_index(worst, shape)))
    return Comparison(
        ratios, allowed, ratio, index, not finite, int(judged), value, winners, mixed, allowances=used
    )
