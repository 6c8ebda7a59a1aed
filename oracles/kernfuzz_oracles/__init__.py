"""Number formats, the error budget, comparisons and numpy truths."""

from .errors import DeclarationError, Discard, Unfollowable
from .formats import FLOAT_DTYPES, Format, format_of, is_float, numpy_dtype, round_to
from .precision import Precision

__all__ = [
    "FLOAT_DTYPES",
    "DeclarationError",
    "Discard",
    "Format",
    "Precision",
    "Unfollowable",
    "format_of",
    "is_float",
    "numpy_dtype",
    "round_to",
]
