"""Number formats, the error budget, comparisons and numpy truths."""

from .comparison import Comparison, compare
from .errors import DeclarationError, Discard, Unfollowable
from .evaluation import Evaluation, evaluate
from .expected import Expected
from .formats import FLOAT_DTYPES, Format, format_of, is_float, numpy_dtype, round_to
from .precision import Precision
from .vocabulary import assume, cast, erf, opaque, unspecified
from .winners import any_winner

__all__ = [
    "FLOAT_DTYPES",
    "Comparison",
    "DeclarationError",
    "Discard",
    "Evaluation",
    "Expected",
    "Format",
    "Precision",
    "Unfollowable",
    "any_winner",
    "assume",
    "cast",
    "compare",
    "erf",
    "evaluate",
    "format_of",
    "is_float",
    "numpy_dtype",
    "opaque",
    "round_to",
    "unspecified",
]
