"""A worker's main loop."""

import faulthandler
import functools
import gc
import itertools
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import attrs
import psutil

from kernfuzz.checks.runner import Runner
from kernfuzz.checks.truth import limit_memory
from kernfuzz.data.recipe import Call
from kernfuzz.declare.options import Skip
from kernfuzz.errors import HarnessError
from kernfuzz.phase import Phase, PhaseClock
from kernfuzz.workers.discover import catalog_of, load_targets
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.verdicts import VerdictFile

# Slow to import, and known to start no thread and open no device on import, so safe to fork after.
FORK_SAFE_MODULES = (
    "torch",
    "torch.fx.experimental.symbolic_shapes",
    "triton",
    "kernfuzz.backends.simulated.cuda_kernel",
    "kernfuzz.backends.torch_truth",
    "kernfuzz.backends.tasks.candidate",
    "jax",
    "jax.experimental.pallas.tpu",
)
# Memory is looked at no more often than this: in less time it cannot grow by much.
MEMORY_SECONDS = 0.04
# A full collection walks every compiled kernel that the process keeps. At Python's usual interval of 10, that
# takes a seventh of a simulated run. The younger generations keep theirs: a kernel's cycles may hold tensors.
FULL_COLLECTION_EVERY = 200


@attrs.frozen
class Batch:
    calls: list[Call]
    detail: bool
    seconds: float  # no further call starts after this long
    until_failure: bool
    recycle_bytes: float  # a batch with `seconds` also ends once the process is this large


@attrs.frozen
class Request:
    function: Callable[..., Any] | None  # None asks for the catalog
    arguments: tuple[Any, ...] = ()


@attrs.frozen
class Done:
    """Ends every answer. The next worker starts faster with the same modules already imported."""

    value: Any = None
    error: str | None = None
    modules: tuple[str, ...] = attrs.field(
        factory=lambda: tuple(m for m in FORK_SAFE_MODULES if m in sys.modules)
    )


@functools.cache
def _own_process() -> psutil.Process:
    return psutil.Process()


def _run_batch(runner: Runner, batch: Batch, verdicts: VerdictFile) -> None:
    deadline, measured = time.monotonic() + batch.seconds, time.monotonic()
    verdicts.begin()
    for call, following in itertools.zip_longest(batch.calls, batch.calls[1:]):
        verdict = runner.run(call, detail=batch.detail, following=following)
        verdicts.add(verdict)
        if verdict.spoiled or (verdict.failure and batch.until_failure) or time.monotonic() > deadline:
            return
        if deadline < math.inf and time.monotonic() > measured + MEMORY_SECONDS:
            measured = time.monotonic()
            if _own_process().memory_info().rss > batch.recycle_bytes:
                return


def serve(connection: Connection, settings: WorkerSettings, clock: PhaseClock, verdicts: VerdictFile) -> None:
    faulthandler.enable()
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
    # Ctrl-C is for the main process, so a KeyboardInterrupt here is one that the user's code raised.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    sys.path += [path for path in (os.getcwd(), *settings.import_path) if path not in sys.path]
    environment, frozen = dict(os.environ), Done().modules
    with clock.during(Phase.IMPORT):
        loaded = load_targets(settings.specs, settings.also)
    # A user's file may set variables before it imports a framework; preloading must see them too.
    changed = {name: value for name, value in os.environ.items() if environment.get(name) != value}
    connection.send(Done(changed, modules=(*loaded.fork_safe, *Done().modules)))
    limit_memory(settings.memory_limit)
    runner = Runner(loaded.targets, settings.device, clock)
    while True:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            return
        clock.set(Phase.HARNESS)
        try:
            if isinstance(message, Batch):
                _run_batch(runner, message, verdicts)
                done = Done()
            elif message.function is None:
                done = Done(catalog_of(loaded, settings.memory_limit))
            else:
                done = Done(message.function(runner, *message.arguments))
        except (HarnessError, Skip) as error:
            done = Done(error="; ".join([str(error), *loaded.problems]))
        except Exception:
            done = Done(
                error="\n".join([*loaded.problems, f"kernfuzz itself failed:\n{traceback.format_exc(-6)}"])
            )
        connection.send(done)
        if done.modules != frozen:
            # Walking a framework's objects takes each full collection as long as hundreds of cases.
            frozen = done.modules
            gc.freeze()
