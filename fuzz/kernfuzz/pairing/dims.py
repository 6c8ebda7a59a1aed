"""Which axes share a dim, and which sizes each may take.

Axes that are equal in every example share one, since the reference may accept more than the kernel: attention
takes keys of any length, and many kernels only the queries'. Two axes of one array are parted if the
reference allows it, as a square example is mostly an accident, unless it is square at two sizes. What the
reference will not let change is fixed.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

from kernfuzz.declare.sizes import Dim, Size
from kernfuzz.generate.profile import DEFAULT_ELEMENTS
from kernfuzz.pairing.probe import Axis, Probe, Sizes
from kernfuzz.pairing.ties import with_ties

# The upper bound of a dim, by the number of dims: past the usual tile or block, and small enough to be met.
BOUNDS = {1: 2**16, 2: 4096, 3: 1024}
OTHER_BOUND = 256
# Trials run near this size, so that a large example costs only its own one run.
SMALL = 32
# The subsets of equal axes that are tried, before the rest stay fixed.
MOST_SUBSETS = 64
STEPS = range(1, 129)


@attrs.frozen
class Group:
    """Axes that change together: each is `factor * size + offset` of the group's size."""

    axes: dict[Axis, tuple[int, int]]
    step: int = 1

    @property
    def first(self) -> Axis:
        return next(iter(self.axes))

    def at(self, size: int) -> dict[Axis, int]:
        return {axis: factor * size + offset for axis, (factor, offset) in self.axes.items()}


def _equal(axes: Sequence[Axis]) -> Group:
    return Group(dict.fromkeys(axes, (1, 0)))


class Search:
    """`sizes` are always ones that the reference accepts."""

    def __init__(self, probe: Probe, sizes: Sizes) -> None:
        self.probe, self.sizes, self.groups = probe, dict(sizes), list[Group]()

    def _changes(self, group: Group, steps: Sequence[int] = STEPS) -> Group | None:
        """The group with the least step by which it may grow, if it may."""
        size = self.sizes[group.first]
        for step in sorted({step for step in (*steps, size) if size % step == 0}):
            if self.probe.accepts(self.sizes | group.at(size + step)):
                return attrs.evolve(group, step=step)
        return None

    def _keep(self, group: Group) -> None:
        self.groups.append(group)
        # Apart from the sizes of other groups, so that no later trial passes by accident.
        small = (SMALL // group.step + len(self.groups)) * group.step
        if small < self.sizes[group.first] and self.probe.accepts(self.sizes | group.at(small)):
            self.sizes = self.probe.tied(self.sizes | group.at(small))

    def _parts(self, axes: list[Axis]) -> Iterator[Group]:
        """The smallest subsets that may change alone. Axes at one place in their arrays are tried first."""
        places = collections.defaultdict(list)
        for axis in axes:
            assert axis.position is not None
            places[axis.position - self.probe.example[axis.input].ndim].append(axis)
        subsets = (list(each) for n in range(1, len(axes) + 1) for each in itertools.combinations(axes, n))
        left = set(axes)
        for subset in (*places.values(), *itertools.islice(subsets, MOST_SUBSETS)):
            if left.issuperset(subset) and (group := self._changes(_equal(subset), STEPS[:1])):
                left -= set(subset)
                yield self._changes(group) or group
        if left and (rest := self._changes(_equal([axis for axis in axes if axis in left]))):
            yield rest

    def share(self, axes: list[Axis], options: list[Axis], meant: bool) -> list[Axis]:
        """Make groups of equal axes, with the equal `options` if need be. Gives the axes that are in none."""
        square = not meant and len({axis.input for axis in axes}) < len(axes)
        whole = None if square else self._changes(_equal(axes))
        for group in [whole] if whole else self._parts(axes) if len(axes) > 1 else ():
            self._keep(group)
            axes = [axis for axis in axes if axis not in group.axes]
        for some in ([option] for option in options) if axes else ():
            if whole := self._changes(_equal(axes + some)):
                self._keep(whole)
                return []
        return axes

    def relate(self, stuck: list[list[Axis]]) -> None:
        """Sizes that cannot change alone may be multiples of one, or differ from it by one."""
        stuck = sorted(stuck, key=lambda axes: self.sizes[axes[0]])
        while stuck:
            base, size = stuck[0], self.sizes[stuck.pop(0)[0]]
            terms = {}
            for index, axes in enumerate(stuck):
                factor, offset = divmod(self.sizes[axes[0]], size)
                if offset == 0 or (factor, offset) == (1, 1):
                    terms[index] = dict.fromkeys(axes, (factor, offset))
            for chosen in [*([index] for index in terms), *([list(terms)] if len(terms) > 1 else [])]:
                related = {axis: term for index in chosen for axis, term in terms[index].items()}
                if group := self._changes(Group(_equal(base).axes | related)):
                    self._keep(group)
                    stuck = [axes for index, axes in enumerate(stuck) if index not in chosen]
                    break

    def least(self, group: Group, sizes: Sizes) -> int:
        """A reference that needs a least size, as a window does, takes every size above it."""
        low, high = 0, sizes[group.first] // group.step
        while high - low > 1:
            middle = 1 if low == 0 else (low + high) // 2
            if self.probe.accepts({**sizes} | group.at(middle * group.step)):
                high = middle
            else:
                low = middle
        # Offsets have two bounds at least.
        offsets = any(axis.input in self.probe.totals and size < 2 for axis, size in group.at(high).items())
        return max(high * group.step, 2 if offsets else 1)

    def lows(self) -> dict[Axis, int]:
        """By each group's first axis. One may have to be as large as another, and so falls after that."""
        lows, sizes = {group.first: self.least(group, self.sizes) for group in self.groups}, dict(self.sizes)
        if any(lows[group.first] > group.step for group in self.groups):
            for group in self.groups * 2:
                sizes |= group.at(low := self.least(group, sizes))
                lows[group.first] = min(lows[group.first], low)
        return lows


def _elements(sizes: Sizes) -> int:
    """Of the largest input."""
    counts: dict[str, int] = {}
    for axis, size in sizes.items():
        if axis.position is not None:
            counts[axis.input] = counts.get(axis.input, 1) * size
    return max(counts.values())


def _name(axis: Axis) -> str:
    return f"{axis.input}_{axis.position}"


@attrs.frozen
class Dims:
    search: Search
    dims: dict[str, Dim]
    sizes: dict[Axis, Size | int]  # every axis, and every option that is a size

    def of(self, example: Sizes) -> dict[str, int]:
        example = self.search.probe.with_quotients(example)
        return {_name(group.first): example[group.first] for group in self.search.groups}


def infer_dims(probe: Probe, examples: Sequence[Sizes], parameters: Collection[str]) -> Dims:
    """The first example is the probe's. A module is built for the shapes of its `parameters`, which stay."""
    first = examples[0]
    classes: Mapping[tuple[int, ...], list[Axis]] = collections.defaultdict(list)
    for axis in first:
        # An axis of 1 may be broadcast, and then the reference takes a longer one where no kernel does.
        if axis.input not in parameters and first[axis] > 1:
            classes[tuple(example[axis] for example in examples)].append(axis)
    probe = with_ties(probe, first, classes)
    examples = [probe.with_quotients(example) for example in examples]
    first = examples[0]
    search, stuck = Search(probe, first), []
    search.groups += [_equal([axis]) for axis in probe.quotients]
    for seen_at, equal in sorted(classes.items(), key=lambda item: -math.prod(item[0])):
        axes = [axis for axis in equal if axis.position is not None and axis not in probe.ties]
        options = [axis for axis in equal if axis.position is None]
        if axes and (left := search.share(axes, options, meant=len(set(seen_at)) > 1)):
            stuck.append(left)
    search.relate(stuck)
    order, lows = list(first), search.lows()
    least = dict(first) | {
        a: size for group in search.groups for a, size in group.at(lows[group.first]).items()
    }
    dims: dict[str, Dim] = {}
    sizes: dict[Axis, Size | int] = {axis: size for axis, size in first.items() if axis.position is not None}
    for group in sorted(search.groups, key=lambda group: order.index(group.first)):
        seen, bound = [example[group.first] for example in examples], BOUNDS.get(len(lows), OTHER_BOUND)
        while bound > 1 and _elements(probe.tied(least | group.at(bound))) > DEFAULT_ELEMENTS:
            bound //= 2
        name, step = _name(group.first), math.gcd(group.step, *seen)
        dim = dims[name] = Dim(name, min(lows[group.first], *seen), max(bound, *seen), step)
        for axis, (factor, offset) in group.axes.items():
            scaled = dim if factor == 1 else factor * dim
            sizes[axis] = scaled + offset if offset else scaled
    return Dims(search, dims, probe.tied(sizes))


def kept_sizes(dims: Dims, parameters: Collection[str], *, has_complex: bool) -> Iterator[str]:
    """What a pass leaves unexamined, for sizes that stay the example's though no parameter fixes them."""
    fixed = {axis: size for axis, size in dims.sizes.items() if isinstance(size, int)}
    told = {1, *(size for axis, size in fixed.items() if axis.input in parameters)}
    if has_complex:  # the real and imaginary parts
        told.add(2)
    for axis, size in fixed.items():
        if size not in told:
            told.add(size)
            yield f"{_name(axis)} other than {size}: kf.pair found no other size that the reference takes"
