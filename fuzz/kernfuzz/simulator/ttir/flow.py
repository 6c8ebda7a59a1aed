"""Following a fact about values through a kernel's steps and edges, before it runs."""

import collections
from collections.abc import Callable, Sequence
from typing import TypeVar

from kernfuzz.simulator.code import NOWHERE, Block, Step

T = TypeVar("T")
Facts = dict[int, frozenset[T]]  # by register


def spread(
    blocks: Sequence[Block],
    initial: Facts[T],
    through_step: Callable[[Step, Facts[T]], frozenset[T]],
    through_edge: Callable[[frozenset[T]], frozenset[T]] = frozenset,
) -> Facts[T]:
    """Until nothing more is learned. A register that it never reaches has the empty set."""
    facts: Facts[T] = collections.defaultdict(frozenset, initial)
    growing = True
    while growing:
        growing = False
        for block in blocks:
            for step in block.steps:
                if step.write != NOWHERE:
                    facts[step.write] |= through_step(step, facts)
            for edge in block.edges:
                for parameter, value in zip(edge.target.parameters, edge.values, strict=True):
                    if not (arriving := through_edge(facts[value])) <= facts[parameter]:
                        facts[parameter] |= arriving
                        growing |= edge.repeats is not None
    return facts


def of_reads(step: Step, facts: Facts[T]) -> frozenset[T]:
    return frozenset().union(*(facts[number] for number in step.reads))
