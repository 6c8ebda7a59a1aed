"""What tensor cores lose beyond the roundings of a float32 sum.

They line up a block of products, and the sum so far, by the largest exponent among them, and drop the bits
that fall off the end. The figures are an H100's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..formats import FLOAT32, Format
from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import PRIMITIVES, Node
from ..graph.rules import REACH, Rules, flushes
from .bound import Extra

# The products of one instruction, at most.
BLOCK = 32
# The bits that are kept below the largest exponent. For float16 an H100 keeps 25, and older GPUs fewer.
FP8_BITS, FLOAT16_BITS = 13, 23
# A careful kernel moves its fp8 sums to float32 registers after this many terms.
PROMOTION = 128
# Three tf32 products drop the product of the low parts, and the last bit of each low part.
SPLIT_ROUNDINGS = 3
# The moves, conversions and scalings through which an operand is still known to be narrow.
MOST_STEPS = 12


class _Operand(NamedTuple):
    format: Format
    # Its magnitudes as the hardware ranks them: a subnormal has the exponent of the smallest normal number.
    ranked: Any


def _held_in(target: Format, value: Any) -> _Operand:
    size = abs(finite_part(value))
    return _Operand(target, np.where(size > 0, np.maximum(size, target.smallest_normal), 0.0))


def _narrow(node: Node, steps: int = MOST_STEPS) -> _Operand | None:
    """If it is stored in fp8 or float16, perhaps with a scale that a kernel applies after the product."""
    if node.op in ("input", "cast"):
        return None if flushes(node.params[0]) else _held_in(node.params[0], node.value)
    if not steps or node.op not in ("move", "adjust", "shield", "multiply", "divide"):
        return None
    candidates = node.args if node.op == "multiply" else node.args[:1]
    found = [(each, arg) for arg in candidates if (each := _narrow(arg, steps - 1))]
    if not found:
        return None
    operand, source = min(found, key=lambda pair: pair[0].format.mantissa_bits)
    if node.op in ("adjust", "shield"):
        return operand
    arrays = (operand.ranked if arg is source else abs(arg.value) for arg in node.args)
    return _Operand(operand.format, finite_part(PRIMITIVES[node.op].value(*node.params, *arrays)))  # type: ignore[misc]


def _is_fp8(operand: _Operand) -> bool:
    return operand.format.exponent_bits + operand.format.mantissa_bits < 8


def _blocks(count: int) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, count, BLOCK)]


def _largest_term(x: Any, y: Any, block: slice) -> Any:
    """No less than it, and seldom half as much again."""
    return finite_part((x[..., block] ** 4 @ y[..., block, :] ** 4) ** 0.25)


def _by_product(nodes: Sequence[Node], error_of: Callable[[Node], Any]) -> Extra | None:
    found = ((node, error_of(node)) for node in nodes if node.op == "matmul")
    errors = {node: error for node, error in found if error is not None and np.any(error)}

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        return widen(ball, errors[node] / REACH) if node in errors else ball

    return extra if errors else None


def subnormal_operands(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """A subnormal float16 operand makes its product look larger than it is, so the others lose more bits."""
    usual = next((each for each in (rules.matmul, rules.compute) if each and not flushes(each)), None)

    def error_of(node: Node) -> Any:
        x, y = (_narrow(arg) or (_held_in(usual, arg.value) if usual else None) for arg in node.args)
        if x is None or y is None or (_is_fp8(x) and _is_fp8(y)):
            return None
        left, right = (abs(finite_part(arg.value)) for arg in node.args)
        if (x.ranked <= left).all() and (y.ranked <= right).all():
            return None
        blocks = _blocks(count := left.shape[-1])
        raised = sum(_largest_term(x.ranked, y.ranked, at) - _largest_term(left, right, at) for at in blocks)
        return np.maximum(raised, 0.0) * (min(count, BLOCK) * 2.0**-FLOAT16_BITS)

    return _by_product(nodes, error_of)


def fp8_sums(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """Terms are cut towards zero, so the losses of one sign take back those of the other."""
    never_promoted = rules.accumulate.mantissa_bits <= FP8_BITS

    def error_of(node: Node) -> Any:
        x, y = map(_narrow, node.args)
        if x is None or y is None or not (_is_fp8(x) and _is_fp8(y)):
            return None
        left, right = (finite_part(arg.value) for arg in node.args)
        error = total = np.zeros(node.value.shape)
        for block in _blocks(left.shape[-1]):
            before: Any = total if never_promoted or block.start % PROMOTION else 0.0
            signs = np.sign(left[..., block]), np.sign(right[..., block, :])
            one_way = (abs(signs[0]) @ abs(signs[1]) + abs(signs[0] @ signs[1])) / 2
            top = np.maximum(_largest_term(x.ranked, y.ranked, block), abs(before))
            total = before + left[..., block] @ right[..., block, :]
            error = error + (one_way + 1) * top + abs(total)
        return error * 2.0**-FP8_BITS

    return _by_product(nodes, error_of)


def split_products(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """A float32 product that is made of three in tf32. A long sum's own budget covers that already."""

    def error_of(node: Node) -> Any:
        if patterns.terms_of(node) >= BLOCK:
            return None
        left, right = (abs(finite_part(arg.value)) for arg in node.args)
        return left @ right * (REACH * SPLIT_ROUNDINGS * rules.fine)

    return _by_product(nodes, error_of) if rules.compute == FLOAT32 and not rules.operand_unit else None
