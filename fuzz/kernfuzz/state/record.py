"""Format 1 of a stored campaign. docs/formats.md describes it.

Every later release must read it: a new field needs a default, and no field changes its meaning.
"""

import collections
import json
from collections.abc import Sequence

import attrs
import cattrs

from kernfuzz.data.events import FAILED, INCONCLUSIVE, TargetResult
from kernfuzz.data.recipe import Recipe
from kernfuzz.data.trace import Covered
from kernfuzz.generate.classes import Coverage

FORMAT = 1
_CONVERTER = cattrs.Converter()


@attrs.frozen
class Milestone:
    """When the campaign first met a finding. The finding itself is in the corpus."""

    id: str
    kind: str
    case: int
    seconds: float


@attrs.frozen
class Elite:
    ratio: float
    recipe: Recipe


@attrs.frozen(kw_only=True)
class TargetRecord:
    """One target, over all the runs of a campaign."""

    name: str
    status: str = INCONCLUSIVE
    reason: str = ""
    cases: int = 0
    unjudged: int = 0
    seconds: float = 0.0
    judged_share: float | None = None
    where: dict[str, int] = attrs.field(factory=dict)
    ratios: dict[int, int] = attrs.field(factory=dict)
    classes: list[str] = attrs.field(factory=list)
    missed: list[str] = attrs.field(factory=list)
    # For each class, in hexadecimal: bit i says that it has met classes[i]. A pair is listed once.
    pairs: list[str] = attrs.field(factory=list)
    possible_pairs: int = 0
    unexamined: list[str] = attrs.field(factory=list)  # by the latest run that reached it
    warnings: list[str] = attrs.field(factory=list)  # likewise
    coverage: list[Covered] = attrs.field(factory=list)
    witnesses: list[Recipe] = attrs.field(factory=list)  # a resumed run repeats these first
    elites: list[Elite] = attrs.field(factory=list)
    findings: list[Milestone] = attrs.field(factory=list)

    def met_pairs(self) -> set[tuple[str, str]]:
        masks = zip(self.classes, (int(mask, 16) for mask in self.pairs), strict=True)
        return {(a, b) for a, mask in masks for bit, b in enumerate(self.classes) if mask >> bit & 1}


@attrs.frozen(kw_only=True)
class CampaignRecord:
    id: str
    seed: int
    runs: int = 0  # its position: each run draws from streams of its own
    updated: float = 0.0  # Unix time
    seconds: float = 0.0
    seconds_left: float | None = None  # of the latest run's --time
    finished: bool = False
    corpus: str = ""  # relative to the state folder
    targets: list[TargetRecord] = attrs.field(factory=list)


def _masks(classes: Sequence[str], coverage: Coverage) -> list[str]:
    bits, masks = {name: 1 << bit for bit, name in enumerate(classes)}, dict.fromkeys(classes, 0)
    for first, second in coverage.pairs:
        masks[first] |= bits[second]
    return [f"{mask:x}" for mask in masks.values()]


def _covered(earlier: Sequence[Covered], latest: Sequence[Covered]) -> list[Covered]:
    """The latest run's, which include the earlier runs, and the functions that it did not meet."""
    met = {(each.outline.file, each.outline.name) for each in latest}
    keys = {each.outline.key for each in latest}
    unmet = (each for each in earlier if (each.outline.file, each.outline.name) not in met)
    return [*latest, *(each for each in unmet if each.outline.key not in keys)]


def extended(
    earlier: TargetRecord,
    result: TargetResult,
    start: float,
    coverage: Coverage | None = None,
    elites: Sequence[tuple[float, Recipe]] = (),
    witnesses: Sequence[Recipe] = (),
) -> TargetRecord:
    """The record with one more run, which began `start` seconds into the campaign."""
    old = {milestone.id for milestone in earlier.findings}
    new = [
        Milestone(s.finding.id, s.finding.kind, earlier.cases + s.found_at, round(start + s.seconds, 3))
        for s in result.findings
        if s.finding.id not in old
    ]
    shares = [(r.judged_share, r.cases) for r in (earlier, result) if r.judged_share is not None and r.cases]
    weight = sum(cases for _, cases in shares)
    # A run that has not reached the target yet has nothing to say against an earlier failure.
    unreached = result.status == INCONCLUSIVE and not result.cases and earlier.status == FAILED
    record = attrs.evolve(
        earlier,
        status=earlier.status if unreached else result.status,
        reason=result.error or result.reason,
        cases=earlier.cases + result.cases,
        unjudged=earlier.unjudged + result.unjudged,
        seconds=round(earlier.seconds + result.seconds, 3),
        judged_share=sum(share * cases for share, cases in shares) / weight if shares else None,
        where=dict(collections.Counter(earlier.where) + collections.Counter(result.where)),
        ratios=dict(collections.Counter(earlier.ratios) + collections.Counter(result.ratios)),
        findings=earlier.findings + new,
        unexamined=[gap.text for gap in result.unexamined] if result.cases else earlier.unexamined,
        warnings=result.warnings if result.cases else earlier.warnings,
        witnesses=[
            *witnesses,
            *(each for each in earlier.witnesses if not result.cases and each not in witnesses),
        ],
        coverage=_covered(earlier.coverage, result.coverage),
    )
    if coverage is None:
        return record
    return attrs.evolve(
        record,
        classes=result.classes_met,
        missed=result.classes_missed,
        pairs=_masks(result.classes_met, coverage),
        possible_pairs=result.pairs[1],
        elites=[Elite(ratio, recipe) for ratio, recipe in elites],
    )


def encode(record: CampaignRecord) -> bytes:
    return json.dumps({"format": FORMAT} | _CONVERTER.unstructure(record), separators=(",", ":")).encode()


def decode(content: bytes) -> CampaignRecord:
    """Raises ValueError, with words that follow the file's name."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise ValueError('has no "format" number, so it is not a kernfuzz campaign')
    if document["format"] > FORMAT:
        raise ValueError(
            f"has format {document['format']}, newer than the {FORMAT} that this kernfuzz reads: upgrade it"
        )
    try:
        record = _CONVERTER.structure(document, CampaignRecord)
        for target in record.targets:
            target.met_pairs()
    except cattrs.BaseValidationError as error:
        raise ValueError(f"is malformed: {cattrs.transform_error(error)[0]}") from None
    except ValueError:
        raise ValueError("is malformed: its pairs do not fit its classes") from None
    if not all(each.outline.is_whole for target in record.targets for each in target.coverage):
        raise ValueError("is malformed: its coverage does not fit its source")
    return record
