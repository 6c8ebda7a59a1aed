"""What lowering found, for the terminal and as JSON."""

import textwrap
from typing import Any

import attrs

from kernfuzz.backends.offline.result import GROUPS, TPU, Lowered

_MOSAIC = "Mosaic operations before assembly, one for each vector register; not a cost"
_SASS = "SASS instructions"


@attrs.frozen
class Slope:
    dim: str
    sizes: tuple[int, int]
    per: int


@attrs.frozen
class Entry:
    target: str
    platform: str
    lowered: Lowered
    slope: Slope | None = None
    growth: dict[str, float] = attrs.field(factory=dict)  # of each group's count, along the slope

    @property
    def unit(self) -> str:
        return _MOSAIC if self.platform == TPU else _SASS


def headline(entry: Entry) -> str:
    lowered = entry.lowered
    if lowered.lowers is None:
        return f"{entry.target}  {lowered.status} for {entry.platform}: {lowered.problem or lowered.skipped}"
    verdict = f"{'lowers' if lowered.lowers else 'does not lower'} for {entry.platform}"
    if not lowered.expected:
        verdict += ", but is declared not to" if lowered.lowers else ", as declared"
    sizes = [f"{name} {size}" for name, size in lowered.dims.items()]
    return f"{entry.target}  {lowered.status}  {verdict}   {', '.join([lowered.dtype, *sizes])}"


def body(entry: Entry, *, listing: bool) -> str:
    lowered, lines = entry.lowered, []
    if lowered.rejection:
        lines.append(lowered.rejection)
    elif lowered.lowers and any(lowered.counts.values()):
        lines.append(f"{', '.join(one.kernel for one in lowered.listings)}: {entry.unit}")
        for group, counts in lowered.counts.items():
            if counts:
                each = ", ".join(f"{count} {name}" for name, count in counts.most_common())
                lines.append(f"  {group:<8}{counts.total():>6}  {each}")
    if entry.slope:
        growth = ", ".join(f"{group} {rate:g}" for group, rate in entry.growth.items() if rate) or "no change"
        first, second = entry.slope.sizes
        lines.append(f"slope per {entry.slope.per} {entry.slope.dim}, from {first} to {second}: {growth}")
    if lowered.note:
        lines.append(lowered.note)
    lines += [f"not examined: {each}" for each in lowered.untried]
    if listing:
        lines += [f"{one.kernel}:\n{one.text}" for one in lowered.listings]
    return textwrap.indent("\n".join(lines), "  ")


def as_json(entry: Entry) -> dict[str, Any]:
    lowered = entry.lowered
    return {
        "name": entry.target,
        "platform": entry.platform,
        "status": lowered.status,
        "lowers": lowered.lowers,
        "expected": lowered.expected,
        "message": lowered.rejection or lowered.problem or lowered.skipped or lowered.note,
        "dtype": lowered.dtype,
        "dims": lowered.dims,
        "unexamined": lowered.untried,
        "unit": entry.unit,
        "kernels": [
            {
                "name": one.kernel,
                "counts": {group: dict(one.counts[group]) for group in GROUPS},
                "listing": one.text,
            }
            for one in lowered.listings
        ],
        "slope": entry.slope and attrs.asdict(entry.slope) | {"counts": entry.growth},
    }
