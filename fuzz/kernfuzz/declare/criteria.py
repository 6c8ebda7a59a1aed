"""What must hold between the paths of a sweep, in every configuration."""

import math
import numbers
from typing import Any

import attrs

from kernfuzz.data.verdict import Measured, Pairing
from kernfuzz.declare.arguments import flag
from kernfuzz.declare.inputs import dtype_name
from kernfuzz_oracles import DeclarationError

# The paths that need no declaring: the target itself, its op's truth, and its baseline=.
KERNEL, TRUTH, BASELINE = "kernel", "truth", "baseline"


def _limit(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise DeclarationError(f"{field.name} must be a finite number, 0 or more, not {value!r}")


@attrs.frozen(kw_only=True)
class Criterion:
    """It applies in one `dtype`, or in all. One that is not `required` is reported, and fails nothing."""

    dtype: str | None = attrs.field(default=None, converter=attrs.converters.optional(dtype_name))
    required: bool = attrs.field(default=True, validator=lambda _, field, value: flag(value, field.name))

    @property
    def paths(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def pairings(self) -> list[Pairing]:
        return [(path, self.paths[-1]) for path in self.paths[:-1]]

    @property
    def key(self) -> str:
        """How a saved case names it: without the limits, which may be changed later."""
        return f"{type(self).__name__}({', '.join(self.paths)})"

    @property
    def text(self) -> str:
        raise NotImplementedError

    def measure(self, measured: Measured) -> tuple[float, float] | None:
        """A value and its limit, or None where the configuration says nothing."""
        raise NotImplementedError

    def holds(self, value: float, limit: float) -> bool:
        return value < limit


@attrs.frozen
class RelMax(Criterion):
    """max|path − reference| / (max|reference| + 1e-12) is `below` a limit. With none, it is only reported."""

    path: str
    reference: str = TRUTH
    below: float | None = attrs.field(default=None, kw_only=True, validator=attrs.validators.optional(_limit))

    def __attrs_post_init__(self) -> None:
        if self.below == 0:
            raise DeclarationError("below must be above 0, as no error is less than that")

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path, self.reference

    @property
    def text(self) -> str:
        return f"{self.path} against {self.reference} < {self.below:g}"

    def measure(self, measured: Measured) -> tuple[float, float] | None:
        error = measured.errors.get((self.path, self.reference))
        return None if error is None or self.below is None else (error, self.below)


@attrs.frozen
class ErrorRatio(Criterion):
    """The rel_max of `path` is `at_most` so many times that of `baseline`, `plus` a constant."""

    path: str
    baseline: str = BASELINE
    reference: str = TRUTH
    at_most: float = attrs.field(kw_only=True, validator=_limit)
    plus: float = attrs.field(default=0.0, kw_only=True, validator=_limit)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path, self.baseline, self.reference

    @property
    def text(self) -> str:
        own, other = (f"{path} against {reference}" for path, reference in self.pairings)
        return f"{own} ≤ {self.at_most:g} × {other}{f' + {self.plus:g}' * bool(self.plus)}"

    def measure(self, measured: Measured) -> tuple[float, float] | None:
        own, other = map(measured.errors.get, self.pairings)
        if own is None or other is None or other == math.inf:  # anything would pass beside a NaN
            return None
        return own, self.at_most * other + self.plus

    def holds(self, value: float, limit: float) -> bool:
        return value <= limit


@attrs.frozen
class Finite(Criterion):
    """The outputs of `path` hold no NaN or infinity. By default, those of every path but the truth."""

    path: str | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return () if self.path is None else (self.path,)

    @property
    def text(self) -> str:
        return f"{self.path} is finite"

    def measure(self, measured: Measured) -> tuple[float, float] | None:
        largest = None if self.path is None else measured.largest.get(self.path)
        return None if largest is None else (largest, math.inf)
