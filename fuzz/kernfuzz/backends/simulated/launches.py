"""Telling the case in flight what a simulated launch saw. The simulator's own faults stay its own."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kernfuzz.backends import poison
from kernfuzz.backends.simulated.device import WHERE
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import skip
from kernfuzz.simulator.report import NotModelled, Report, Stopped, Terms

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

TRACEBACK_FRAMES = 6
_idle = False


@contextlib.contextmanager
def idling() -> Iterator[None]:
    """Launches do nothing, which shows what a result owes to them."""
    global _idle
    _idle = True
    try:
        yield
    finally:
        _idle = False


@contextlib.contextmanager
def ours() -> Iterator[None]:
    """Surrounds the simulator's own code. A skip is what no wrapper of the user's can swallow."""
    try:
        yield
    except NotModelled as reason:
        skip(str(reason))
    except (Stopped, MemoryError):
        raise
    except Exception as error:
        text = "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES))
        message = f"the simulator failed, not the kernel:\n{text}"
        for watch in watches:
            watch.broken = message
        skip(message)


def _terms(watch: "Watch") -> Terms:
    return Terms(watch.schedule, watch.any_order, watch.threads)


def watched(launch: Callable[[Terms, Report], None], limit: str) -> Report:
    """`limit` is what no launch of its kind can show."""
    report = Report(limits={limit})
    try:
        if not _idle:
            with poison.paused(), ours():
                launch(_terms(watches[-1]) if watches else Terms(), report)
    finally:
        for watch in watches:
            watch.interpreter = WHERE
            watch.faults += report.faults
            watch.hints += report.hints
            watch.warnings |= report.warnings
            watch.limits |= report.limits
            watch.vast |= report.vast
    return report
