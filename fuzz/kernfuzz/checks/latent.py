"""How far the allowances would loosen a pass on plain inputs, whether or not the kernel needed them."""

from kernfuzz.checks.truth import Expectation, has_tolerance
from kernfuzz.data.verdict import Latent
from kernfuzz.declare.target import Target
from kernfuzz_oracles.comparison import latent

# It takes a budget for each allowance. So a case is measured only if it is this many times as large as any
# before it, and has at most so many elements in all the steps of its truth.
GROWTH, MOST_ELEMENTS = 8, 2**22


class Latents:
    def __init__(self) -> None:
        self._largest: dict[tuple[Target, str], int] = {}

    def of(self, expectation: Expectation) -> tuple[Latent, ...]:
        target, everything = expectation.target, expectation.everything
        size = expectation.effort
        if not GROWTH * self._largest.get((target, expectation.dtype), 0) < size <= MOST_ELEMENTS:
            return ()
        self._largest[target, expectation.dtype] = size
        budgeted = (name for name in everything if not has_tolerance(target, name))
        return tuple(Latent(name, *found) for name in budgeted if (found := latent(everything[name])))
