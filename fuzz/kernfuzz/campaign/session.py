"""What `run`, `replay` and `sweep` share: one stream of events, `--strict`, and the summary."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import attrs

from kernfuzz.data.events import INCONCLUSIVE, PASSED, SKIPPED, Emit, Event, Problem, Summary, TargetResult
from kernfuzz.errors import HarnessError
from kernfuzz.workers.worker import Interrupted


def strictly(result: TargetResult) -> TargetResult:
    gaps = [each.text for each in result.unexamined if not each.lasting]
    if result.status != PASSED or not (gaps or result.warnings):
        return result
    cause = "something was not examined" if gaps else "there is a warning"
    return attrs.evolve(result, status=INCONCLUSIVE, reason=f"{cause}, and --strict is set")


class Session:
    """Calling it passes an event on, one at a time. Setting `stopping` ends the work early."""

    def __init__(self, emit: Emit, stopping: threading.Event | None = None, *, strict: bool = False) -> None:
        self.started, self.stopping = time.monotonic(), stopping or threading.Event()
        self._emit, self._strict, self._lock = emit, strict, threading.RLock()
        self._problems: list[str] = []
        self._results: dict[tuple[str, str], TargetResult] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Problem):
                if event.message in self._problems:
                    return
                self._problems.append(event.message)
            elif isinstance(event, TargetResult):
                event = self.keep(event)
            self._emit(event)

    def keep(self, result: TargetResult) -> TargetResult:
        """For the summary alone. A later result of the same target replaces it."""
        result = strictly(result) if self._strict else result
        self._results[result.name, result.sweep.name if result.sweep else ""] = result
        return result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Whatever ends the work, there is still a summary."""
        try:
            yield
        except Interrupted:
            pass
        except HarnessError as error:
            self(Problem(str(error)))

    def require_a_verdict(self, complaint: str) -> None:
        """A skip is never a pass."""
        if not self._problems and all(result.status == SKIPPED for result in self._results.values()):
            self(Problem(complaint))

    def finish(self, order: list[str], **fields: Any) -> Summary:
        """`order` is that of the targets' names."""
        places = {name: place for place, name in enumerate(order)}
        summary = Summary(
            targets=sorted(self._results.values(), key=lambda result: places.get(result.name, 0)),
            problems=self._problems,
            seconds=time.monotonic() - self.started,
            interrupted=self.stopping.is_set(),
            strict=self._strict,
            **fields,
        )
        self(summary)
        return summary
