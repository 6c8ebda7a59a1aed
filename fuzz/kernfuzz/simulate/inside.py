"""In a process of the simulated program: setting up the device, and passing on what the simulator sees."""

import atexit
import importlib
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from kernfuzz.backends import SIMULATED, interpreters
from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.poison import FILLS
from kernfuzz.backends.simulated import device, illusion, launches
from kernfuzz.backends.watching import watches
from kernfuzz.data.tuning import AS_A_PROGRAM, FIRST_CONFIGURATION
from kernfuzz.declare.options import Skip
from kernfuzz.errors import user_line
from kernfuzz.simulate import journal
from kernfuzz.simulate.journal import Topic
from kernfuzz.simulator.report import RAN_AS_PTX, Stopped

MOST_HINTS = 3
_position = int(os.environ.get(journal.POSITION_VARIABLE, "0"))
_watch = interpreters.Watch(
    "cpu",
    stress=False,
    schedule=int(os.environ.get(journal.SEED_VARIABLE, "0")),
    # Trials would end at the first configuration.
    tuning=FIRST_CONFIGURATION if _position else AS_A_PROGRAM,
    position=_position,
    threads=os.environ.get(journal.THREADS_VARIABLE) == "1",
    any_order=os.environ.get(journal.ANY_ORDER_VARIABLE) == "1",
)
_told: set[str] = set()  # the limits and configurations, which every launch would repeat
_hinted: set[str] = set()


def why_skipped(error: BaseException) -> str | None:
    """What the simulator lacks, if that is what an exception comes from."""
    _pass_on()
    return str(error) if isinstance(error, Skip) else illusion.excuse(error)


def _pass_on() -> None:
    while _watch.faults:
        fault = _watch.faults.pop(0)
        identity = f"{fault.symptom} {fault.place or fault.message}"
        trial = f"\nin the autotuner's trial of {_watch.trial}" if _watch.trial else ""
        journal.write(Topic.FAULT, fault.message + trial, kind=fault.kind, identity=identity)
    while _watch.warnings:
        journal.write(Topic.WARNING, _watch.warnings.pop())
    while _watch.tuned:
        tuned = _watch.tuned.pop()
        if (identity := f"{tuned.kernel} {tuned.configuration}") not in _told:
            _told.add(identity)
            stands_in = bool(_position) and tuned.configuration != _watch.tuning.chosen.get(tuned.kernel)
            journal.write(
                Topic.TUNED,
                tuned.configuration,
                kind=tuned.kernel,
                identity=identity,
                choices=tuned.choices,
                stands_in=stands_in,
            )
    for hint in _watch.hints:  # only a truth and a second poison could tell
        if not hint.startswith(RAN_AS_PTX) and len(_hinted) < MOST_HINTS:
            _hinted.add(hint)
            _watch.limits.add(f"whether an undefined value reaches a result: {hint}")
    _watch.hints.clear()
    for limit in sorted(_watch.limits - _told):
        _told.add(limit)
        journal.write(Topic.LIMIT, limit)
    if _watch.broken:
        journal.write(Topic.BROKEN, _watch.broken)
        _watch.broken = None


def _launch(launch: Callable[..., Any], *args: Any, **options: Any) -> Any:
    modelled = True
    try:
        return launch(*args, **options)
    except Skip as reason:
        modelled = False
        journal.write(Topic.SKIPPED, str(reason))  # even if the program catches everything
        raise
    except Stopped as stop:
        if not _watch.faults:  # an assertion, which a test may expect and a thread may lose
            journal.write(Topic.WARNING, f"a launch stopped, which on a GPU spoils the context: {stop}")
        raise
    finally:
        if modelled:
            journal.write(Topic.LAUNCH)
        _pass_on()


def _uncaught(
    show: Callable[..., None], kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if (reason := why_skipped(error)) is None:
        show(kind, error, frames)
    else:
        journal.write(
            Topic.ENDED, f"{reason} (at {line})" if (line := user_line(error)) else reason, identity=reason
        )


def start() -> None:
    """Before the process imports torch or Triton."""
    interpreters.prepare(SIMULATED)
    illusion.prepare(SIMULATED)
    when_imported("torch", lambda _: importlib.import_module(f"{device.__package__}.torch_empty").install())
    device.STATE.dirty(FILLS["nan"])
    watches.append(_watch)
    wrap(launches, "watched", _launch)
    wrap(sys, "excepthook", _uncaught)
    atexit.register(_pass_on)
