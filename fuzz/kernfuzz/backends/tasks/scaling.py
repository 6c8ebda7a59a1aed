"""Making a task small enough to judge, and keeping it the same kind of task.

Sizes that are equal stay equal, so a square stays square. Each keeps its alignment as far as it can: an odd
size stays odd, and a power of two stays one. Every step is one that the reference accepts.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from kernfuzz.backends.references.torch_framework import HOST
from kernfuzz.backends.tasks.instance import Measure, Sizes, measure
from kernfuzz.backends.tasks.source import Reference
from kernfuzz.errors import HarnessError, describe, short_path


class Limit(NamedTuple):
    elements: int  # of any tensor
    work: int

    def excess(self, size: Measure) -> float:
        return max(size.elements / self.elements, size.work / self.work)


# Most cases: a few tiles each way, judged in a fraction of a second.
BASE = Limit(2**16, 2**22)
# A few cases of every candidate, with one size in full: about a second each.
STRETCH = Limit(2**20, 2**25)
# One case, before a candidate is called wrong.
AFFORDABLE = Limit(2**22, 2**28)
# A number up to this that shapes only parameters is a window or a count of groups, and part of the op.
STRUCTURAL = 16
# A size stays this many times a count of groups that divides it: a group of one has nothing to normalise.
LEAST_MULTIPLE = 2
# More groups than STRUCTURAL fall with their channels, down to this many, so that each keeps its size.
FEWEST_GROUPS = 8
# The batch of images or sequences is seldom tiled, so it goes first; channels are, so they go last.
BATCH_WEIGHT, CHANNEL_WEIGHT = 8, 0.5

# A size above this may be more than a kernel's one block, so it is also tried apart from its equals.
LEAST_BLOCK = 512

Allowed = Callable[[Sizes, Measure], bool]
Names = tuple[str, ...]  # of sizes that move together


def _any(sizes: Sizes, size: Measure) -> bool:
    return True


def _smaller(size: int) -> Iterator[int]:
    alignment, half = size & -size, size // 2
    if alignment > half:
        yield half
        return
    odd = size // alignment
    # The largest with just that alignment; or, for a size that must divide into groups, one that divides it.
    yield (odd // 2 - 1 | 1) * alignment
    yield from (size // factor for factor in (3, 5, 7, 2) if size % factor == 0)


class Scaler:
    def __init__(self, reference: Reference) -> None:
        self.reference, self._known = reference, dict[tuple[int, ...], Measure | None]()
        try:
            self._bare = measure(reference, {}, forward=False)
        except Exception as error:
            raise HarnessError(
                f"the reference {short_path(reference.path)} raised {describe(error)}"
            ) from error
        self._symbolic = False
        with contextlib.suppress(Exception):  # it reads its values, or a small run will tell what is wrong
            self._symbolic = measure(reference, {}) is not None
        weights = {name: self._weight(name) for name in reference.numbers}
        self._weights = {name: weight for name, weight in weights.items() if weight}
        self.full = {name: reference.numbers[name] for name in self._weights}
        equal = collections.defaultdict(list)
        for name, size in self.full.items():
            equal[size].append(name)
        self._classes = [tuple(names) for names in equal.values()]
        # The counts of groups that are scaled, each with the size that it divides.
        divided = {name: self._grouped(name) for name in weights if not weights[name]}
        self.groups = {name: other for name, other in divided.items() if other}
        self.full |= {name: reference.numbers[name] for name in self.groups}

    def _accepts(self, changes: Sizes) -> bool:
        try:
            measure(self.reference, changes, forward=self._symbolic)
        except Exception:
            return False
        return True

    def _grouped(self, name: str) -> str | None:
        if "group" not in name or (count := self.reference.numbers[name]) <= STRUCTURAL:
            return None
        divided = [
            other
            for other, size in self.full.items()
            if self._accepts({other: size + count}) and not self._accepts({other: size + count // 2})
        ]
        return divided[0] if len(divided) == 1 else None

    def _weight(self, name: str) -> float:
        """How readily a number is lowered. 0 if it is no size."""
        value, bare = self.reference.numbers[name], self._bare
        for other in (2 * value, value // 2):
            try:
                changed = measure(self.reference, {name: other}, forward=False)
            except Exception:
                continue
            if changed.parameters != bare.parameters:
                return CHANNEL_WEIGHT * (changed.inputs != bare.inputs or value > STRUCTURAL)
            pairs = [(old, new) for old, new in zip(bare.inputs, changed.inputs, strict=False) if old != new]
            batch = all(len(old) > 2 and old[1:] == new[1:] for old, new in pairs)
            return 0 if not pairs else BATCH_WEIGHT if batch else 1
        return 0

    def measure(self, sizes: Sizes) -> Measure | None:
        """None if the reference rejects the sizes."""
        if (key := tuple(sizes[name] for name in self.full)) not in self._known:
            self._known[key] = None
            with contextlib.suppress(Exception):
                size = measure(self.reference, sizes, forward=self._symbolic)
                if not self._symbolic and STRETCH.excess(size) <= 1:
                    real = measure(self.reference, sizes, HOST)
                    size = Measure(size.inputs, size.parameters, [], real.elements, real.work)
                self._known[key] = size
        return self._known[key]

    def _floor(self, names: Names) -> int:
        size = self.full[names[0]]
        numbers = self.reference.numbers | dict.fromkeys(self.groups, FEWEST_GROUPS)
        groups = [n for name, n in numbers.items() if "group" in name and size % n == 0]
        channels = any(self._weights[name] == CHANNEL_WEIGHT and "group" not in name for name in names)
        return min(size, LEAST_MULTIPLE * max(groups) if groups and channels else 2)

    def _moved(self, sizes: Sizes, names: Names, size: int) -> dict[str, int]:
        moved = dict.fromkeys(names, size)
        for name in self._groups_of(names):
            count, rest = divmod(sizes[name] * size, sizes[names[0]])
            if count >= FEWEST_GROUPS and not rest:
                moved[name] = count
        return moved

    def _groups_of(self, names: Names) -> Names:
        return tuple(name for name, divided in self.groups.items() if divided in names)

    def _steps(self, sizes: Sizes, classes: list[Names]) -> Iterator[dict[str, int]]:
        """Smaller sizes, the best first. Two classes move at once where one is tied to the other."""

        def readiness(names: Names) -> float:
            return sizes[names[0]] * min(self._weights[name] for name in names)

        def moves(names: Names) -> list[dict[str, int]]:
            lower = (n for n in _smaller(sizes[names[0]]) if n >= self._floor(names))
            # Those that take their groups along come first.
            return sorted((self._moved(sizes, names, n) for n in lower), key=len, reverse=True)

        options = [moves(names) for names in sorted(classes, key=readiness, reverse=True)]
        for count in (1, 2):
            for chosen in itertools.combinations(options, count):
                for parts in itertools.product(*chosen):
                    yield {**sizes, **{name: size for part in parts for name, size in part.items()}}

    def _lowered(self, sizes: Sizes, limit: Limit, allowed: Allowed, classes: list[Names]) -> Sizes:
        while (size := self.measure(sizes)) and limit.excess(size) > 1:
            chosen = None
            for step in self._steps(sizes, classes):
                if (smaller := self.measure(step)) and allowed(step, smaller):
                    if limit.excess(smaller) < limit.excess(size):
                        chosen = step
                        break
                    chosen = chosen or step  # two tensors may be the largest, so that no one step helps
            if chosen is None:
                break
            sizes = chosen
        return sizes

    def within(
        self, limit: Limit, preferred: Allowed = _any, classes: list[Names] | None = None
    ) -> dict[str, int]:
        """As near the task's sizes as the limit allows. Steps that are not `preferred` come last."""
        classes = classes or self._classes
        return dict(self._lowered(self._lowered(self.full, limit, preferred, classes), limit, _any, classes))

    def fits(self, sizes: Sizes, limit: Limit) -> bool:
        return (size := self.measure(sizes)) is not None and limit.excess(size) <= 1

    def _stretched(self, names: Names, classes: list[Names]) -> dict[str, int]:
        return self.within(STRETCH, lambda sizes, _: sizes[names[0]] == self.full[names[0]], classes)

    def stretches(self, base: Sizes) -> Iterator[tuple[Names, dict[str, int]]]:
        """Each class of sizes in full if that can be afforded, with the others as small as that takes."""
        for names in self._classes:
            yield (*names, *self._groups_of(names)), (sizes := self._stretched(names, self._classes))
            if (
                len(names) == 1
                or sizes[names[0]] == self.full[names[0]]
                or self.full[names[0]] <= LEAST_BLOCK
            ):
                continue
            for name in names:
                rest = tuple(other for other in names if other != name)
                others = [each for each in self._classes if each != names]
                sizes = self._stretched((name,), [*others, (name,), rest])
                # A failure is weighed against these sizes with this one at its base, which is no square.
                if sizes[rest[0]] != base[name]:
                    yield (name, *self._groups_of((name,))), sizes

    def nearest(self, numbers: Collection[int]) -> tuple[dict[str, int], list[int]]:
        """The sizes for a candidate that is written with `numbers`, and those of them that had to change."""
        full = self.measure(self.full)
        assert full is not None

        def changed(sizes: Sizes, size: Measure | None) -> list[int]:
            pairs = [(self.full[name], sizes[name]) for name in self.groups]
            pairs += zip(full.figures(), size.figures() if size else (), strict=False)
            return sorted({old for old, new in pairs if old != new and old in numbers})

        sizes = self.within(AFFORDABLE, lambda sizes, size: not changed(sizes, size))
        return sizes, changed(sizes, self.measure(sizes))
