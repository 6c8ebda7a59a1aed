"""The primitives of the graph. A front end records a truth with the functions here that return nodes."""

# Importing it fills the table.
from . import table

__all__ = ["table"]
