"""Scatters that overwrite."""

import numpy as np


def row_scatter(table: np.ndarray, rows: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Where several updates aim at one row, the last wins."""
    result = table.copy()
    for row, update in zip(rows, updates, strict=True):
        result[row] = update
    return result


def lane_scatter(x: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """y[s, lanes[s, l]] = x[s, l], where each row of `lanes` is a permutation."""
    y = np.zeros_like(x)
    np.put_along_axis(y, lanes, x, axis=1)
    return y
