"""What a target says about single inputs, outputs, buffers and pinned cases."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from kernfuzz.declare.arguments import flag, mapping_of, one_of, several, whole_number
from kernfuzz.declare.inputs import checked_patterns, checked_range, dtype_name
from kernfuzz.declare.sizes import Axis, as_shape
from kernfuzz.patterns.layouts import LAYOUTS
from kernfuzz_oracles import DeclarationError

if TYPE_CHECKING:
    from kernfuzz.declare.target import Target


class Skip(BaseException):
    """Not an Exception, so that a wrapper's own `except Exception` cannot swallow it."""


def skip(reason: str) -> NoReturn:
    """Leave this case out, because the kernel does not support it. Skips are counted and shown."""
    raise Skip(str(reason))


def _optional_dtype(dtype: Any) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _layout_names(layouts: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(one_of(name, LAYOUTS, "layout") for name in several(layouts))


@attrs.frozen(kw_only=True)
class Input:
    """One kernel's rules for one input, buffer, or `grad_out`. None leaves the target's rule in force.

    contiguous, nonfinite: as the target's options, for this array alone.
    aligned: it never starts off alignment.
    layouts: the names of the layouts to use.
    low, high, values: as for a `Tensor`.
    """

    contiguous: bool | None = None
    aligned: bool = False
    layouts: tuple[str, ...] = attrs.field(default=None, converter=_layout_names)
    low: float | None = None
    high: float | None = None
    values: tuple[str, ...] = attrs.field(default=None, converter=checked_patterns)
    nonfinite: bool | None = None

    def __attrs_post_init__(self) -> None:
        checked_range(self.low, self.high)
        for name in ("contiguous", "aligned", "nonfinite"):
            if getattr(self, name) is not None:
                flag(getattr(self, name), name)


@attrs.frozen(kw_only=True)
class Output:
    """One kernel's rules for one output, or for the gradient `grad_<input>`.

    dtype: that of the output, where it is narrower than the case's.
    grad: False keeps it out of the backward pass. Its place in `grad_out` then holds None.
    deterministic: as the target's option, for this output alone.
    rtol, atol: a plain tolerance, in place of the error budget.
    """

    dtype: str | None = attrs.field(default=None, converter=_optional_dtype)
    grad: bool = True
    deterministic: bool | None = None
    rtol: float | None = None
    atol: float | None = None

    def __attrs_post_init__(self) -> None:
        flag(self.grad, "grad")
        if self.deterministic is not None:
            flag(self.deterministic, "deterministic")
        for tolerance in (self.rtol, self.atol):
            if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1e300):
                raise DeclarationError(f"rtol and atol must be finite and not negative, not {tolerance!r}")


@attrs.frozen(init=False)
class Out:
    """A poisoned, guarded buffer for the kernel to write: of this shape, or `like` an input."""

    shape: tuple[Axis, ...]
    like: str | None
    dtype: str | None

    def __init__(self, *shape: Axis, like: str | None = None, dtype: Any = None) -> None:
        if like is not None and shape:
            raise DeclarationError("Out takes a shape or like=, not both")
        self.__attrs_init__(as_shape(shape), like, _optional_dtype(dtype))


def _example_dims(dims: Mapping[str, int] | None) -> dict[str, int]:
    sizes = mapping_of(dims, object, "dims of an Example", '{"rows": 3}')
    return {name: whole_number(size, f"dim {name!r} of an Example") for name, size in sizes.items()}


def _example_inputs(inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    return mapping_of(inputs, object, "inputs of an Example", '{"x": [1.0, 2.0]}')


@attrs.frozen(kw_only=True, eq=False)
class Example:
    """A case that every run starts with. What it leaves open is drawn.

    dims: sizes by name, which may lie outside the dims' bounds.
    inputs: literal arrays and options: `{"x": [[1, 2]], "causal": True}`.
    dtype: by default, it runs once in each of the target's dtypes.
    repeats: how many times it runs.
    raises: the kernel must raise this exception. The truth is not run.
    after: a target whose kernel runs first, on other values.
    """

    dims: dict[str, int] = attrs.field(default=None, converter=_example_dims)
    inputs: dict[str, Any] = attrs.field(default=None, converter=_example_inputs)
    dtype: str | None = attrs.field(default=None, converter=_optional_dtype)
    repeats: int = 1
    raises: type[Exception] | None = None
    after: "Target | None" = None

    def __attrs_post_init__(self) -> None:
        whole_number(self.repeats, "repeats", 1)
        if self.raises is not None and not (
            isinstance(self.raises, type) and issubclass(self.raises, Exception)
        ):
            raise DeclarationError(f"raises must be an exception class, not {self.raises!r}")
