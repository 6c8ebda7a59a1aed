"""Following a truth's numpy calls, and turning each into steps of the budget."""

# Importing these fills the table of followed functions.
from . import dispatch, formulas, products, reductions, shapes

__all__ = ["dispatch", "formulas", "products", "reductions", "shapes"]
