"""What a kernel declares that it may round to."""

from __future__ import annotations

from typing import Any

import attrs

from .errors import DeclarationError
from .formats import FLOAT_DTYPES, Format, format_of

Declared = str | Format | dict[str, str | Format] | None


def _check_format(field: str, value: object) -> None:
    if not isinstance(value, str | Format):
        raise DeclarationError(
            f'Precision({field}=...) takes a name such as "float32" or a Format, not {value!r}'
        )
    try:
        format_of(value)
    except DeclarationError as error:
        raise DeclarationError(f"Precision({field}=...): {error}") from None


def _check(_: object, field: attrs.Attribute, value: object) -> None:
    if isinstance(value, dict):
        for dtype, each in value.items():
            if dtype not in FLOAT_DTYPES:
                raise DeclarationError(
                    f"Precision({field.name}=...) has the key {dtype!r}; "
                    f"a key is the case's dtype, one of {', '.join(FLOAT_DTYPES)}"
                )
            _check_format(field.name, each)
    elif value is not None:
        _check_format(field.name, value)


def _hashable(value: Any) -> Any:
    return frozenset(value.items()) if isinstance(value, dict) else value


@attrs.frozen(kw_only=True)
class Precision:
    """The narrowest formats that a kernel may use. Its output may always be rounded to its dtype.

    Each is one format, or a dict of formats by the case's dtype. A dtype that it leaves out has the default.

    compute: the result of any step. By default the case's dtype, and float32 for fp8.
    accumulate: the partial sums of a sum or a matrix product. By default at least float32.
    matmul: the operands of a matrix product, such as "tf32". By default they are not rounded again.
    """

    compute: Declared = attrs.field(default=None, validator=_check, eq=_hashable)
    accumulate: Declared = attrs.field(default=None, validator=_check, eq=_hashable)
    matmul: Declared = attrs.field(default=None, validator=_check, eq=_hashable)


def format_in(dtype: str, declared: Declared) -> Format | None:
    """What one field says for a case of this dtype, if anything."""
    named = declared.get(dtype) if isinstance(declared, dict) else declared
    return None if named is None else format_of(named)
