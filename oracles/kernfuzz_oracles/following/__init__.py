"""Following a truth's numpy calls, and turning each into primitives of the graph."""

# Importing these fills the table of followed functions.
from . import complex_array, dispatch, factorising, formulas, fourier, products, reductions, shapes, solving

__all__ = [
    "complex_array",
    "dispatch",
    "factorising",
    "formulas",
    "fourier",
    "products",
    "reductions",
    "shapes",
    "solving",
]
