"""The table of allowances: every reason for which a result outside its budget still passes.

They are tried in order, and only after a failure. docs/judging.md has an example of each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .expected import Expected, ask, budget_of
from .formats import format_of, is_float
from .graph.ball import distance, finite_part
from .graph.rules import JUMP, REACH

# Dividing and multiplying back rounds twice, and each factor may be rounded. From a sum of two million in
# float32, that is more than ½.
RESCALING_ROUNDINGS = 4


@attrs.frozen
class Allowance:
    name: str
    # (expected, the kernel's result, the radius so far) → a radius that may be used instead, or None.
    radius: Callable[[Expected, np.ndarray, Any], Any]
    # Whether it applies to an output that is judged by the budget, and to one with a plain tolerance.
    with_budget: bool = True
    with_tolerance: bool = True
    # Where it is the budget of the same steps with larger errors: the question that gives that budget.
    question: str = ""
    # Where it lets a result be NaN or infinite, if that does not come from the reruns of its `question`.
    nonfinite: Callable[[Expected], Any] | None = None
    # Whether that comes from the plain reruns.
    by_plain_reruns: bool = False
    # Whether it is for exact elements, and gives nothing where the result is far off.
    for_exact: bool = False

    def lets_overflow(self, expected: Expected, largest: float) -> Any:
        """The elements that may be NaN or infinite by it, in an output that holds at most `largest`."""
        if self.nonfinite:
            return np.False_ if (where := self.nonfinite(expected)) is None else where
        budget = budget_of(expected) if self.by_plain_reruns else ask(expected, self.question)
        return budget.may_exceed(largest) if budget else np.False_


def _wider(name: str, question: str) -> Allowance:
    def radius(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
        return (budget := ask(expected, question)) and budget.confirmed

    return Allowance(name, radius, with_tolerance=False, question=question)


def _anything(where: Any) -> Any:
    return np.where(where, np.inf, 0.0) if where is not None and np.any(where) else None


def _nonfinite(name: str, where: Callable[[Expected], Any]) -> Allowance:
    """NaN and infinity are legal at these elements. A finite result must still be right."""

    def radius(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
        odd = ~np.isfinite(got)
        excused = where(expected) if odd.any() else None
        return None if excused is None else _anything(excused & odd)

    return Allowance(name, radius, nonfinite=where)


def _in_float16(question: str) -> Callable[[Expected], Any]:
    return lambda expected: ask(expected, question) if ask(expected, "in float16") else None


def _vanished(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
    """The quotient itself is the truth or zero. What is made of several such lies anywhere between."""
    radius = None
    for value in ask(expected, "vanished") or ():
        gap = np.where((value == 0) & (got != 0), 0.0, JUMP * distance(value, expected.value))
        radius = gap if radius is None else np.maximum(radius, gap)
    return None if radius is None else radius + so_far


def _rounded_option(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
    return (wider := ask(expected, "option")) and wider(so_far)


def _rescaled(expected: Expected, dtype: np.dtype[Any], so_far: Any) -> Any:
    """The radius that the same steps have on other numbers, cut so that one dropped term still shows."""
    ball = (budget := budget_of(expected)) and budget.results.balls[budget.node]
    if not (ball and ball.exact and ball.whole and ball.radius is not None):
        return None
    rounding = abs(expected.value) * format_of(dtype).unit_roundoff
    least = RESCALING_ROUNDINGS * rounding if dtype.itemsize >= 4 else 0
    return np.minimum(np.maximum(0.5 - rounding, least) / REACH, ball.radius)


def _copied(expected: Expected, dtype: np.dtype[Any], so_far: Any) -> Any:
    """An output in 16 bits rounds such an error away."""
    if dtype.itemsize < 4 or not ask(expected, "piecewise"):
        return None
    share = RESCALING_ROUNDINGS * format_of(dtype).unit_roundoff / REACH
    return np.where(so_far == 0, abs(finite_part(expected.value)) * share, 0.0)


def _for_exact(name: str, room: Callable[[Expected, np.dtype[Any], Any], Any]) -> Allowance:
    """It widens only the elements that it excuses: triage takes a failure of an exact one as beyond doubt."""

    def radius(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
        if not is_float(got.dtype) or (wider := room(expected, got.dtype, so_far)) is None:
            return None
        allowed = REACH * wider + abs(expected.value) * format_of(got.dtype).unit_roundoff
        return np.where(abs(got.astype(np.float64) - expected.value) <= allowed, wider, 0.0)

    return Allowance(name, radius, with_tolerance=False, for_exact=True)


def _rescored(expected: Expected, got: np.ndarray, so_far: Any) -> Any:
    """NaN is excused only where that error overflows: a backward pass that forgot the maximum must fail."""
    radius = (budget := ask(expected, "rescored")) and budget.confirmed
    if radius is None or np.isfinite(got).all():
        return radius
    return np.where(np.isfinite(got), radius, np.where(ask(expected, "vast scores"), np.inf, 0.0))


ALLOWANCES = (
    # Near the ends of the range, x / s · w and x · (w / s) overflow and underflow in different places.
    Allowance(
        "regrouped product",
        lambda expected, got, so_far: expected.regrouped and expected.regrouped(),
        with_tolerance=False,
        question="regrouped",
    ),
    # A kernel finds an interpolation weight from a coordinate in float32, whose error grows with the image.
    _wider("interpolation weight", "interpolated"),
    # A kernel takes β = 0.999 as a float32, so its 1 − β is off by 200 roundings.
    Allowance("rounded option", _rounded_option, with_tolerance=False),
    # Sums and products of whole numbers are exact, unless a kernel divides and multiplies back on the way.
    _for_exact("rescaled integers", _rescaled),
    # A piecewise function is x itself on one side, where a kernel's one formula for both sides rounds.
    _for_exact("copied branch", _copied),
    # At a kink or a tie any subgradient is right. The budget has that already, and a plain tolerance has not.
    Allowance("kink", lambda expected, got, so_far: expected.leeway and expected.leeway(), with_budget=False),
    # The reruns settle each tie or rounding boundary by a coin, and a kernel settles them all by one rule.
    _wider("like choices", "choices"),
    # One output is infinite as it is stored, and a kernel may compute other results from what it stored.
    Allowance(
        "stored overflow",
        lambda expected, got, so_far: _anything(ask(expected, "stored")),
        nonfinite=lambda expected: ask(expected, "stored"),
    ),
    # A divisor beyond the range of compute is infinite once it is rounded.
    Allowance("vanished quotient", _vanished, with_tolerance=False),
    # A backward pass takes exp(score − lse) from operands that it scales and rounds, and the forward's lse.
    Allowance(
        "recomputed scores",
        _rescored,
        with_tolerance=False,
        question="rescored",
        nonfinite=lambda expected: ask(expected, "rescored") and ask(expected, "vast scores"),
    ),
    # Blocks of a softmax are merged by a sigmoid s, and autodiff takes its slope as s · (1 − s).
    _wider("merged blocks", "merged"),
    # Attention's backward pass reads its output, which has the roundings of a long sum.
    _wider("summed output", "mean"),
    # Linear attention with states never forms the scores q·k, so their errors do not cancel.
    _wider("unformed scores", "states"),
    # A chunked form adds a chunk's terms at once. For tokens that are alike, the terms or their roundings
    # fall one way, while the truth's loop corrects each at the next step, so the reruns do not show them.
    _wider("repeated tokens", "repeated"),
    # A recurrence that takes back what its state holds also takes back that state's error. A chunked form
    # adds the old state and its corrections at once, and keeps their roundings.
    _wider("cancelled state", "cancelled"),
    # A chunked form takes a decay from the running sum of the log gates, which is rounded at its own size.
    _wider("summed gates", "summed"),
    # A recurrent form of a fading softmax takes each step's decay from a running exponent, and rounds that.
    _wider("running exponent", "stepped"),
    # A chunked form takes a gate's gradient as a difference of rounded products, however small it comes out.
    _wider("cancelled gate", "gate"),
    # A chunked form turns queries and keys by the running sum of the angles, and rounds them so.
    _wider("summed angles", "turned"),
    # A norm taken as x · scale + (bias − mean · scale) keeps a rounding of x · scale, however small x − mean.
    _wider("constant row", "constant"),
    # Tensor cores line up products by their operands' exponents, and a subnormal's is larger than it is.
    _wider("subnormal operand", "subnormal"),
    # On fp8 operands they keep 13 bits below the largest term, and no kernel can ask for more.
    _wider("fp8 sums", "fp8"),
    # Three products in tf32 stand in for one in float32, and lose its last two or three bits.
    _wider("split product", "split"),
    # Rounding may take a step to a pole or out of range. It widens no budget, which is then infinite already.
    Allowance("unsteady step", lambda expected, got, so_far: None, by_plain_reruns=True),
    # A computed operand of a matrix product is rounded to float16, and does not fit.
    _nonfinite("float16 operand", _in_float16("narrow operand")),
    # Autograd keeps each gradient on the way in float16, and one does not fit.
    _nonfinite("float16 gradient", _in_float16("narrow gradient")),
    # The truth spells a sigmoid with an exp that overflows, and autograd multiplies that by zero.
    _nonfinite("spelled sigmoid", lambda expected: ask(expected, "spelled sigmoid")),
    # The inputs that an element depends on are so large that each way to arrange it overflows somewhere.
    _nonfinite("extreme inputs", lambda expected: expected.may_overflow and expected.may_overflow()),
)

# These two choose among right answers, so the comparison applies them before it measures.
TIED_INDEX, ANY_WINNER = "tied index", "any winner"
