"""What a function's code spells out, in the functions and comprehensions inside it too."""

from collections.abc import Iterator
from types import CodeType


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and all that it holds."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(code: CodeType) -> set[str]:
    """Its globals and attributes."""
    return {name for each in nested(code) for name in each.co_names}
