"""What a run or a replay is asked to do."""

import os
from pathlib import Path

import attrs

from kernfuzz.backends import SHARERS_VARIABLE
from kernfuzz.generate.profile import DEFAULT_MEMORY_LIMIT
from kernfuzz.workers.settings import DEFAULT_TIMEOUT, WorkerSettings

# With neither --time nor --cases, each target gets whichever of these it reaches first.
DEFAULT_CASES, DEFAULT_SECONDS = 2000, 30.0
DEFAULT_MAX_FINDINGS = 5
DEFAULT_STATE = ".kernfuzz"
# Each engine, and the share of shapes that Hypothesis, which is many times slower, draws under it.
ENGINES = {"auto": 0.06, "sampler": 0.0, "hypothesis": 1.0, "atheris": 0.0}


@attrs.frozen(kw_only=True)
class Options:
    specs: tuple[str | bytes, ...]
    also: tuple[str, ...] = ()  # targets to load, but not to select
    corpus: Path
    devices: tuple[str, ...] = ()
    timeout: float = DEFAULT_TIMEOUT
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    import_path: tuple[str, ...] = ()
    workers: int = 1
    seconds: float | None = None
    cases: int | None = None
    seconds_each: float | None = None  # for a target's cases; unlike `seconds`, it cuts no shrinking short
    seed: int = 0
    max_findings: int = DEFAULT_MAX_FINDINGS
    engine: str = "auto"
    state: Path | None = None  # where campaigns are kept; None keeps nothing
    resume: bool = False
    campaign: str | None = None  # the start of the id of the campaign to resume
    length_given: bool = False  # by a flag, which goes before the time that a resumed campaign has left
    scheduler: str | None = None
    strict: bool = False

    def worker_settings(self, index: int = 0) -> WorkerSettings:
        """Workers take the devices in turn, and share out the cores and each device's memory."""
        count, environment = max(len(self.devices), 1), {}
        if self.workers > 1:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            sharers = len(range(index % count, self.workers, count))
            environment = {
                "OMP_NUM_THREADS": str(max(cores // self.workers, 1)),
                SHARERS_VARIABLE: str(sharers),
            }
        return WorkerSettings(
            specs=self.specs,
            also=self.also,
            device=self.devices[index % count] if self.devices else None,
            timeout=self.timeout,
            memory_limit=self.memory_limit,
            neighbours=self.workers,
            environment={name: value for name, value in environment.items() if name not in os.environ},
            import_path=self.import_path,
        )
