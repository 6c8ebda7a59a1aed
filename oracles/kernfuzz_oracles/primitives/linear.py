"""Linear algebra that is no matrix product: solving a system, and the Fourier transform."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..graph.ball import Ball, is_wild, radius_of, unjudge, widen
from ..graph.node import Node, apply
from ..graph.rules import HEADROOM, REACH, Rules
from . import moves, sums
from .arithmetic import negative

# Each of an FFT's log₂ n passes rounds a twiddle factor, a complex product and a sum. Lengths with large
# prime factors take three transforms.
FOURIER_ROUNDINGS = 4


def solve(a: Node, b: Node) -> Node:
    """The X of A X = B, for stacks of matrices."""
    return apply("solve", a, b)


def solution(a: Any, b: Any) -> Any:
    """NaN for a singular matrix, which leaves the rest of its stack judged."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    regular = finite & (np.linalg.slogdet(np.where(finite, a, 0.0))[0] != 0)[..., None, None]
    return np.where(regular, np.linalg.solve(np.where(regular, a, np.eye(a.shape[-1])), b), np.nan)


def mixed_in(a: Any, rules: Rules) -> Any:
    """Pivoting mixes rows, or columns where a kernel factorises the transpose, as for a gradient it does.

    So even a zero of the matrix is off by a share of the largest entry of its column or its row.
    """
    columns, rows = (abs(a).max(axis, keepdims=True, initial=0) for axis in (-2, -1))
    return np.maximum(columns, rows) * 2 * rules.fine


def bound_solve(rules: Rules, node: Node, a: Ball, b: Ball) -> Ball:
    """A solver gives the exact solution of a system that is a little off, and A⁻¹ magnifies that."""
    count, size = a.value.shape[-1], abs(node.value)
    inverse = abs(solution(a.value, np.eye(count)))
    own = rules.unit + count * rules.sum_unit
    off = radius_of(a) + abs(a.value) * own + mixed_in(a.value, rules)
    radius = inverse @ (off @ size + (radius_of(b) + abs(b.value) * own + rules.tiny))
    # The error feeds back on itself. Where that does not die away, the kernel's matrix may be singular.
    feedback = REACH * (inverse @ off).sum(-1, keepdims=True).max(-2, keepdims=True, initial=0)
    if rules.typical:
        feedback = feedback * (rules.fine / rules.unit)
    else:
        radius += radius.max(-2, keepdims=True, initial=0) * (feedback / (1 - feedback))
    result = widen(Ball(node.value), radius + size * rules.unit + rules.tiny)
    largest = np.maximum(
        size.max(-2, keepdims=True, initial=0), inverse.max((-2, -1), keepdims=True, initial=0)
    )
    return unjudge(result, ~(feedback < 0.5) | ~(largest * count < rules.limit / HEADROOM))


def pull_solve(node: Node, grad: Node, which: int) -> Node:
    back = solve(moves.transpose_matrices(node.args[0]), grad)
    return back if which else negative(sums.matmul(back, moves.transpose_matrices(node)))


def fourier(pair: Node, *, inverse: bool) -> Node:
    """The transform along the last axis, unscaled in both directions. The first axis is (real, imaginary)."""
    return apply("fourier", pair, params=(inverse,))


def transform(inverse: bool, pair: Any) -> Any:
    joined = np.empty(pair.shape[1:], complex)
    joined.real, joined.imag = pair
    result = np.fft.ifft(joined, norm="forward") if inverse else np.fft.fft(joined)
    return np.stack([result.real, result.imag])


def bound_fourier(rules: Rules, node: Node, x: Ball) -> Ball:
    """Every element of the result has a share of every error, however small its own value is."""
    count, axes = x.value.shape[-1], (0, -1)
    mass = abs(x.value).sum(axes, keepdims=True)
    terms = np.sqrt((x.value**2).sum(axes, keepdims=True)) if rules.typical else mass
    passes = FOURIER_ROUNDINGS * math.log2(2 * count) * rules.sum_unit
    radius = terms * (rules.unit + passes) + mass * rules.sum_unit + count * rules.tiny
    radius = radius + radius_of(x).sum(axes, keepdims=True) + abs(node.value) * rules.unit
    lost = is_wild(x).any(axes, keepdims=True) | ~(mass * count < rules.sum_limit)
    return unjudge(widen(Ball(node.value), radius), lost)


def pull_fourier(node: Node, grad: Node, which: int) -> Node:
    return fourier(grad, inverse=not node.params[0])
