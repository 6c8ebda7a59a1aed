"""A program's runs, one for each position in its kernels' lists of autotune configurations."""

import collections
from collections.abc import Callable, Iterable, Iterator

from kernfuzz.simulate.program import Simulation


def longest_list(runs: Iterable[Simulation]) -> int:
    return max((entry.choices for run in runs for entry in run.tuned), default=0)


def one_for_each(simulate: Callable[[int], Simulation]) -> Iterator[tuple[int, Simulation]]:
    """The kernels are known only once they are launched, so any run may add more runs."""
    runs: list[Simulation] = []
    while not runs or (len(runs) < longest_list(runs) and not runs[-1].interrupted):
        runs.append(simulate(len(runs) + 1))
        yield len(runs), runs[-1]


def without_results(runs: Iterable[Simulation]) -> dict[str, tuple[int, int]]:
    """By kernel: how many of its configurations gave no result, and how many it has."""
    ran, choices = collections.defaultdict(set), dict[str, int]()
    for entry in (entry for run in runs for entry in run.tuned):
        ran[entry.kind].add(entry.text)
        choices[entry.kind] = max(entry.choices, choices.get(entry.kind, 0))
    left = {kernel: count - len(ran[kernel]) for kernel, count in sorted(choices.items())}
    return {kernel: (count, choices[kernel]) for kernel, count in left.items() if count > 0}
