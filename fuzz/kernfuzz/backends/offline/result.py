"""What lowering finds, as plain data that crosses from the worker."""

import collections

import attrs

TPU = "tpu"
# What both NVRTC 13 and Triton 3.6 compile for.
GPUS = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
PLATFORMS = (TPU, *GPUS)
GROUPS = ("compute", "load", "store", "dma", "other")

# By group, then by instruction.
Counts = dict[str, collections.Counter[str]]


def no_counts() -> Counts:
    return {group: collections.Counter() for group in GROUPS}


@attrs.frozen
class Listing:
    kernel: str
    text: str
    counts: Counts


@attrs.define
class Lowered:
    """One call of a target's adapter, with every launch lowered and none run."""

    dims: dict[str, int] = attrs.field(factory=dict)
    dtype: str = ""
    expected: bool = True
    listings: list[Listing] = attrs.field(factory=list)
    rejection: str | None = None  # the compiler's message
    skipped: str | None = None
    problem: str | None = None  # a fault of the adapter or the request, which leaves no verdict
    note: str | None = None
    untried: list[str] = attrs.field(factory=list)  # other values of a choice that gave no verdict, and why

    def add(self, listing: Listing) -> None:
        """A kernel that is launched many times is counted once."""
        if listing not in self.listings:
            self.listings.append(listing)

    def reject(self, error: BaseException) -> None:
        self.rejection = self.rejection or f"{type(error).__name__}: {error}".strip()

    @property
    def lowers(self) -> bool | None:
        return False if self.rejection else None if self.skipped or self.problem else True

    @property
    def status(self) -> str:
        if self.lowers is None:
            return "inconclusive" if self.problem else "skipped"
        return "passed" if self.lowers == self.expected else "failed"

    @property
    def counts(self) -> Counts:
        return {
            group: sum((one.counts[group] for one in self.listings), collections.Counter())
            for group in GROUPS
        }


def growth(first: Lowered, second: Lowered, span: int, per: int) -> dict[str, float]:
    """How much each group's count grows for every `per` of a dim, which is `span` larger in `second`."""
    return {
        group: (second.counts[group].total() - first.counts[group].total()) * per / span for group in GROUPS
    }
