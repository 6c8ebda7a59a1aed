"""Telling the case in flight what a simulated launch saw. The simulator's own faults stay its own."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

from kernfuzz.backends import poison
from kernfuzz.backends.simulated.device import WHERE
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import skip
from kernfuzz.simulator.report import NotModelled, Report, Stopped, Terms

TRACEBACK_FRAMES = 6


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


def watched(launch: Callable[[Terms, Report], None], limit: str) -> Report:
    """`limit` is what no launch of its kind can show."""
    report = Report(limits={limit})
    try:
        with poison.paused(), ours():
            launch(Terms(watches[-1].schedule, watches[-1].any_order) if watches else Terms(), report)
    finally:
        for watch in watches:
            watch.interpreter = WHERE
            watch.faults += report.faults
            watch.hints += report.hints
            watch.warnings |= report.warnings
            watch.limits |= report.limits
            watch.vast |= report.vast
    return report
