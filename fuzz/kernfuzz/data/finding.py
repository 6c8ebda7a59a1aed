"""A finding: the calls that fail, how they fail, and what is known about why."""

import attrs

from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call, Recipe
from kernfuzz.data.verdict import Kind


@attrs.frozen
class Explanation:
    lines: list[str] = attrs.field(factory=list)
    map: list[str] = attrs.field(factory=list)  # a legend, then rows of characters
    heat: list[list[float]] = attrs.field(factory=list)  # the largest error over budget in each block
    precision: str = ""  # the looser precision under which the result passes
    updates: int = 0  # how many single lost or doubled updates would each explain it
    winners: dict[int, dict[str, int]] = attrs.field(factory=dict)  # by contested row: how often each won


@attrs.frozen
class Spared:
    """A case like a finding's own, which passed."""

    recipe: Recipe
    digests: dict[str, str]  # of its arrays: a changed declaration expands the recipe to others


@attrs.frozen(eq=False, kw_only=True)
class Finding:
    id: str
    target: str
    op: str
    source: str  # where the target was, for people: nothing is imported on its say-so
    signature: dict[str, str]
    kind: Kind
    symptom: str
    message: str
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    log: str = ""
    failures: int = 1
    runs: int = 1
    repeats: int = 1  # how many passing runs it takes to believe that it is fixed
    fresh: bool = False  # the calls must be a process's first
    persistent: bool = False  # the victim fails again when it is simply repeated
    where: str
    environment: dict[str, str]
    triggers: list[Trigger] = attrs.field(factory=list)  # none until it has been shrunk
    cut_short: bool = False  # the time ran out while it was being shrunk
    explanation: Explanation = attrs.field(factory=Explanation)
    calls: tuple[Call, ...]  # the victim is last
    digests: tuple[dict[str, str], ...]  # for each call, of each array, whether or not it is stored
    # For a fault that is reported whatever the results are: the symptom behind it, or "" if all else passed.
    hides: str | None = None
    spared: list[Spared] = attrs.field(factory=list)
    known: str | None = None  # the reason why it is accepted

    @property
    def victim(self) -> Call:
        return self.calls[-1]

    @property
    def sources(self) -> list[str]:
        """The TARGETS that load its target. The op of a candidate is named by the file of its reference."""
        return [*([self.op] if self.op.endswith(".py") else []), *filter(None, [self.source])]

    def without_arrays(self) -> "Finding":
        """Enough to describe it, where thousands are held at once."""
        calls = tuple(Call(call.target, attrs.evolve(call.case, literals={})) for call in self.calls)
        return attrs.evolve(self, calls=calls)

    @property
    def unfinished(self) -> bool:
        """Whether shrinking is left. A sweep's case is never shrunk: its limits hold only on its grid."""
        return self.cut_short or not (self.triggers or self.victim.case.swept)

    @property
    def transient(self) -> bool:
        return self.fresh or self.failures < self.runs
