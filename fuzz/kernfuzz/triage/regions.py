"""Labelling an output's wrong regions by tile, row or tail."""

import itertools
import math

import numpy as np

CORRECT, ZERO, UNWRITTEN, STALE, OTHER = "correct", "zero", "unwritten", "stale", "other"
SYMBOLS = {CORRECT: ".", ZERO: "0", UNWRITTEN: "?", STALE: "S", OTHER: "x"}
# What fits a terminal, and a heat map.
MAP_ROWS, MAP_COLUMNS = 12, 64
MAX_LISTED_BLOCKS = 8
Masks = dict[str, np.ndarray]  # for each label, the elements that it could describe; CORRECT comes first


def as_matrix(array: np.ndarray) -> np.ndarray:
    """The last axis as columns, and all the others as rows."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1] if array.ndim else 1)


def pooled(reduction: np.ufunc, matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = matrix.shape
    by_rows = reduction.reduceat(matrix, np.arange(0, rows, height), axis=0)
    return reduction.reduceat(by_rows, np.arange(0, columns, width), axis=1)


def _block_labels(masks: Masks, height: int, width: int) -> np.ndarray:
    """For each block, the first label that describes all of it; empty where none does."""
    labels = np.full(pooled(np.logical_and, masks[CORRECT], height, width).shape, "", object)
    for label, mask in reversed(masks.items()):
        labels[pooled(np.logical_and, mask, height, width)] = label
    return labels


def _tile_sizes(length: int) -> list[int]:
    return [length, *(2**exponent for exponent in reversed(range((length - 1).bit_length())))]


def _coarsest(masks: Masks) -> tuple[int, int, np.ndarray] | None:
    """The tiling with the fewest blocks, if one fits the map, in which every block has a single label."""
    rows, columns = masks[CORRECT].shape
    tilings = [
        (-(-rows // height) * -(-columns // width), height, width)
        for height, width in itertools.product(_tile_sizes(rows), _tile_sizes(columns))
        if height * MAP_ROWS >= rows and width * MAP_COLUMNS >= columns
    ]
    for _, height, width in sorted(tilings):
        if ((labels := _block_labels(masks, height, width)) != "").all():
            return height, width, labels
    return None


def _span(mask: np.ndarray, across: int, noun: str) -> str | None:
    wrong = np.asarray(mask.any(axis=across))
    places = np.flatnonzero(wrong)
    count, first, last = len(places), int(places[0]), int(places[-1])
    if count == len(wrong) or last - first + 1 != count:
        return None
    if last == len(wrong) - 1 or first == 0:
        return f"the {'first' if first == 0 else 'last'} {noun if count == 1 else f'{count} {noun}s'}"
    return f"{noun} {first}" if count == 1 else f"{noun}s {first} to {last}"


def _place(wrong: np.ndarray) -> str:
    """The one stretch of rows or columns that holds every wrong element, if there is one."""
    columns = _span(wrong, 0, "element" if len(wrong) == 1 else "column")
    return " of ".join(filter(None, (columns, _span(wrong, 1, "row"))))


def _sentence(masks: Masks, place: str) -> str:
    wrong = ~masks[CORRECT]
    label = next((name for name, mask in masks.items() if name != OTHER and mask[wrong].all()), None)
    several = np.count_nonzero(wrong) > 1
    what = f"{'they are' if several else 'it is'} {label}" if label else ""
    if wrong.all():
        where = "every element is wrong" if several else ""
    else:
        where = f"wrong only in {place}" if place else ""
    return (
        f"{where}, and {what}"
        if where and what
        else where or (f"the wrong {'elements are' if several else 'element is'} {label}" if label else "")
    )


def describe_regions(name: str, masks: Masks) -> tuple[list[str], list[str]]:
    """Sentences, and a map where they are not enough."""
    is_column = masks[CORRECT].shape[-1:] == (1,) and max(masks[CORRECT].shape) == masks[CORRECT].size
    masks = {label: as_matrix(mask.ravel() if is_column else mask) for label, mask in masks.items()}
    rows, columns = masks[CORRECT].shape
    named = np.logical_or.reduce(list(masks.values()))
    if not named.all():  # what no label explains; a label that fits some of it by chance does not split it
        masks[OTHER] = ~masks[CORRECT]
    place = _place(~masks[CORRECT])
    lines = list(filter(None, [_sentence(masks, place)]))
    if tiling := _coarsest(masks):
        height, width, labels = tiling
        if labels.size == 1 or (place and STALE not in labels):
            return lines, []
        if labels.size <= MAX_LISTED_BLOCKS and (height == rows or width == columns):
            size = (
                f"{height} row{'s' * (height > 1)}"
                if width == columns
                else f"{width} column{'s' * (width > 1)}"
            )
            lines = [f"{name} in blocks of {size}: [{', '.join(labels.flat)}]"]
    else:
        height, width = -(-rows // MAP_ROWS), -(-columns // MAP_COLUMNS)
        either = {label: mask | masks[CORRECT] for label, mask in masks.items()}
        labels = _block_labels(either, height, width)
        labels[labels == ""] = OTHER
    legend = ", ".join(f"{symbol} {label}" for label, symbol in SYMBOLS.items() if label in labels)
    picture = ["".join(SYMBOLS[label] for label in row) for row in labels]
    cell = "element" if height == width == 1 else f"{height} × {width} elements"
    return lines, [f"{name}, a character for each {cell}: {legend}", *picture]
