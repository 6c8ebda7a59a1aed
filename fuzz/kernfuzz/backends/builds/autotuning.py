"""Triton's autotuner: one choice in every process, on record, and at no cost in the kernel's time.

Timings differ between processes and between sizes, so a failure would change its configuration while it
shrinks, and again at every replay. Here all configurations that can launch are equally fast, and Triton
takes the first of them. Each is still launched once, because the trials are what makes a kernel that adds
into its output wrong at a new size.
"""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.watching import note_limits, watches
from kernfuzz.data.verdict import Tuned
from kernfuzz.phase import building, launching

_AUTOTUNER = "triton.runtime.autotuner"
INDUCTOR_LIMIT = "other configurations of Triton kernels under torch.compile: it runs only its own choice"


def _is_stock(tuner: Any) -> bool:
    """A subclass may save its timings for later programs, so it must get real ones."""
    return type(tuner) is sys.modules[_AUTOTUNER].Autotuner


def _launch_once(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    driver = sys.modules[_AUTOTUNER].driver.active
    if hasattr(driver, "get_device_interface"):  # that of `kernfuzz lower` has no device
        with launching():
            launch()
            driver.get_device_interface().synchronize()  # a launch returns at once, even if it never ends
    return [0.0] * len(quantiles)


def _timed_trial(bench: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """All the launches that time one configuration share one timeout."""
    with building(), launching():
        return bench(*args, **options)


def _trial(bench: Callable[..., Any], tuner: Any, /, *args: Any, **options: Any) -> Any:
    if not _is_stock(tuner):
        return _timed_trial(bench, tuner, *args, **options)
    tuner.do_bench = _launch_once
    with building():
        return bench(tuner, *args, **options)


def _without_disk(
    check: Callable[..., bool], tuner: Any, key: Any, configurations: Any, tune: Callable[[], None]
) -> bool:
    """Reading would skip the trials, and writing would leave our timings to the user's own programs."""
    if not _is_stock(tuner):
        return check(tuner, key, configurations, tune)
    tune()
    return False


def _run(run: Callable[..., Any], tuner: Any, /, *args: Any, **options: Any) -> Any:
    # The choice is stored just before its launch, so one that is there afterwards is this call's.
    vars(tuner).pop("best_config", None)
    try:
        return run(tuner, *args, **options)
    finally:
        if len(tuner.configs) > 1 and (chosen := getattr(tuner, "best_config", None)) is not None:
            settings = ", ".join(f"{name}={value}" for name, value in chosen.all_kwargs().items())
            for watch in watches:
                watch.tuned.add(Tuned(tuner.base_fn.__name__, settings, len(tuner.configs)))


def _hook_triton(autotuner: ModuleType) -> None:
    wrap(autotuner.Autotuner, "_bench", _trial)
    wrap(autotuner.Autotuner, "check_disk_cache", _without_disk)
    wrap(autotuner.Autotuner, "run", _run)


def _run_under_inductor(run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    note_limits(INDUCTOR_LIMIT)
    return run(*args, **options)


def _hook_inductor(heuristics: ModuleType) -> None:
    """torch.compile has an autotuner of its own, which keeps its choice on disk for every process."""
    wrap(heuristics.CachingAutotuner, "bench", _timed_trial)
    wrap(heuristics.CachingAutotuner, "run", _run_under_inductor)


def install() -> None:
    when_imported(_AUTOTUNER, _hook_triton)
    when_imported("torch._inductor.runtime.triton_heuristics", _hook_inductor)
