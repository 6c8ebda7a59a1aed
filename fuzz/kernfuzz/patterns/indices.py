"""Patterns for indices and segment offsets. A released pattern never changes its output."""

import math
from collections.abc import Callable

import numpy as np

from kernfuzz.patterns.stream import Stream

# A pattern makes [rows, length] of int64 in [0, below).
Pattern = Callable[[Stream, int, int, int], np.ndarray]


def _random(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    return stream.integers(rows * length, below).reshape(rows, length)


def _identity(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    return np.tile(np.arange(length) % below, (rows, 1))


def _unique(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    """As few duplicates as the sizes allow."""
    order = np.argsort(
        stream.words(rows * max(length, min(below, 4 * length))).reshape(rows, -1), kind="stable"
    )
    if below <= 4 * length:
        return order[:, :length] % below
    stride = below // (4 * length)  # a wide table is cut into strides, with at most one index in each
    return order[:, :length] * stride + _random(stream, rows, length, stride)


def _pair(far: bool) -> Pattern:
    def pattern(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
        indices = _unique(stream, rows, length, below)
        first = 0 if far else stream.below(max(length - 1, 1))
        indices[:, -1 if far else min(first + 1, length - 1)] = indices[:, first]
        return indices

    return pattern


def _runs(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    starts = stream.integers(length, 2 ** (1 + stream.below(6))) == 0
    return _random(stream, rows, length + 1, below)[:, np.cumsum(starts)]


def _skewed(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    share = stream.uniform(rows * length).reshape(rows, length)
    share *= share
    return ((share * share * below).astype(np.int64) + stream.below(below)) % below


def _sorted(stream: Stream, rows: int, length: int, below: int) -> np.ndarray:
    return np.sort(_random(stream, rows, length, below))


# From simplest to least simple, with the weight of each in a draw.
INDEX_PATTERNS: dict[str, tuple[Pattern, int]] = {
    "identity": (_identity, 1),
    "first": (lambda stream, rows, length, below: np.zeros((rows, length), np.int64), 1),
    "last": (lambda stream, rows, length, below: np.full((rows, length), below - 1), 1),
    "equal": (lambda stream, rows, length, below: np.full((rows, length), stream.below(below)), 2),
    "unique": (_unique, 3),
    "near_pair": (_pair(far=False), 2),
    "far_pair": (_pair(far=True), 2),
    "random": (_random, 5),
    "sorted": (_sorted, 2),
    "reversed": (lambda stream, rows, length, below: _sorted(stream, rows, length, below)[:, ::-1], 1),
    "runs": (_runs, 2),
    "skewed": (_skewed, 2),
    "ends": (lambda stream, rows, length, below: _random(stream, rows, length, 2) * (below - 1), 2),
}
UNIQUE_PATTERNS = ("identity", "last", "unique", "sorted", "reversed", "ends")
SENTINELS = ("none", "some", "most", "all")


def _without_duplicates(stream: Stream, pattern: str, rows: int, length: int, below: int) -> np.ndarray:
    if pattern in ("identity", "last"):
        return _identity(stream, rows, length, below) + (below - length if pattern == "last" else 0)
    indices = _unique(stream, rows, length, below)
    if pattern == "ends":
        indices[np.arange(rows), indices.argmin(axis=1)] = 0
        indices[np.arange(rows), indices.argmax(axis=1)] = below - 1
    if pattern in ("sorted", "reversed"):
        indices = np.sort(indices)[:, :: 1 if pattern == "sorted" else -1]
    return indices


def make_indices(
    shape: tuple[int, ...],
    below: int,
    pattern: str,
    seed: int,
    *,
    unique: bool,
    ascending: bool,
    sentinel: int | None,
    special: str,
) -> np.ndarray:
    if 0 in shape or below == 0:
        return np.full(shape, sentinel or 0, np.int64)
    stream, length = Stream(seed), shape[-1] if shape else 1
    rows = math.prod(shape) // length
    if unique:
        indices = _without_duplicates(stream, pattern, rows, length, below)
    else:
        indices = INDEX_PATTERNS[pattern][0](stream, rows, length, below)
    if sentinel is not None and special != "none":
        share = {"some": 0.25, "most": 0.8, "all": 1.0}[special]
        indices = np.where(stream.uniform(indices.size).reshape(indices.shape) < share, sentinel, indices)
    return (np.sort(indices) if ascending else indices).reshape(shape)


def _near_tiles(stream: Stream, cuts: int, spare: int) -> np.ndarray:
    lengths = 2 ** stream.integers(cuts, max(spare.bit_length(), 1)) + stream.integers(cuts, 3) - 1
    return np.minimum(np.cumsum(lengths), spare)


def _with_empty(stream: Stream, cuts: int, spare: int) -> np.ndarray:
    levels = np.concatenate([[0, spare], stream.integers(1 + cuts // 3, spare + 1)])
    return levels[stream.integers(cuts, len(levels))]


# Each places `cuts` inner bounds in [0, spare].
OFFSET_PATTERNS: dict[str, tuple[Callable[[Stream, int, int], np.ndarray], int]] = {
    "even": (lambda stream, cuts, spare: np.arange(1, cuts + 1) * spare // (cuts + 1), 2),
    "all_first": (lambda stream, cuts, spare: np.full(cuts, spare), 1),
    "all_last": (lambda stream, cuts, spare: np.zeros(cuts, np.int64), 1),
    "random": (lambda stream, cuts, spare: stream.integers(cuts, spare + 1), 5),
    "with_empty": (_with_empty, 3),
    "near_tiles": (_near_tiles, 2),
}


def make_offsets(segments: int, total: int, min_length: int, pattern: str, seed: int) -> np.ndarray:
    if segments == 0:
        return np.zeros(1, np.int64)
    spare = total - segments * min_length
    inner = np.sort(OFFSET_PATTERNS[pattern][0](Stream(seed), segments - 1, spare))
    return np.concatenate([[0], inner, [spare]]).astype(np.int64) + np.arange(segments + 1) * min_length
