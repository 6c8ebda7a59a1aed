"""What jax's interpreters see, and the memory that they start with.

jax has no public way to learn of a race or of a launch, so this module rests on its private names.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import mlir
from jax._src.pallas import pallas_call, primitives
from jax._src.pallas.mosaic.interpret import interpret_pallas_call, race_detection_state, shared_memory, utils

from kernfuzz.backends import poison
from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.backends.interpreters.pallas_interpreter import TPU_NAME
from kernfuzz.backends.watching import note_limits, watches
from kernfuzz.declare.options import skip
from kernfuzz.errors import short_path

COMPILED = "the kernel as compiled for a device: a Pallas interpreter ran it"
LEFT_OVER = "a semaphore is not zero when the kernel ends: some DMA or signal is never waited for"
# The detector compares each access with every earlier one to its buffer, so it keeps only the latest.
REMEMBERED_ACCESSES = 256
_ACCESS = re.compile(r"(read|write) of \W*(\w+).*?\)\[(.*)\] from .*?,? (\S+?:\d+|pallas_call)")
_dma_numbers = itertools.count()


def has_host() -> bool:
    """Callbacks need it, and JAX_PLATFORMS may leave it out."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    try:
        return pallas_call._pallas_call_lowering(context, *operands, **parameters)
    except NotImplementedError as error:
        if watches and parameters["interpret"]:
            skip(f"the Pallas interpreter does not implement this: {error}")
        raise


def _begin_launch(initialize: Callable[..., Any], *args: Any, interpret_params: Any) -> Any:
    """The order of DMAs is chosen here, at run time, so that both orders share one compilation."""
    for watch in watches[-1:]:
        watch.interpreter = TPU_NAME
        note_limits(COMPILED)
        order = "eager" if watch.stress else "on_wait"
        interpret_params = dataclasses.replace(interpret_params, dma_execution_mode=order)
    return initialize(*args, interpret_params=interpret_params)


def _clock_entry(_: Any, memory: Any) -> int:
    return int(memory.num_cores + next(_dma_numbers) % (memory.vector_clock_size - memory.num_cores))


def _forgetting(check: Callable[..., None], detector: Any, *args: Any, **options: Any) -> None:
    check(detector, *args, **options)
    with detector.lock:
        for history in (detector.reads, detector.writes):
            for buffer, accesses in history.items():
                if len(accesses) > REMEMBERED_ACCESSES:  # a new list, as another core may be reading this one
                    history[buffer] = accesses[-REMEMBERED_ACCESSES:]


def _overlap(overlap: Callable[..., bool], *parts: slice | int) -> bool:
    """The detector's own test asserts that no slice has a step."""
    if slice(None) in parts or all(getattr(part, "step", None) in (None, 1) for part in parts):
        return overlap(*parts)
    first, second = (range(p.start, p.stop, p.step or 1) if isinstance(p, slice) else [p] for p in parts)
    return any(index in second for index in first)


def _region(ranges: str) -> str:
    return re.sub(r"slice\((\w+), (\w+), \w+\)", r"\1:\2", ranges).replace("None", "").strip("(,)") or "..."


def _note_race(report: str) -> None:
    """The detector never raises: it prints both accesses, each with its whole vector clock."""
    accesses = [
        f"a {verb} of {space}[{_region(ranges)}] at {short_path(place)}"
        for verb, space, ranges, place in _ACCESS.findall(report)
    ]
    for watch in watches:
        watch.race = watch.race or f"nothing orders {' and '.join(accesses) or 'two accesses'}"


def _note_print(text: str = "", *more: Any, **options: Any) -> None:
    """A semaphore that is left over is only printed too."""
    if "has non-zero count" not in str(text):
        print(text, *more, **options)
        return
    for watch in watches:
        watch.race = watch.race or LEFT_OVER


def _can_poison(dtype: Any) -> bool:
    numeric = any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
    return bool(watches) and numeric and jax.dtypes.itemsize_bits(dtype) >= 8 and has_host()


def _unwritten_value(original: Callable[..., Any], dtype: Any, *mode: Any, **named: Any) -> Any:
    return poison.unwritten(np.dtype(dtype)) if _can_poison(dtype) else original(dtype, *mode, **named)


def _unwritten_array(original: Callable[..., Any], shape: Any, dtype: Any, *mode: Any, **named: Any) -> Any:
    """jax's own is always NaN, which a comparison swallows, or the largest integer, which a minimum does.
    The case's poison is asked for at run time, since a jitted kernel is traced once."""
    if not _can_poison(dtype):
        return original(shape, dtype, *mode, **named)
    element = jax.ShapeDtypeStruct((), dtype)
    return jnp.full(shape, jax.pure_callback(lambda: poison.unwritten(element.dtype), element), dtype)


mlir.register_lowering(pallas_call.pallas_call_p, _lower)
wrap(interpret_pallas_call, "_initialize_shared_memory", _begin_launch)
wrap(shared_memory.SharedMemory, "get_random_virtual_device_id", _clock_entry)
wrap(race_detection_state.RaceDetectionState, "check_read", _forgetting)
wrap(race_detection_state.RaceDetectionState, "check_write", _forgetting)
wrap(race_detection_state, "_slices_overlap", _overlap)
wrap(utils, "get_uninitialized_value", _unwritten_value)
wrap(utils, "get_uninitialized_array", _unwritten_array)
wrap(primitives, "uninitialized_value", _unwritten_array)
race_detection_state.print = _note_race
interpret_pallas_call.print = _note_print
