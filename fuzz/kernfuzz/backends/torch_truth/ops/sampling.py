"""Sampling an image at computed places, as deformable attention and warps do."""

import functools
import itertools
import operator
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.table import maps
from kernfuzz_oracles.following.indexing import lose
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import track

NEAREST, BICUBIC = 1, 2
ZEROS, REFLECTION = 0, 2


def _taps(place: Any, length: int) -> list[tuple[np.ndarray, Any]]:
    """The three pixels around each place, with their weights.

    Two would do, but which two is uncertain at a pixel's centre, and that would leave the sample unjudged.
    """
    nearest = np.rint(np.clip(np.nan_to_num(nominal(place)), -2, length + 1)).astype(int)
    return [
        (index.clip(0, length - 1), np.maximum(1 - abs(place - index), 0) * ((index >= 0) & (index < length)))
        for index in (nearest - 1, nearest, nearest + 1)
    ]


def _nearest(place: Any, length: int) -> list[tuple[Any, Any]]:
    index = np.rint(np.clip(place, -2, length + 1)).astype(int)
    return [(index.clip(0, length - 1), (index >= 0) & (index < length))]


def _reflected(place: Any, length: int, corners: bool) -> Any:
    """At the outer pixels' centres or edges. Each mirror is an `abs`, and so a kink."""
    start, span = (0.0, length - 1) if corners else (-0.5, length)
    if not span:
        return place * 0
    place = place - start
    turns = np.rint(np.nan_to_num(nominal(place), posinf=0, neginf=0) / (2 * span))
    return span - abs(span - abs(place - 2 * span * turns)) + start


@maps("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Any:
    if mode == BICUBIC:
        raise unfollowable("this mode of grid_sample", 'It follows "bilinear" and "nearest".')
    axes, grid = [], track(grid)
    for number, length in enumerate(x.shape[2:]):
        shifted = grid[..., -1 - number] + 1
        place = shifted * ((length - 1) / 2) if corners else (shifted * length - 1) / 2
        place = _reflected(place, length, corners) if padding == REFLECTION else place
        place = place if padding == ZEROS else np.clip(place, 0, length - 1)
        axes.append((_nearest if mode == NEAREST else _taps)(place, length))
    batch, pixels = np.arange(len(x)).reshape(-1, *[1] * len(axes)), np.moveaxis(track(x), 1, -1)
    terms = []
    for taps in itertools.product(*axes):
        indices, weights = zip(*taps, strict=True)
        terms.append(pixels[(batch, *indices)] * functools.reduce(operator.mul, weights)[..., None])
    result = np.stack(terms).sum(0)
    # A kernel does not read the pixels whose weight is zero, and may do anything with a place that is NaN.
    lose(result, ~np.isfinite(nominal(result)))
    return np.moveaxis(result, -1, 1)
