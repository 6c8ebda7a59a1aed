"""What a kernel declares that it may round to."""

from __future__ import annotations

import attrs

from .errors import DeclarationError
from .formats import Format, format_of


def _check_format(_: object, field: attrs.Attribute, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str | Format):
        raise DeclarationError(
            f'Precision({field.name}=...) takes a name such as "float32" or a Format, not {value!r}'
        )
    try:
        format_of(value)
    except DeclarationError as error:
        raise DeclarationError(f"Precision({field.name}=...): {error}") from None


@attrs.frozen(kw_only=True)
class Precision:
    """The narrowest formats that a kernel may use. Its output may always be rounded to its dtype.

    compute: the result of any step. By default the case's dtype, and float32 for fp8.
    accumulate: the partial sums of a sum or a matrix product. By default at least float32.
    matmul: the operands of a matrix product, such as "tf32". By default they are not rounded again.
    """

    compute: str | Format | None = attrs.field(default=None, validator=_check_format)
    accumulate: str | Format | None = attrs.field(default=None, validator=_check_format)
    matmul: str | Format | None = attrs.field(default=None, validator=_check_format)
