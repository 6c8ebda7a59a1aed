"""One finished call, with all that a check may ask about it."""

import functools

import attrs
import numpy as np

from kernfuzz.checks.call import KernelCall
from kernfuzz.checks.caller import Caller
from kernfuzz.checks.truth import Expectation
from kernfuzz.data.recipe import Case
from kernfuzz.generate.expand import widened
from kernfuzz_oracles import Comparison, is_float


@attrs.define(eq=False, slots=False)
class Trial:
    caller: Caller
    case: Case
    call: KernelCall
    # The same target's call just before, whose results must still hold what they held.
    before: KernelCall | None = None
    # A call on the same inputs that passed, perhaps in other layouts.
    passed: KernelCall | None = None
    # Outputs that the user's checks are known to look at. It outlives the trial, and the checks add to it.
    covered: set[str] = attrs.field(factory=set)
    asserted: bool = False  # such a check held here

    @functools.cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """Each output against its budget. Their shapes must have been checked."""
        return {name: self.call.expectation.compare(name, got) for name, got in self.call.outputs.items()}

    @functools.cached_property
    def is_close(self) -> bool:
        """Whether every output passes under any budget, so that none needs working out."""
        return all(self.call.expectation.is_close(name, got) for name, got in self.call.outputs.items())

    @property
    def is_compared(self) -> bool:
        return "is_close" in vars(self)

    @functools.cached_property
    def is_repeat(self) -> bool:
        """Whether the call that passed ran in the same way too: another may sum in another order."""
        return self.passed is not None and _manner(self.passed) == _manner(self.call)

    @functools.cached_property
    def changed(self) -> tuple[str, ...]:
        """The outputs that differ from those of the call that passed."""
        if self.passed is None:
            return ()
        expectation, earlier = self.call.expectation, self.passed.outputs
        return tuple(
            name
            for name, got in self.call.outputs.items()
            if got.dtype != earlier[name].dtype
            or (
                got.tobytes() != earlier[name].tobytes()
                and specified(expectation, name, got).tobytes()
                != specified(expectation, name, earlier[name]).tobytes()
            )
        )

    @property
    def varied(self) -> tuple[str, ...]:
        return self.changed if self.passed is not None and self.is_repeat else ()


def specified(expectation: Expectation, name: str, got: np.ndarray) -> np.ndarray:
    """The elements that mean something, with one zero and one NaN."""
    unspecified, values = expectation.everything[name].unspecified, widened(got)
    if unspecified is not None and unspecified.shape == got.shape:
        values = values[~unspecified]
    return np.where(np.isnan(values), np.nan, values + 0.0) if is_float(got.dtype) else values


def _manner(call: KernelCall) -> list[object]:
    recipe = call.recipe
    return [
        recipe.tuning,
        recipe.schedule,
        recipe.threads,
        recipe.upstream,
        *(array.layout for array in recipe.arrays.values()),
    ]
