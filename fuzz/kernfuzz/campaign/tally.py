"""What a target's cases add up to: how much a pass is worth."""

import collections
import math
import statistics
from collections.abc import Iterator

import attrs

from kernfuzz.campaign import configurations
from kernfuzz.campaign.reach import Reach
from kernfuzz.checks.baseline import is_plain
from kernfuzz.data.events import LEAST_RATIO_EXPONENT, LeftOut
from kernfuzz.data.recipe import Case, Recipe
from kernfuzz.data.verdict import Latent, Outcome, Verdict
from kernfuzz.wording import percent

# Slack is kept as counts by its logarithm, in this many steps for each factor of two.
SLACK_STEPS = 4
# A kernel's own text goes into a reason, and may differ in every case.
MAX_REASONS = 12
# A bias is worth a hint from this many cases on, at this many roundoffs, and this many standard errors.
BIAS_CASES, BIAS_ROUNDOFFS, BIAS_ERRORS = 10, 0.4, 6
KEPT_BIASES = 200
# A step of the truth is named once it has cost this share of the cases.
UNDECIDED_SHARE = 0.02
# An allowance is named once it would let a typical element be off by this share of its value.
LATENT_SLACK = 0.01
# Most are for hostile values. One is named if so many plain cases need it, and such a share of them.
NEEDED_CASES, NEEDED_SHARE = 3, 0.1
_OF_MANY_ANSWERS = {"tied index", "any winner", "kink", "like choices"}
_ADVICE = {"vanished quotient": '. If it should divide in float32, declare kf.Precision(compute="float32")'}
# Stands for a refused layout where any of several may be the cause.
SEVERAL = "several at once"


@attrs.define
class Tally:
    reach: Reach
    cases: int = 0
    unjudged: int = 0
    discarded: int = 0
    skipped: int = 0
    lost: int = 0  # to time or memory
    avoided: int = 0  # sure to repeat a crash or a hang
    share_sum: float = 0.0
    with_elements: int = 0
    unsampled: int = 0
    # The two slowest calls, the slower last. One alone may have been a first call, or a busy moment.
    slowest: tuple[float, float] = (0.0, 0.0)
    where: collections.Counter[str] = attrs.field(factory=collections.Counter)
    left_out: collections.Counter[LeftOut] = attrs.field(factory=collections.Counter)
    refused: collections.Counter[str] = attrs.field(factory=collections.Counter)
    undecided: collections.Counter[str] = attrs.field(factory=collections.Counter)
    allowances: collections.Counter[str] = attrs.field(factory=collections.Counter)
    ratios: collections.Counter[int] = attrs.field(factory=collections.Counter)
    slacks: dict[str, collections.Counter[int]] = attrs.field(factory=dict)
    _loosest: dict[str, collections.Counter[str]] = attrs.field(factory=dict)  # by dtype
    biases: dict[str, list[float]] = attrs.field(factory=dict)
    _plain: int = 0  # passing cases on plain inputs
    _plain_allowances: collections.Counter[str] = attrs.field(factory=collections.Counter)
    _latent: dict[str, dict[str, Latent]] = attrs.field(factory=dict)  # the loosest, by allowance and dtype

    @property
    def attempts(self) -> int:
        return self.cases + self.discarded + self.skipped + self.lost + self.avoided

    def reasons(self, *outcomes: Outcome) -> list[LeftOut]:
        """The commonest first."""
        return [reason for reason, _ in self.left_out.most_common() if reason.outcome in outcomes]

    def avoid(self, reason: str) -> None:
        self.avoided += 1
        self._note(LeftOut(Outcome.NOT_RUN, reason))

    def _note(self, reason: LeftOut) -> None:
        crowded = reason not in self.left_out and len(self.left_out) >= MAX_REASONS
        self.left_out[LeftOut(reason.outcome, "for other reasons") if crowded else reason] += 1

    def add(self, case: Case, verdict: Verdict) -> None:
        self.reach.add(case, verdict)
        if verdict.outcome in (Outcome.PASSED, Outcome.FAILED):
            self._count(case.recipe, verdict)
            if not verdict.failure and is_plain(case):
                self._plain += 1
                self._plain_allowances.update(verdict.allowances - _OF_MANY_ANSWERS)
            return
        if verdict.outcome is Outcome.DISCARDED:
            self.discarded += 1
        elif verdict.outcome is Outcome.SKIPPED:
            self.skipped += 1
        else:
            self.lost += 1
        self._note(LeftOut(verdict.outcome, verdict.reason))

    def _count(self, recipe: Recipe, verdict: Verdict) -> None:
        self.cases += 1
        self.unjudged += not (verdict.failure or verdict.checked_something)
        if verdict.seconds > self.slowest[0]:
            self.slowest = (min(verdict.seconds, self.slowest[1]), max(verdict.seconds, self.slowest[1]))
        if verdict.undecided_at:
            self.undecided[verdict.undecided_at] += 1
        if verdict.where:
            self.where[verdict.where] += 1
        if verdict.refused:
            self.refused[verdict.refused[0] if len(verdict.refused) == 1 else SEVERAL] += 1
        self.allowances.update(() if verdict.failure else verdict.allowances)
        if not verdict.sampled:
            self.unsampled += 1
            return
        if elements := sum(output.elements for output in verdict.judged.values()):
            self.with_elements += 1
            self.share_sum += sum(output.judged for output in verdict.judged.values()) / elements
        if verdict.failure or not verdict.checked_something:
            return
        self.ratios[math.ceil(math.log2(min(max(verdict.ratio, 2.0**LEAST_RATIO_EXPONENT), 1)))] += 1
        if verdict.slack is not None:
            step = round(math.log2(min(max(verdict.slack, 2.0**-64), 1)) * SLACK_STEPS)
            self.slacks.setdefault(recipe.dtype, collections.Counter())[step] += 1
            self._loosest.setdefault(recipe.dtype, collections.Counter())[verdict.loosest] += 1
        for each in (each for each in verdict.latent if each.slack >= LATENT_SLACK):
            known = self._latent.setdefault(each.allowance, {})
            known[recipe.dtype] = max(each, known.get(recipe.dtype, each), key=lambda latent: latent.slack)
        if verdict.bias is not None and len(biases := self.biases.setdefault(recipe.dtype, [])) < KEPT_BIASES:
            biases.append(verdict.bias)

    @property
    def judged_share(self) -> float | None:
        return self.share_sum / self.with_elements if self.with_elements else None

    def median_slack(self) -> dict[str, float]:
        medians = {}
        for dtype, counts in self.slacks.items():
            seen = 0
            for step in sorted(counts):
                if (seen := seen + counts[step]) * 2 >= counts.total():
                    medians[dtype] = 2.0 ** (step / SLACK_STEPS) if step > -64 * SLACK_STEPS else 0.0
                    break
        return medians

    @property
    def loosest(self) -> str:
        """The output that most often set the slack, in the dtype that has the most of it."""
        slacks = self.median_slack()
        return self._loosest[max(slacks, key=slacks.__getitem__)].most_common(1)[0][0] if slacks else ""

    def hints(self) -> Iterator[str]:
        yield from configurations.counts(self.reach.tuned)
        for place, count in self.undecided.most_common(1):
            if count >= UNDECIDED_SHARE * self.cases:
                yield (
                    f"{count:,} of the cases went unjudged: at {place} the truth branches or indexes "
                    "on a value that rounding could change, or makes a Python number of it"
                )
        for allowance, count in self._plain_allowances.most_common():
            if count >= max(NEEDED_CASES, NEEDED_SHARE * self._plain):
                yield (
                    f"{count:,} of {self._plain:,} cases on plain inputs passed only by the allowance "
                    f'"{allowance}": that is a fault unless the kernel rounds as the manual says of it'
                    + _ADVICE.get(allowance, "")
                )
        for allowance, loosest in self._latent.items():
            shares = ", ".join(
                f"{each.output} in {dtype} by {percent(each.slack) if each.slack < 1 else 'its whole value'}"
                for dtype, each in sorted(loosest.items())
            )
            yield f'on plain inputs, the allowance "{allowance}" would let a typical element be off: {shares}'
        for dtype, biases in self.biases.items():
            if len(biases) >= BIAS_CASES:
                mean, error = statistics.fmean(biases), statistics.stdev(biases) / math.sqrt(len(biases))
                if abs(mean) > max(BIAS_ROUNDOFFS, BIAS_ERRORS * error):
                    side = "large" if mean > 0 else "small"
                    by = f"by {abs(mean):.2g} roundoffs, within the budget"
                    yield f"hint: in {dtype} the output is too {side} as a whole, {by}"
