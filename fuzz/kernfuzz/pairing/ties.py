"""Axes whose size follows from others: heads times their width, one more offset than there are states, or a
scale for each block."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from kernfuzz.pairing.probe import Axis, Probe, Sizes, Tie

# Axes that are equal in every example, by their size in each.
Classes = Mapping[tuple[int, ...], Sequence[Axis]]

# The sizes of the blocks that quantisers give one scale.
BLOCKS = (128, 64, 32, 16, 256)


def _grown(sizes: Sizes, axes: Sequence[Axis]) -> Sizes:
    return {**sizes, **{axis: sizes[axis] + 1 for axis in axes}}


def _guesses(
    probe: Probe, sizes: Sizes, seen: tuple[int, ...], axes: Sequence[Axis], others: Classes
) -> Iterator[tuple[list[Sequence[Axis]], int]]:
    """The factors and the offset of each way to get the sizes `seen`, where it is unlikely to be chance."""
    fewer = others.get(tuple(size - 1 for size in seen))
    if fewer and (len(set(seen)) > 1 or any(axis.input in probe.totals for axis in axes)):
        yield [fewer], 1
    for left, right in itertools.combinations(others, 2):
        factors = [others[left], others[right]]
        is_product = seen == tuple(a * b for a, b in zip(left, right, strict=True))
        if is_product and not any(probe.accepts(_grown(sizes, factor)) for factor in factors):
            yield factors, 0


def _grouped(
    probe: Probe, sizes: Sizes, seen: tuple[int, ...], axes: Sequence[Axis], others: Classes
) -> Probe | None:
    """Axes that may be any multiple of another, as query heads are of key heads."""
    divisors = [
        parts
        for fewer, parts in others.items()
        if not any(many % few for many, few in zip(seen, fewer, strict=True))
    ]
    if not divisors or probe.accepts(_grown(sizes, axes)):
        return None
    for parts in divisors:
        whole, part = axes[0], parts[0]
        misfit = next(size for size in itertools.count(sizes[part] + 1) if sizes[whole] % size)
        if probe.accepts({**sizes, **dict.fromkeys(parts, misfit)}):
            continue
        group = Axis(f"{whole.input}_{whole.position}_per_{part.input}", part.position)
        ties = probe.ties | dict.fromkeys(axes, Tie((part, group), 0))
        tied = attrs.evolve(probe, ties=ties, quotients=probe.quotients | {group: (whole, part)})
        if all(tied.accepts(_grown(tied.with_quotients(sizes), factor)) for factor in (parts, [group])):
            return tied
    return None


def _in_blocks(probe: Probe, sizes: Sizes, seen: tuple[int, ...], free: Classes) -> Probe | None:
    """Axes with an entry for each block of another. The reference ignores further entries, but a kernel
    takes its strides from the other's size."""
    axes = free[seen]
    used = {factor for tie in probe.ties.values() for factor in tie.factors}
    fitting = [
        (others, block)
        for (lengths, others), block in itertools.product(free.items(), BLOCKS)
        if seen == tuple(-(-length // block) for length in lengths)
    ]
    if not fitting or not used.isdisjoint(axes):
        return None
    spare = [axis for axis in axes if probe.accepts(_grown(sizes, [axis]))]
    if not (spare or probe.accepts(_grown(sizes, axes))):
        return None
    for others, block in fitting:
        longer = {**sizes, **{axis: sizes[axis] + block for axis in others}}
        for chosen in () if probe.accepts(longer) else (*([axis] for axis in spare), axes):
            ties = dict.fromkeys(chosen, Tie((others[0],), 0, block))
            if (tied := attrs.evolve(probe, ties=probe.ties | ties)).accepts(longer):
                return tied
    return None


def with_ties(probe: Probe, sizes: Sizes, classes: Classes) -> Probe:
    """A tie holds if the reference takes a change of each factor, with the tied axes following."""
    shapes = {seen: [a for a in axes if a.position is not None] for seen, axes in classes.items()}
    free: dict[tuple[int, ...], Sequence[Axis]] = {}
    for seen, axes in sorted(item for item in shapes.items() if item[1]):
        for factors, offset in _guesses(probe, sizes, seen, axes, free):
            tie = Tie(tuple(factor[0] for factor in factors), offset)
            tied = attrs.evolve(probe, ties=probe.ties | dict.fromkeys(axes, tie))
            if all(tied.accepts(_grown(sizes, factor)) for factor in factors):
                probe = tied
                break
        else:
            if grouped := _grouped(probe, sizes, seen, axes, free):
                probe, sizes = grouped, grouped.with_quotients(sizes)
            else:
                free[seen] = axes
    for seen in free:
        probe = _in_blocks(probe, sizes, seen, free) or probe
    return probe
