"""Matrix products."""

import numpy as np


def matmul(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return lhs @ rhs


def matmul_transposed(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """The right-hand side is stored as [columns, depth]."""
    return lhs @ rhs.T
