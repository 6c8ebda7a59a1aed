"""Triton's autotuner: the case chooses its configuration, on record, and at no cost in the kernel's time.

Timings differ between processes and between sizes, so a failure would change its configuration while it
shrinks, and again at every replay. Here nothing is timed. Triton's own `run` does the work, with its hooks
and heuristics, and is steered only through what its cache holds and what its pruning gives.
"""

import contextlib
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import attrs

from kernfuzz.backends.builds.configurations import name_configuration
from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.watching import note_limits, watches
from kernfuzz.data.tuning import MAX_TRIALS, Trials, Tuned
from kernfuzz.phase import building, launching

if TYPE_CHECKING:
    from kernfuzz.backends.interpreters import Watch

_AUTOTUNER = "triton.runtime.autotuner"
_DROPPING = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
INDUCTOR_LIMIT = "other configurations of Triton kernels under torch.compile: it runs only its own choice"


@attrs.define
class Tuner:
    """One autotuned kernel, for the length of one case."""

    name: str
    cache: dict[Any, Any] = attrs.field(factory=dict)  # of a first call: it starts empty
    dropped: dict[str, None] = attrs.field(factory=dict)


class _Warm(dict[Any, Any]):
    """A cache that has met every key."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration

    def __contains__(self, key: object) -> bool:
        self[key] = self._configuration
        return True


def _is_stock(tuner: Any) -> bool:
    """A subclass may save its cache or its timings for later programs, so it is left none of ours."""
    return type(tuner) is sys.modules[_AUTOTUNER].Autotuner


def drops(error: BaseException) -> bool:
    """Whether Triton would go on to another configuration."""
    if any(kind.__name__ in _DROPPING for kind in type(error).__mro__):
        return True
    while error.__cause__ is not None:
        error = error.__cause__
    # In the interpreter, a static assertion is Python's own.
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_new_static_assert" for frame, _ in frames)


def _launch_once(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """All that can launch are equally fast, so Triton takes the first of them."""
    autotuner = sys.modules[_AUTOTUNER]
    driver: Any = None if autotuner.knobs.runtime.interpret else autotuner.driver.active
    try:
        with launching():
            launch()
            if hasattr(driver, "get_device_interface"):  # a launch returns at once, even if it never ends
                driver.get_device_interface().synchronize()
    except Exception as error:
        if not drops(error):
            raise
        return [math.inf] * len(quantiles)
    return [0.0] * len(quantiles)


def _timed_trial(bench: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """All the launches that time one configuration share one timeout."""
    with building(), launching():
        return bench(*args, **options)


@contextlib.contextmanager
def _trying(tuner: Any, configuration: Any) -> Iterator[None]:
    for watch in watches:
        watch.trial = f"{tuner.base_fn.__name__} with {name_configuration(configuration)}"
    try:
        yield
    finally:
        for watch in watches:
            watch.trial = ""


def _trial(bench: Callable[..., Any], tuner: Any, /, *args: Any, **options: Any) -> Any:
    if _is_stock(tuner):
        tuner.do_bench = _launch_once
    if vars(tuner).get("do_bench") is not _launch_once:
        note_limits(f"other configurations of {tuner.base_fn.__name__}: its own tuner chooses by time")
        bench = functools.partial(_timed_trial, bench)
    with building(), _trying(tuner, options["config"]):
        return bench(tuner, *args, **options)


def _without_disk(
    check: Callable[..., bool], tuner: Any, key: Any, configurations: Any, tune: Callable[[], None]
) -> bool:
    """Reading would skip the trials, and writing would leave our timings to the user's own programs."""
    if not _is_stock(tuner):
        return check(tuner, key, configurations, tune)
    tune()
    return False


def _by_name(configurations: Sequence[Any]) -> dict[str, Any]:
    return {name_configuration(each): each for each in configurations}


def _tuner_in(watch: "Watch", kernel: str, listed: Sequence[str]) -> Tuner:
    """Namesakes with other configurations are numbered, in the order of their first launches."""
    key = (kernel, *listed)
    if key not in watch.tuners:
        earlier = sum(other[0] == kernel for other in watch.tuners)
        watch.tuners[key] = Tuner(f"{kernel} #{earlier + 1}" if earlier else kernel)
    return watch.tuners[key]


def _record(
    tuner: Any, own: Tuner, listed: Sequence[str], offered: Sequence[str], tried: Sequence[str]
) -> None:
    # The choice is stored just before its launch, and is removed before each run.
    if (chosen := getattr(tuner, "best_config", None)) is None:
        return
    pruned = tuple(name for name in listed if name not in offered)
    launched = tuple(name for name in tried if name not in own.dropped)
    tuned = Tuned(
        own.name,
        name_configuration(chosen),
        len(listed),
        tuple(offered),
        pruned,
        tuple(own.dropped),
        launched,
    )
    for watch in watches:
        watch.tuned.add(tuned)


@contextlib.contextmanager
def _steered(tuner: Any, cache: dict[Any, Any], trials: list[Any]) -> Iterator[dict[Any, Any]]:
    """Gives the timings of the trials, once it has ended."""
    timings: dict[Any, Any] = {}
    ours = {
        "cache": cache,
        "prune_configs": lambda options: trials,
        "do_bench": _launch_once,
        "cache_results": False,
        "configs_timings": {},
    }
    theirs = {name: value for name, value in vars(tuner).items() if name in ours}
    vars(tuner).update(ours)
    try:
        yield timings
    finally:
        timings.update(tuner.configs_timings)
        for name in ours:
            del vars(tuner)[name]
        vars(tuner).update(theirs)
        if _is_stock(tuner):  # for code that looks up what was chosen
            tuner.cache.update(cache)


def _run_chosen(
    run: Callable[[], Any], tuner: Any, own: Tuner, listed: list[str], offered: dict[str, Any]
) -> Any:
    """With the case's configuration, or else the first that can launch."""
    tuning, refusals = watches[-1].tuning, list[Exception]()
    order = sorted(offered, key=lambda name: name != tuning.chosen.get(own.name))
    count = MAX_TRIALS if tuning.trials is Trials.FIRST_CALL else 1
    for start in range(0, len(order), count):
        group = [offered[name] for name in order[start : start + count]]
        cache = own.cache if tuning.trials is Trials.FIRST_CALL else _Warm(group[0])
        known, timings = set(cache), dict[Any, Any]()
        try:
            with _steered(tuner, cache, group) as timings:
                return run()
        except Exception as error:
            if not drops(error):
                if "best_config" not in vars(tuner):  # one of the trials raised
                    tuner.best_config, timings = group[0], {each: [] for each in group}
                raise
            refusals.append(error)
            own.dropped |= dict.fromkeys(order[start : start + count])
            vars(tuner).pop("best_config", None)
            for key in set(cache) - known:
                del cache[key]
        finally:
            own.dropped |= {name_configuration(each): None for each, t in timings.items() if math.inf in t}
            _record(tuner, own, listed, list(offered), list(_by_name(list(timings))))
    raise refusals[0]


def _run(run: Callable[..., Any], tuner: Any, /, *args: Any, **options: Any) -> Any:
    if not watches:
        return run(tuner, *args, **options)
    watch, kernel, listed = watches[-1], tuner.base_fn.__name__, list(_by_name(tuner.configs))
    # A list that was cut down to one must still show that a saved configuration is gone.
    if len(tuner.configs) == 1 and kernel not in watch.tuning.chosen:
        return run(tuner, *args, **options)
    own = _tuner_in(watch, kernel, listed)
    if 0 < watch.position < len(listed):
        watch.tuning = watch.tuning.choosing(own.name, listed[watch.position])
    vars(tuner).pop("best_config", None)
    if watch.tuning.trials is not Trials.NEW_KEYS and len(tuner.configs) > 1:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        if offered := _by_name(tuner.prune_configs(options)):  # with none, Triton says what is wrong
            return _run_chosen(lambda: run(tuner, *args, **options), tuner, own, listed, offered)
    try:
        return run(tuner, *args, **options)
    finally:
        _record(tuner, own, listed, listed, ())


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
