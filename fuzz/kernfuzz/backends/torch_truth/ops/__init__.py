"""The entries of the table, by family. Each is spelled as a stable kernel computes it."""

from kernfuzz.backends.torch_truth.ops import (
    convolutions,
    distances,
    elementwise,
    indexing,
    linear_systems,
    losses,
    moves,
    norms,
    pooling,
    products,
    reductions,
    sampling,
)
from kernfuzz.backends.torch_truth.table import TABLE

__all__ = [
    "TABLE",
    "convolutions",
    "distances",
    "elementwise",
    "indexing",
    "linear_systems",
    "losses",
    "moves",
    "norms",
    "pooling",
    "products",
    "reductions",
    "sampling",
]
