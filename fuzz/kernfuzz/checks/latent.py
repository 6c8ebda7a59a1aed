"""How far the allowances would loosen a pass on plain inputs, whether or not the kernel needed them."""

from kernfuzz.checks.truth import Expectation, has_tolerance
from kernfuzz.data.verdict import Latent
from kernfuzz.declare.target import Target
from kernfuzz_oracles.comparison import latent
from kernfuzz_oracles.expected import budget_of

# It takes a budget for each allowance. So a case is measured only if it is this many times as large as any
# before it, and has at most so many elements in all the steps of its truth.
GROWTH, MOST_ELEMENTS = 8, 2**22
# A step costs as much as this many elements, however small it is.
STEP_ELEMENTS = 512


class Latents:
    def __init__(self) -> None:
        self._largest: dict[tuple[Target, str], int] = {}

    def of(self, expectation: Expectation) -> tuple[Latent, ...]:
        target, everything = expectation.target, expectation.everything
        graphs = {budget.results for budget in map(budget_of, everything.values()) if budget}
        size = sum(node.value.size + STEP_ELEMENTS for graph in graphs for node in graph.nodes)
        if not GROWTH * self._largest.get((target, expectation.dtype), 0) < size <= MOST_ELEMENTS:
            return ()
        self._largest[target, expectation.dtype] = size
        budgeted = (name for name in everything if not has_tolerance(target, name))
        return tuple(Latent(name, *found) for name in budgeted if (found := latent(everything[name])))
