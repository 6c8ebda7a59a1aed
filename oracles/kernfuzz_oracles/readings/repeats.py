"""Tokens that are alike, whose terms a chunked form piles up and the truth's loop does not."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..graph import patterns
from ..graph.ball import finite_part, peak
from ..graph.node import Node
from .recurrences import CHUNK, corrects_itself

# Fewer equal steps than this are within the estimate.
FEWEST_REPEATS = 4

# From this cosine on, two keys are as good as equal: a chunk's products of them are all next to 1.
PARALLEL = 0.995

# A gradient's estimate is at least this many roundings, even where the loop forgets all but its last step.
ESTIMATE_ROUNDINGS = 16

# How many steps may scale or reshape a token's vector on its way into a product.
SCALING_DEPTH = 4


def _is_row(node: Node) -> bool:
    """Whether a loop could have read this from an array, as one token's vector."""
    if node.op != "move" or node.constant:
        return False
    return 1 < node.value.size <= node.args[0].value.size / FEWEST_REPEATS and bool(node.value.any())


def _rows_among(nodes: Iterable[Node]) -> Iterable[Node]:
    """Each once, in however many shapes it is read."""
    rows = filter(_is_row, nodes)
    return {(node.args[0], node.params[0].first, node.value.size): node for node in rows}.values()


def _unscaled(node: Node, depth: int = SCALING_DEPTH) -> Iterator[Node]:
    """The node, and what it is a scaled copy of."""
    yield node
    if depth and node.op in ("multiply", "divide", "move", "adjust", "negative"):
        whole = [arg for arg in node.args if arg.value.size == node.value.size and not arg.constant]
        if len(whole) == 1:
            yield from _unscaled(whole[0], depth - 1)


def _factors(node: Node) -> tuple[Node, ...]:
    """The operands of a matrix product, however it is spelled."""
    if node.op == "sum" and (terms := patterns.core(node.args[0])).op == "multiply":
        return terms.args
    return node.args if node.op == "matmul" else ()


def _narrow_keys(factors: list[Node]) -> int:
    """Keys and queries of width 1 are all parallel. Values of that width would be the only such array."""
    moves = (node for node in factors if node.op == "move" and not node.constant)
    reads = {(node.args[0], node.params[0].first) for node in moves if node.value.size == 1}
    counts = sorted(collections.Counter(array for array, _ in reads).values())
    return counts[-2] if len(counts) > 1 else 0


def _directions(factors: list[Node]) -> list[np.ndarray]:
    """For each array whose rows enter products, such as the keys: those rows in turn, of unit length."""
    arrays: dict[tuple[Node, int], list[np.ndarray]] = collections.defaultdict(list)
    for node in _rows_among(factors):
        row = finite_part(node.value.ravel() / peak(abs(node.value)))
        arrays[node.args[0], row.size].append(row / (np.linalg.norm(row) or 1))
    return [np.array(rows) for rows in arrays.values()]


def _repeats_in(nodes: list[Node], directions: list[np.ndarray]) -> int:
    """The most rows of one array that are equal, or that point as the one before and enter a product."""
    equal = collections.Counter((node.args[0], node.value.tobytes()) for node in _rows_among(nodes))
    parallel = (int((abs((rows[1:] * rows[:-1]).sum(1)) > PARALLEL).sum()) for rows in directions)
    return max([0, *equal.values(), *parallel])


def _leaning(queries: np.ndarray, keys: np.ndarray) -> float:
    """The largest norm of a chunk's scores, beyond chance: n·c for n queries and keys of cosine c."""
    chance, most = 1 / keys.shape[1], 0.0
    for start in range(0, min(len(queries), len(keys)) - 1, CHUNK // 2):
        cosines = queries[start : start + CHUNK] @ keys[start : start + CHUNK].T
        others = ~np.eye(len(cosines), cosines.shape[1], dtype=bool)
        excess = np.square(cosines[others]).mean() - chance
        most = max(most, math.sqrt(cosines.size * max(excess, 0) / (1 - chance)))
    return most


def _leaning_in(directions: list[np.ndarray]) -> float:
    """Keys that have no queries of their width stand for both."""
    widths = collections.Counter(rows.shape[1] for rows in directions)
    pairs = [(x, y) for x, y in itertools.combinations(directions, 2) if x.shape[1] == y.shape[1]]
    pairs += [(rows, rows) for rows in directions if widths[rows.shape[1]] == 1]
    return max(itertools.starmap(_leaning, pairs), default=0.0)


def piling_up(nodes: list[Node], *, backward: bool = False) -> float:
    """By how much tokens that are alike raise a chunk's error over the loop's.

    n equal tokens round one way, so their errors are √n times n unrelated ones. A loop that corrects itself
    keeps the error of its last step alone, while the chunk adds all n terms and their corrections, and so has
    n times that. In a gradient those terms are sums of up to n upstream gradients, so it has n²/2 roundings.

    For such a loop it is enough that queries and keys lean one way, by a cosine c. The chunk's backward pass
    adds up n·c upstream gradients and rounds that, before its inverse takes all but one back. Its forward
    pass rounds as many terms one by one, which gives the root.
    """
    factors = [row for each in nodes for arg in _factors(each) for row in _unscaled(arg)]
    directions = _directions(factors)
    repeats, narrow = (
        min(count, CHUNK) if count >= FEWEST_REPEATS else 1
        for count in (_repeats_in(nodes, directions), _narrow_keys(factors))
    )
    if not ((directions or max(repeats, narrow) > 1) and corrects_itself(nodes)):
        return math.sqrt(repeats)
    repeats = max(repeats, narrow)
    leaning = _leaning_in(directions) / FEWEST_REPEATS
    if backward:
        return max(repeats, repeats**2 / 2 / ESTIMATE_ROUNDINGS, leaning)
    return max(repeats, math.sqrt(leaning))
