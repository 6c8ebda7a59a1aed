"""numpy's products and contractions, each as a product of stacks of matrices."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.node import Node, current
from ..primitives import moves, sums
from ..primitives.leaves import constant, fixed, widened
from . import indexing
from .operands import lift_float, nominal, settle
from .tracked import FUNCTIONS, Tracked, follows, store, track, wrap

Labels = Sequence[Any]


@follows(np.matmul, np.linalg.matmul)
def matmul(first: Any, second: Any) -> Tracked:
    x, y = lift_float(first), lift_float(second)
    if not (x.value.ndim and y.value.ndim):
        raise ValueError("matmul: an operand has no dimensions")
    if x.value.ndim == 1 or y.value.ndim == 1:
        rows = x if x.value.ndim > 1 else moves.reshape(x, (1, x.value.size))
        columns = y if y.value.ndim > 1 else moves.reshape(y, (y.value.size, 1))
        product = sums.matmul(rows, columns, of_vectors=True)
        *batch, height, width = product.value.shape
        return Tracked(moves.reshape(product, batch + [height] * (rows is x) + [width] * (columns is y)))
    return Tracked(sums.matmul(x, y))


def _arranged(x: Node, labels: Labels, groups: Sequence[Labels], sizes: dict[Any, int]) -> Node:
    """One axis for each group of labels, broadcast along those that the operand lacks."""
    wanted = [label for group in groups for label in group]
    order = [labels.index(label) for label in wanted if label in labels]
    own = [x.value.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    full = [sizes[label] for label in wanted]
    merged = [math.prod(sizes[label] for label in group) for group in groups]
    return moves.move(
        x, lambda array: np.broadcast_to(array.transpose(order).reshape(own), full).reshape(merged)
    )


def _contract(
    first: tuple[Any, Labels], second: tuple[Any, Labels], kept: Labels, *, of_many: bool = False
) -> Any:
    """The product of two labelled arrays, summed over every label that is not kept."""
    (x, left), (y, right) = ((lift_float(array), list(labels)) for array, labels in (first, second))
    sizes: dict[Any, int] = {}
    for label, size in zip(left + right, x.value.shape + y.value.shape, strict=True):
        (sizes[label],) = np.broadcast_shapes((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in kept]
    batch = [label for label in kept if label in left and label in right]
    rows = [label for label in kept if label not in right]
    columns = [label for label in kept if label not in left]
    x, y = (
        _arranged(x, left, (batch, rows, summed), sizes),
        _arranged(y, right, (batch, summed, columns), sizes),
    )
    product = (
        Tracked(sums.matmul(x, y, of_vectors=not (rows and columns), of_many=of_many))
        if summed
        else Tracked(x) * Tracked(y)
    )
    labels = batch + rows + columns
    shaped = product.reshape([sizes[label] for label in labels])
    return shaped.transpose([labels.index(label) for label in kept]).copy()


def summed_product(x: Node, y: Node, axes: Labels) -> Any:
    """(x · y).sum(axes), as the matrix product that it is."""
    shape = np.broadcast_shapes(x.value.shape, y.value.shape)

    def labelled(operand: Node) -> tuple[Any, Labels]:
        own = enumerate(operand.value.shape, len(shape) - operand.value.ndim)
        labels = [axis for axis, size in own if size == shape[axis]]
        return Tracked(moves.reshape(operand, tuple(shape[axis] for axis in labels))), labels

    return _contract(labelled(x), labelled(y), [axis for axis in range(len(shape)) if axis not in axes])


def _parse(operands: tuple[Any, ...]) -> tuple[list[tuple[Any, list[Any]]], list[Any]]:
    """einsum's arguments as labelled arrays, and the result's labels. An ellipsis becomes negative ints."""
    if isinstance(operands[0], str):
        given, arrow, result = operands[0].replace(" ", "").replace("...", ".").partition("->")
        terms, arrays = given.split(","), operands[1:]
    else:
        letters = string.ascii_uppercase + string.ascii_lowercase

        def spell(labels: Labels) -> str:
            return "".join("." if label is Ellipsis else letters[label] for label in labels)

        terms, arrays = [spell(labels) for labels in operands[1::2]], operands[:-1:2]
        arrow, result = ("->", spell(operands[-1])) if len(operands) % 2 else ("", "")
    # numpy checks the subscripts, on arrays of one element.
    subscripts = (",".join(terms) + arrow + result).replace(".", "...")
    rank = np.ndim(np.einsum(subscripts, *(np.ones((1,) * np.ndim(array)) for array in arrays)))

    def expand(term: str, ndim: int) -> list[Any]:
        before, dots, after = term.partition(".")
        return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]

    if not arrow:
        joined = "".join(terms).replace(".", "")
        result = "." + "".join(sorted(label for label in joined if joined.count(label) == 1))
    labelled = [
        (track(array), expand(term, np.ndim(array))) for term, array in zip(terms, arrays, strict=True)
    ]
    return [_diagonals(*operand) for operand in labelled], expand(result, rank)


def _diagonals(array: Any, labels: list[Any]) -> tuple[Any, list[Any]]:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            rest = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            return _diagonals(np.diagonal(array, 0, first, second), [*rest, label])
    return array, labels


@follows(np.einsum)
def _einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, casting: str = "safe"
) -> Any:
    terms, wanted = _parse(operands)
    if len(terms) == 1:
        array, labels = terms[0]
        summed = tuple(axis for axis, label in enumerate(labels) if label not in wanted)
        left = [label for label in labels if label in wanted]
        return store((array.sum(summed) if summed else array).transpose([*map(left.index, wanted)]), out)
    many = len(terms) > 2
    sizes = {label: size for array, labels in terms for label, size in zip(labels, array.shape, strict=True)}

    def kept(pair: tuple[int, int]) -> list[Any]:
        others = [label for index, term in enumerate(terms) if index not in pair for label in term[1]]
        joined = dict.fromkeys(terms[pair[0]][1] + terms[pair[1]][1])
        return [label for label in joined if label in wanted or label in others] if len(terms) > 2 else wanted

    while len(terms) > 1:
        pairs = [(first, second) for second in range(len(terms)) for first in range(second)]
        first, second = min(pairs, key=lambda pair: math.prod(sizes[label] for label in kept(pair)))
        labels = kept((first, second))
        terms[first] = (_contract(terms[first], terms[second], labels, of_many=many), labels)
        del terms[second]
    return store(terms[0][0], out)


@follows(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = list(range(np.ndim(a))), list(range(np.ndim(a), np.ndim(a) + np.ndim(b)))
    for one, other in zip(first, second, strict=True):
        if np.shape(a)[one] != np.shape(b)[other]:
            raise ValueError(f"shapes {np.shape(a)} and {np.shape(b)} are not aligned")
        right[other] = left[one]
    return _contract(
        (a, left), (b, right), [label for label in left + right if (left + right).count(label) == 1]
    )


@follows(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return store(np.multiply(a, b), out)
    return store(matmul(a, b) if np.ndim(b) <= 2 else _tensordot(a, b, (-1, -2)), out)


@follows(np.vecdot, np.linalg.vecdot)
def _vecdot(x: Any, y: Any, *, axis: int = -1) -> Any:
    return _einsum("...i,...i->...", np.moveaxis(x, axis, -1), np.moveaxis(y, axis, -1))


@follows(np.kron)
def _kron(a: Any, b: Any) -> Any:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(array)) + np.shape(array) for array in (a, b))
    outer = np.reshape(a, [n for size in left for n in (size, 1)])
    inner = np.reshape(b, [n for size in right for n in (1, size)])
    return (outer * inner).reshape([one * other for one, other in zip(left, right, strict=True)])


@follows(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    long, short = sorted((np.atleast_1d(track(a)), np.atleast_1d(track(v))), key=len, reverse=True)
    width = len(short)
    edges = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}[mode]
    return np.lib.stride_tricks.sliding_window_view(np.pad(long, edges), width) @ short[::-1]


@follows(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(v) > len(a):
        return _correlate(v, a, mode)[::-1]
    return _convolve(a, track(v)[::-1], mode)


@follows(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    x, y = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(x[..., after] * y[..., before] - x[..., before] * y[..., after], -1, axis)


@follows(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    counts = np.bincount(nominal(x), minlength=minlength)
    updates = constant(np.ones(np.shape(nominal(x)), bool)) if weights is None else lift_float(weights)
    # Without `minlength`, the result's length is as uncertain as the last slot.
    strays = indexing.strays(x, updates, counts.shape) if counts.size == minlength else None
    slots = np.array(settle(x) if strays is None else nominal(x))
    if weights is None:
        return wrap(fixed(counts, strays))
    total = sums.scatter_total(constant(np.zeros(counts.size)), slots, updates)
    current().gradient_doubt |= strays is not None
    return Tracked(total if strays is None else widened(total, strays))


@follows(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Any]) -> Any:
    letters = string.ascii_letters
    terms = [letters[index : index + 2] for index in range(len(arrays))]
    terms[0], terms[-1] = terms[0][2 - np.ndim(arrays[0]) :], terms[-1][: np.ndim(arrays[-1])]
    return _einsum(",".join(terms), *arrays)


FUNCTIONS.update(
    {
        np.inner: lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b),
        np.vdot: lambda a, b: matmul(np.ravel(a), np.ravel(b)),
        np.outer: lambda a, b, out=None: store(np.ravel(a)[:, None] * np.ravel(b), out),
        np.linalg.outer: np.outer,
        np.trace: lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1),
        np.linalg.trace: lambda x, *, offset=0: np.trace(x, offset, -2, -1),
    }
)
if hasattr(np, "matvec"):
    FUNCTIONS[np.matvec] = lambda x, y: _einsum("...ij,...j->...i", x, y)
    FUNCTIONS[np.vecmat] = lambda x, y: _einsum("...i,...ij->...j", x, y)
