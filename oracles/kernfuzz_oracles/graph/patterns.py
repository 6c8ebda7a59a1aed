"""Formulas that kernels are known to compute in another way, recognised by the shape of the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .node import Node

# A sum of exponentials is recognised through this many additions. A loop has one in its latest term.
SUM_DEPTH = 4


def unmoved(node: Node) -> Node:
    """A move's source is never a move."""
    return node.args[0] if node.op == "move" else node


def is_mask(node: Node) -> bool:
    """Zeros and ones, wherever it has no radius."""
    node = unmoved(node)
    if node.op == "constant":
        return bool(node.params[0] == "b")
    return node.op == "weight" or (node.op == "float" and node.args[0].value.dtype.kind == "b")


def passed_on(node: Node) -> Node | None:
    """The argument whose values a step only moves, masks or declares something of."""
    if node.op in ("move", "adjust", "shield") or (node.op in ("assemble", "total") and len(node.args) == 1):
        return node.args[0]
    if node.op == "where" and (node.args[1].constant or node.args[2].constant):
        return node.args[2 if node.args[1].constant else 1]
    if node.op == "multiply" and (is_mask(node.args[0]) or is_mask(node.args[1])):
        return node.args[1 if is_mask(node.args[0]) else 0]
    return None


def core(node: Node) -> Node:
    """The step that made the values."""
    while (source := passed_on(node)) is not None:
        node = source
    return node


def is_exp(node: Node) -> bool:
    node = core(node)
    return node.op == "exp" or (node.op == "function" and node.params[0].function is np.exp2)


def subtracts_maximum(node: Node) -> bool:
    """Scores less their largest, as a softmax begins. It may be a running one, or have a floor."""
    if node.op != "subtract":
        return False
    largest = core(node.args[1])
    floored = largest.op == "extreme" and any(core(arg).op == "max" for arg in largest.args)
    return largest.op == "max" or floored or is_running_maximum(largest)


def sums_from_the_top(node: Node) -> bool:
    """A softmax's divisor: the sum of exponentials of scores, less their largest in that same row."""
    terms = node.args[0]
    if terms.op != "exp" or not subtracts_maximum(shifted := core(terms.args[0])):
        return False
    return shifted.args[1].value.shape == node.value.shape and not (terms.value.max(node.params[0]) < 1).any()


def is_softmax(node: Node) -> bool:
    """Weights of attention, normalised or not."""
    node = core(node)
    return is_exp(node.args[0] if node.op == "divide" else node)


def _sums_to_one(terms: Node, axes: tuple[int, ...], depth: int = 6) -> bool:
    """A whole softmax along these axes, but for factors that are the same all along them."""

    def is_even(factor: Node) -> bool:
        return not np.ptp(np.broadcast_to(factor.value, terms.value.shape), axes).any()

    if not (depth and terms.value.size):
        return False
    if is_softmax(terms):
        return bool(np.allclose(terms.value.sum(axes), 1))
    if terms.op in ("negative", "adjust", "shield"):
        return _sums_to_one(terms.args[0], axes, depth - 1)
    ways = {"multiply": (terms.args, terms.args[::-1]), "divide": (terms.args,)}.get(terms.op, ())
    return any(
        x.value.shape == terms.value.shape and _sums_to_one(x, axes, depth - 1) and is_even(y)
        for x, y in ways
    )


def sums_a_softmax(node: Node) -> bool:
    """Σ g·q for one factor g, which is g. A softmax's own divisor is no such sum."""
    return node.op == "sum" and not is_softmax(node.args[0]) and _sums_to_one(node.args[0], node.params[0])


def is_sum_of_exp(node: Node, depth: int = SUM_DEPTH) -> bool:
    node = core(node)
    if depth and node.op in ("add", "subtract", "sum", "cumsum", "scatter"):
        return any(is_exp(arg) or is_sum_of_exp(arg, depth - 1) for arg in node.args)
    return False


def is_log(node: Node) -> bool:
    return node.op == "function" and node.params[0].function in (np.log, np.log2, np.log10)


def under_log(node: Node) -> Node:
    """What a logarithm is taken of. jax and scipy take a sum's magnitude, as its weights may be negative."""
    operand = core(node.args[0])
    return core(operand.args[0]) if operand.op == "absolute" else operand


def is_log_sum_exp(node: Node) -> bool:
    node = unmoved(node)
    return is_log(node) and is_sum_of_exp(under_log(node))


def _joins_paths(node: Node) -> bool:
    """With a constant, `logaddexp` is a softplus."""
    node = core(node.args[0] if node.op == "negative" else node)
    joins = node.op == "function" and node.params[0].function is np.logaddexp
    return joins and not any(arg.constant for arg in node.args)


def _is_log_probability(node: Node, depth: int = SUM_DEPTH) -> bool:
    node = core(node)
    if node.op in ("add", "subtract", "negative"):
        return bool(depth) and any(_is_log_probability(arg, depth - 1) for arg in node.args)
    return is_log(node)


def extends_path(node: Node) -> bool:
    """Whether an addition sums the log-probabilities along a path, as a loss over alignments does."""
    return any(map(_joins_paths, node.args)) or all(map(_is_log_probability, node.args))


def exp_beside_one(node: Node, op: str = "add") -> Node | None:
    """The exponential in 1 + exp(t), or in a difference of those two."""
    if node.op == op:
        for one, other in (node.args, node.args[::-1]):
            if other.op == "exp" and one.constant and one.value.ndim == 0 and one.value == 1:
                return other
    return None


def scaled_sums(node: Node) -> list[Node]:
    """The sums that a step multiplies or divides, as a mean does."""
    operands = map(unmoved, node.args) if node.op in ("multiply", "divide") else ()
    return [arg for arg in operands if arg.op == "sum"]


def is_mean_of(node: Node, x: Node) -> bool:
    return any(core(total.args[0]) is core(x) for total in scaled_sums(unmoved(node)))


def top_scores(nodes: Sequence[Node]) -> list[Node]:
    """The maxima of matrix products, as attention takes them."""
    products: set[Node] = set()
    for node in nodes:
        if node.op == "matmul" or not products.isdisjoint(node.args):
            products.add(node)
    return [node for node in nodes if node.op == "max" and node in products]


def is_running_maximum(node: Node) -> bool:
    """The greater of two computed values, as a loop keeps to stabilise its exponentials."""
    node = core(node)
    return node.op == "extreme" and not any(arg.constant for arg in node.args)


def terms_of(node: Node) -> int:
    """How many terms each element has, for a sum or a matrix product that is at most scaled by a number."""
    node = unmoved(node)
    if node.op in ("multiply", "divide") and not (node.args[0].value.ndim and node.args[1].value.ndim):
        node = unmoved(node.args[0 if node.args[0].value.ndim or node.op == "divide" else 1])
    if node.op == "matmul":
        return int(node.args[0].value.shape[-1])
    return node.args[0].value.size // max(node.value.size, 1) if node.op == "sum" else 0


def is_rounded(node: Node) -> bool:
    """Integers in the kernel too, though perhaps not the same ones."""
    node = unmoved(node)
    if node.op == "extreme":
        first, second = sorted(node.args, key=lambda arg: arg.constant)
        return second.constant and bool((np.rint(second.value) == second.value).all()) and is_rounded(first)
    return node.op == "staircase" and node.params[0] in (np.floor, np.ceil, np.rint, np.trunc)


def is_wave(node: Node) -> bool:
    return node.op == "function" and node.params[0].function in (np.sin, np.cos)


def is_constant_wave(node: Node) -> bool:
    """The sine or cosine of a constant."""
    node = unmoved(node)
    return is_wave(node) and node.args[0].constant
