"""How workers are set up."""

import attrs

from kernfuzz.generate.profile import DEFAULT_MEMORY_LIMIT

# Long enough for a first call that compiles.
DEFAULT_TIMEOUT = 60.0


@attrs.frozen
class WorkerSettings:
    specs: tuple[str | bytes, ...]  # TARGETS, or pickled targets
    device: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    neighbours: int = 1  # the workers on this machine, this one included
    environment: dict[str, str] = attrs.field(factory=dict)
    also: tuple[str, ...] = ()  # TARGETS to load, but not to select
    import_path: tuple[str, ...] = ()  # beyond the worker's own sys.path and its working directory
    directory: str | None = None  # the working directory, if not that of the process that holds the worker
