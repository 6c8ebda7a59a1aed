"""How far a target's cases got: in dtypes, options and sizes, and into each output."""

import collections
import re

import attrs

from kernfuzz.backends.simulated.device import NO_THREADS, THREAD_RACES
from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.checks.baseline import is_plain
from kernfuzz.data.recipe import Case
from kernfuzz.data.tuning import Tuned
from kernfuzz.data.verdict import Judged, Outcome, Verdict
from kernfuzz.generate.space import Space
from kernfuzz.generate.vast import is_telling

# With less of it judged than this, on ordinary inputs, a pass says next to nothing about an output.
LEAST_JUDGED = 0.1
# A few positions that only one case reached may go unjudged by chance. A stretch counts if it is this share
# of its axis, or went unjudged in this many cases.
LONG_STRETCH, STEADY_CASES = 1 / 16, 5


@attrs.define
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total, self.count = self.total + value, self.count + 1


def _longest_run(mask: int) -> range:
    runs = re.finditer("1+", f"{mask:b}"[::-1])
    return max((range(*run.span()) for run in runs), key=len, default=range(0))


@attrs.define
class _Axis:
    """Masks with a bit for each position."""

    seen: int = 0  # some element there was judged
    # Some element there was not: in one case or more, in two or more, and so on.
    unseen: list[int] = attrs.field(factory=lambda: [0] * STEADY_CASES)
    whole: int = 0  # every position below this has been seen

    def add(self, seen: int, unseen: int) -> None:
        self.seen |= seen
        # A case that judges little, as a norm's gradient over rows of 1, singles out no position.
        telling = 2 * seen.bit_count() > (seen | unseen).bit_count()
        for count, earlier in enumerate(self.unseen if telling else self.unseen[:1]):
            self.unseen[count], unseen = earlier | unseen, earlier & unseen

    def blind_stretch(self) -> range:
        blind = (self.unseen[0] & ~self.seen) >> self.whole << self.whole
        longest = _longest_run(blind)
        if len(longest) >= LONG_STRETCH * (self.seen | blind).bit_length():
            return longest
        return _longest_run(blind & self.unseen[-1])


class Reach:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.dtypes: set[str] = set()  # in which something was judged
        self.options: set[tuple[str, str]] = set()  # by name and repr
        self.sizes: dict[str, tuple[int, int]] = {}  # the least and the greatest that were examined
        self.drawn: dict[str, int] = {}  # the greatest, examined or not
        self.limits: set[str] = set()
        self.tuned: set[Tuned] = set()
        self.vast: set[str] = set()  # the arrays that were judged with offsets past 32 bits
        self._saw_threads = False
        self._covered: set[str] = set()
        self._shares: dict[tuple[str, str, bool], _Mean] = collections.defaultdict(_Mean)
        self._axes: dict[tuple[str, int, int], _Axis] = collections.defaultdict(_Axis)

    def add(self, case: Case, verdict: Verdict) -> None:
        recipe = case.recipe
        outputs = verdict.judged.values()
        judged = bool(verdict.failure or verdict.asserted or any(output.telling for output in outputs))
        empty = verdict.outcome is Outcome.PASSED and (
            0 in recipe.dims.values() or not any(output.elements for output in outputs)
        )
        # What kf.assume rejects is no part of the op, and an empty case has nothing more to examine.
        settled = judged or verdict.outcome is Outcome.DISCARDED or empty
        for name, size in self.space.active(recipe.dims).items():
            self.drawn[name] = max(self.drawn.get(name, 0), size)
            if settled:
                least, most = self.sizes.get(name, (size, size))
                self.sizes[name] = (min(least, size), max(most, size))
        if judged or verdict.outcome is Outcome.DISCARDED:
            self.options.update((name, repr(recipe.options[name])) for name in self.space.choices)
        if judged:
            self.dtypes.add(recipe.dtype)
            self.tuned |= verdict.tuned
            if (vast := recipe.vast) and verdict.vast and is_telling(self.space, vast, recipe.dims):
                self.vast.add(vast)
        unseen = {limit for limit in verdict.limits if limit.startswith(THREAD_RACES)}
        if judged and verdict.where == SIMULATED and recipe.threads and not (unseen or self._saw_threads):
            self._saw_threads = True
            self.limits = {limit for limit in self.limits if not limit.startswith(THREAD_RACES)}
        self.limits |= verdict.limits - unseen if self._saw_threads else verdict.limits
        if unseen and any(limit.startswith(THREAD_RACES) for limit in self.limits - {NO_THREADS}):
            self.limits.discard(NO_THREADS)  # the other names an obstacle, and so says more
        self._covered.update(verdict.covered)
        plain = is_plain(case)
        for name, output in verdict.judged.items():
            if output.elements:
                if verdict.sampled:
                    self._shares[name, recipe.dtype, plain].add(output.judged / max(output.specified, 1))
                self._add_positions(name, output)

    def _add_positions(self, name: str, output: Judged) -> None:
        for number, length in enumerate(output.whole):
            axis = self._axes[name, len(output.whole), number]
            axis.whole = max(axis.whole, length)
            if output.positions:
                axis.add(*output.positions[number])

    def shares(self) -> dict[str, dict[str, float]]:
        """By output that no check covers, and dtype: the mean share judged, on plain inputs if any ran."""
        shares: dict[str, dict[str, float]] = {}
        for (name, dtype, plain), mean in list(self._shares.items()):
            if name not in self._covered and (plain or (name, dtype, True) not in self._shares):
                shares.setdefault(name, {})[dtype] = mean.total / max(mean.count, 1)
        return shares

    def blind_outputs(self) -> dict[str, float]:
        """Those that are barely judged in every dtype, each with its best share."""
        best = {name: max(shares.values()) for name, shares in self.shares().items()}
        return {name: share for name, share in best.items() if share < LEAST_JUDGED}

    def blind_stretches(self) -> dict[str, tuple[int, range]]:
        """By output: the axis and the longest run of positions on it at which no element was ever judged."""
        longest: dict[str, tuple[int, range]] = {}
        for (name, _, number), axis in list(self._axes.items()):
            stretch = axis.blind_stretch()
            if name not in self._covered and len(stretch) > len(longest.get(name, (0, range(0)))[1]):
                longest[name] = (number, stretch)
        return longest
