"""Noisy reruns: the graph's values again, with each step disturbed by an error that a kernel may make there.

Unlike radii, these errors cancel where real ones do. The noise is a hash of the truth's own values, so the
result is a function of the case alone.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formats import FLOAT64, Format, nearest
from ..graph import patterns
from ..graph.ball import Ball, distance, finite_part, peak, radius_of, spread_to
from ..graph.node import PRIMITIVES, Node, read
from ..graph.rules import HEADROOM, REACH, Rules, flushes
from ..primitives.moves import positions_in
from .bound import Extra, ball_from, varied

# A step is disturbed by up to this many times its largest honest error, so that a rerun meets the branches
# and curvature that a kernel could. Its root mean square is then about four times that of real rounding.
GAIN = 3.0

# The estimate is this many spreads. With the gain, that is 12 spreads of honest errors.
SPREADS = 4.0

# A choice may go either way within this many spreads of its threshold.
JUMP_SPREADS = 2.0

# A root or a product that comes out this many times too large is made of its operand's errors.
SWAMPED = 4.0

_MIX, _STRIDE, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1342543DE82EF95), np.uint64(32)
# Values that agree in float32 are equal to a kernel.
_UNSEEN_BITS = np.uint64(29)


# The reruns of a step, as one array whose first axis counts them. A step that is not elementwise leaves a
# list, so that a move stays a view until something disturbs it.
Runs = np.ndarray | list[Any]


class _Reruns(NamedTuple):
    # The truth's value. Floats have no radius here, and integers and booleans that of their uncertainty.
    ball: Ball
    # The value in each rerun, or None where nothing has disturbed it.
    runs: Runs | None
    # For the result of additions, the sum of the sizes of all their terms.
    mass: Any = None
    # For scores less their maximum, and the exponential of that: how far they may be off if computed anew.
    drift: Any = None


@functools.cache
def _multipliers(step: str, count: int, rank: int) -> np.ndarray:
    numbers = np.random.PCG64(zlib.crc32(step.encode())).random_raw(count)
    return np.reshape(numbers | np.uint64(1), (count, *(1,) * rank))


def _mixed(bits: Any) -> Any:
    bits = bits * _MIX
    bits ^= bits >> _HALF
    return bits


def _draws(step: str, value: Any, count: int, *, by_position: bool = False) -> Any:
    """For each rerun and element, a number that is uniform over the int64.

    Equal values get equal errors, as they do in a kernel. Where that need not hold, as for two equal sums
    taken in different orders, every second rerun goes by the position too.
    """
    key = _mixed((np.asarray(value).view(np.uint64) >> _UNSEEN_BITS) + _STRIDE)
    multipliers = _multipliers(step, count, value.ndim)
    draws = key * multipliers
    if by_position:
        draws[1::2] = _mixed(key + positions_in(value.shape).astype(np.uint64) * _STRIDE) * multipliers[1::2]
    return draws.view(np.int64)


def spread_of(value: Any, runs: Runs) -> Any:
    """The mean square of the reruns' distances from the truth."""
    gaps = distance(np.asarray(runs), value)
    return np.square(gaps, out=gaps).sum(0) / len(runs)


def _lined_up(runs: Runs, rank: int) -> np.ndarray:
    """An operand's reruns, to be broadcast against a result of this rank."""
    array = np.asarray(runs)
    return array.reshape(len(array), *(1,) * (rank + 1 - array.ndim), *array.shape[1:])


def _within(state: _Reruns, spreads: float) -> Ball:
    """The truth's value, with a reach of so many spreads."""
    ball, runs = state.ball, state.runs
    if runs is None or not spreads:
        return ball
    radius = np.sqrt(spread_of(ball.value, runs)) * (spreads / REACH)
    return Ball(ball.value, radius, least=ball.least)


def _drift(node: Node, states: Sequence[_Reruns], rules: Rules) -> Any:
    """A softmax undoes an error that its scores share. A kernel that takes it as exp(score − lse), or
    computes the scores again for its backward pass, keeps what its registers lost."""
    if patterns.subtracts_maximum(node):
        (scores, runs, _, _), largest = states[0], node.args[1].value
        spread = 0.0
        if runs is not None and rules.kinks:
            spread = np.sqrt(spread_of(scores.value, runs)) / (GAIN * rules.unit)
            if rules.rescores:
                spread = spread * (rules.unit / rules.fine)
            elif rules.unit > rules.fine:
                # That spread is of one rounding of each term. The registers also round each partial sum.
                spread = spread * max(patterns.terms_of(patterns.core(node.args[0])), 1) ** 0.5
        return finite_part(spread + abs(scores.value) + abs(largest)) * rules.fine
    source = patterns.passed_on(node) or (node.args[0] if patterns.is_exp(node) else None)
    if source is None or node.op == "move" or source.value.shape != node.value.shape:
        return None
    return states[node.args.index(source)].drift


def _drifted(node: Node, drift: Any, logged: Container[Node]) -> Any:
    """The error that its scores' drift gives a softmax, or a sum of exponentials whose logarithm is taken.

    That sum stands for the lse, which a kernel rounds with the maximum in it.
    """
    if node.op == "divide":
        return finite_part(abs(node.value)) * drift
    if node.op == "sum" and node in logged:
        return PRIMITIVES["sum"].value(*node.params, finite_part(node.args[0].value) * drift)  # type: ignore[misc]
    return 0.0


def _mass(node: Node, states: Sequence[_Reruns]) -> Any:
    if node.op in ("add", "subtract"):
        return sum(abs(state.ball.value) if state.mass is None else state.mass for state in states)
    return node.params[0].pick(states[0].mass) if node.op == "move" and states[0].mass is not None else None


def _one_way(runs: Any, bias: Any) -> None:
    """An error that all elements share, which no sum of them averages out."""
    runs[1::2] += bias
    runs[::2] -= bias


def _in_proportion(size: Any, value: Any, runs: Any) -> Any:
    """An exponential may be far smaller in a rerun, and so is its rounding then. One of the truth's size
    would swamp the 1 in 1 + exp(−x), and keep a sigmoid shut that a kernel could open."""
    return np.where(np.isfinite(size) & (runs < value / SWAMPED), size * abs(runs / value), size)


def _disturbed(node: Node, runs: Any, count: int, size: Any, mass: Any, rules: Rules) -> Any:
    """`runs` is the step's value itself where its operands are exact."""
    row, value = PRIMITIVES[node.op], node.value
    if not peak(size) < np.inf:
        # What overflows is infinite in a kernel, which a later step may undo. In a gradient, only a
        # sigmoid does.
        # Anything else that is not judged could be anything.
        # A rerun may stay in range where the truth does not: exp(t), for a huge t of uncertain sign.
        largest = rules.limit / HEADROOM
        undone = not rules.kinks or node.op == "exp" or patterns.exp_beside_one(node) is not None
        overflows = (abs(value) > largest) & undone
        if node.op in ("matmul", "sum") and np.any(overflows):
            # Terms of the other sign may overflow first, and then the infinity has their sign.
            sizes = row.value(*node.params, *(abs(arg.value) for arg in node.args))  # type: ignore[misc]
            overflows &= sizes - abs(value) < largest
        lost, size = np.isinf(size), finite_part(size)
        beyond = np.where(abs(runs) > largest, runs * np.inf, runs)
        runs = np.where(lost, np.where(overflows, beyond, np.nan), runs)
    # At a tie both branches have a half. With equal errors, a gradient that is their difference would have
    # none.
    step = f"weight {node.params[1]}" if node.op == "weight" else node.op
    draws = _draws(step, value, count, by_position=row.sums or row.jumps)
    noise = np.where(draws > 0, size, -size) if row.jumps else draws * (size * (GAIN / 2.0**63))
    if mass is not None or (node.op == "multiply" and rules.unit == rules.fine):
        # A long loop over like values can round the same way at every step, and in another order, a sum's
        # steps are as large as all its terms.
        _one_way(noise, finite_part(value * rules.fine if mass is None else mass * (rules.sum_unit / 2)))
    noise += runs
    return noise


def _operand_format(node: Node, rules: Rules) -> Format | None:
    """The format to which the reruns round a product's operands, in place of allowing the worst of each term.

    A product with a vector keeps the worst case: it is mostly a step of a recurrence, which a kernel takes in
    chunks, with other products than the truth's. So does a format that operands may overflow or underflow.
    """
    if node.op != "matmul" or (target := rules.matmul) is None:
        return None
    if any(1 in arg.value.shape[-2:] for arg in node.args):
        return None
    return target if rules.operand_unit and flushes(target) else None


def _as_rounded(value: Any, runs: Runs, target: Format) -> Any:
    """An operand in each rerun, with the three things that a narrow format does to it.

    It erases the differences of near values. Those that it makes equal share one error, which a factor that
    a kernel applies first could make any. And truncation shrinks every term, which no sum averages out. It
    also parts values on the two sides of a round number, so every second rerun has its groups.
    """
    value = finite_part(value)
    rounded, size = nearest(value, target), value * target.unit_roundoff
    shared, size = rounded - value - size / 2, size * (GAIN / 2.0**63)
    dropped = np.uint64(FLOAT64.mantissa_bits - target.mantissa_bits)
    truncated = (np.asarray(value).view(np.uint64) >> dropped << dropped).view(np.float64)
    draws = _draws("operand", rounded, len(runs))
    draws[1::2] = _draws("operand", truncated, len(runs))[1::2]
    return np.asarray(runs) + shared + draws * size


def _with_other_branch(node: Node, runs: Any, given: list[Any], uncertain: Any) -> Any:
    """Reruns take the truth's branch of a `where`. A kernel that takes the other has that one's error, which
    for a leaky ReLU just below zero is a hundred times as large."""
    chosen, x, y = (arg.value for arg in node.args)
    errors = np.where(chosen, given[2] - y, given[1] - x)
    return runs + np.where(uncertain, finite_part(errors), 0.0)


def _elementwise(node: Node, columns: list[Runs | None], count: int, operands: list[Ball]) -> Any:
    value, function = node.value, PRIMITIVES[node.op].value
    assert function is not None
    if node.op == "adjust" and columns[0] is not None:
        return columns[0]  # its other arguments only inform its radius
    given = [
        arg.value if column is None else _lined_up(column, value.ndim)
        for arg, column in zip(node.args, columns, strict=True)
    ]
    runs = spread_to(function(*node.params, *given), (count, *value.shape))
    if node.op == "where" and operands[0].radius is not None:
        return _with_other_branch(node, runs, given, operands[0].radius > 0)
    if patterns.is_log(node) and not patterns.is_log_sum_exp(node):
        # An operand that is off by its own size may be zero, however mild the reruns' logarithms are.
        return np.where(abs(runs - value) > 1, np.nan, runs)
    if node.op == "function" and (to_pole := node.params[0].to_pole):
        operand = node.args[0].value
        return np.where(2 * abs(given[0] - operand) > to_pole(operand), np.nan, runs)
    return runs


def _unless_swamped(root: Any, runs: Any) -> Any:
    """The variance of a large constant row is all noise here, and divides that noise away. A kernel may have
    the variance exact, and its registers' error in the deviations alone."""
    return np.where((runs > SWAMPED * root) & (root > 0), root, runs)


def _parted(value: Any, runs: list[Any]) -> list[Any]:
    """One operand's error is shared by a row of products. Where it swamps them, a cap such as tanh takes all
    to one end, and their softmax shows nothing. In a kernel that error may cancel and leave the other's,
    so in every second rerun each such product is off in a direction of its own."""
    reach = np.maximum(SWAMPED * abs(value), 1.0)
    for at in range(1, len(runs), 2):
        if (swamped := abs(runs[at] - value) > reach).any():
            turned = _draws(f"swamped {at}", value, 2, by_position=True)[1] > 0
            runs[at] = np.where(swamped & turned, 2 * value - runs[at], runs[at])
    return runs


def _one_by_one(node: Node, columns: list[Runs | None], count: int, narrow: Format | None) -> list[Any]:
    function, values = PRIMITIVES[node.op].value, [arg.value for arg in node.args]
    assert function is not None
    given = [[value] * count if each is None else each for value, each in zip(values, columns, strict=True)]
    if narrow:
        given = [_as_rounded(value, each, narrow) for value, each in zip(values, given, strict=True)]
    runs = [function(*node.params, *arrays) for arrays in zip(*given, strict=True)]
    return _parted(node.value, runs) if narrow else runs


def reruns(
    nodes: Sequence[Node],
    targets: Collection[Node],
    rules: Rules,
    count: int,
    extra: Extra | None = None,
    *,
    wary: bool = False,
) -> dict[Node, Runs | None]:
    """Noise never lands exactly on a pole, as a kernel's rounding can. So `wary` reruns are NaN wherever a
    step has a pole or the end of its range within the estimate of its operands."""
    rules, unrounded = varied(rules, typical=True), varied(rules, typical=True, matmul=None)
    logged = {patterns.under_log(node) for node in nodes if patterns.is_log(node)}
    vanished: set[Node] = set()  # quotients by an overflowed divisor, and what is made of them

    @functools.lru_cache(maxsize=8)
    def rounding_of(node: Node) -> Any:
        size = finite_part(abs(node.value)) * (rules.unit * GAIN / 2.0**63)
        return _draws("factor", node.value, count) * size

    def as_factor(node: Node, runs: Runs | None) -> Any:
        """A kernel may scale an operand of a matrix product and round it. A computed one has that error."""
        if runs is None:
            return node.value + rounding_of(node)
        source = patterns.core(node)  # an upstream gradient has reruns, but no error in them
        return np.asarray(runs) + rounding_of(node) if source.op == "input" and source.is_gradient else runs

    def step(node: Node, *states: _Reruns) -> _Reruns:
        row, narrow = PRIMITIVES[node.op], _operand_format(node, rules)
        operands = [_within(state, JUMP_SPREADS * row.jumps) for state in states]
        own = ball_from(unrounded if narrow else rules, extra, node, *operands)
        if node.value.dtype.kind != "f":
            return _Reruns(own, None)
        columns = [
            as_factor(arg, state.runs) if node.op == "matmul" else state.runs
            for arg, state in zip(node.args, states, strict=True)
        ]
        if vanished and not vanished.isdisjoint(node.args):
            vanished.add(node)
        runs: Any = None
        follows = row.value is not None and not (row.jumps or row.restarts)
        if follows and any(column is not None for column in columns):
            if row.elementwise:
                runs = _elementwise(node, columns, count, operands)
                if node.op == "sqrt" and rules.exact_variance:
                    runs = _unless_swamped(node.value, runs)
            else:
                runs = _one_by_one(node, columns, count, narrow)
                if rules.kinks and patterns.sums_a_softmax(node):
                    # A loss's backward pass takes p − q for p·Σq − q, so an error that q's terms share stays.
                    runs[1::2] = [node.value] * (count // 2)
        mass = _mass(node, states) if rules.unit <= rules.sum_unit * HEADROOM else None
        if own.radius is not None:
            size, drifted = own.radius, None
            if node.op in ("divide", "sum") and states[0].drift is not None:
                size = size + (drifted := _drifted(node, states[0].drift, logged))
            undisturbed = node.value if runs is None else np.asarray(runs)
            if runs is not None and (patterns.is_exp(node) or patterns.exp_beside_one(node) is not None):
                size = _in_proportion(size, node.value, undisturbed)
            if node.op == "divide" and columns[1] is not None and np.isinf(columns[1]).any():
                vanished.add(node)
            if node in vanished and node.op in ("divide", "multiply", "adjust"):
                # Such a zero is exact. A rounding of the truth's size could be scaled up, and then clamped.
                size = np.where(undisturbed == 0, 0.0, size)
            runs = _disturbed(node, undisturbed, count, size, mass, rules)
            if drifted is not None and rules.kinks and not rules.rescores:
                # Sums of a few distinct values all round one way, and in another order they do not.
                _one_way(runs, drifted / 2)
            if own.least >= 0:
                np.abs(runs, out=runs)
        if wary and runs is not None:
            worst = ball_from(rules, extra, node, *(_within(state, SPREADS) for state in states))
            runs = np.where(np.isinf(radius_of(worst)), np.nan, runs)
        ball = Ball(node.value, least=own.least, whole=None if runs is None else False)
        return _Reruns(ball, runs, mass, _drift(node, states, rules))

    return {node: state.runs for node, state in read(nodes, targets, step).items()}
