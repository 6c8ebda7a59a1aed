"""One line of JSON for each trial, written as it ends, so that a run can be stopped and resumed."""

import json
from pathlib import Path

import attrs

FIRST, ONWARD = "kernfuzz", "kernfuzz, going on"


@attrs.define(kw_only=True)
class Trial:
    """One test of one kernel with one seed. Seconds are CPU seconds."""

    test: str
    kernel: str
    seed: int
    cases: int = 0
    seconds: float = 0.0  # in all, shrinking included
    found_at: int | None = None
    found_seconds: float | None = None
    sizes: list[int] = attrs.field(factory=list)  # of each finding
    kinds: list[str] = attrs.field(factory=list)  # likewise
    needs: int = 0  # printed as such, in all its findings
    only_with: int = 0  # printed as necessary, but not enough
    false_needs: list[str] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)


def load(path: Path) -> list[Trial]:
    return [Trial(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def append(path: Path, trial: Trial) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(attrs.asdict(trial)) + "\n")
