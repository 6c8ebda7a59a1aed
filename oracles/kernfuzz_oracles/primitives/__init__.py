"""The primitives of the graph. A front end records a truth by calling the functions here that return nodes."""

# Importing it fills the table.
from . import table

__all__ = ["table"]
