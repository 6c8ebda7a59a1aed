"""Adapting jax's interpreters, at the first Pallas kernel that is traced for one of them.

jax has no public way to learn of a race or of a launch, so this module rests on its private names.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dispatch
from jax._src.interpreters import mlir
from jax._src.pallas import pallas_call, primitives
from jax._src.pallas.mosaic.interpret import interpret_pallas_call, race_detection_state, shared_memory, utils
from jax.experimental.pallas import tpu as pltpu

from kernfuzz.backends import poison
from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.backends.interpreters.pallas_interpreter import GENERIC_NAME, TPU_NAME
from kernfuzz.backends.interpreters.pallas_kernels import Parameters, equations
from kernfuzz.backends.watching import note_limits, watches
from kernfuzz.declare.options import skip
from kernfuzz.errors import short_path

COMPILED = "the kernel as compiled for a device: a Pallas interpreter ran it"
RACES_AND_BOUNDS = "races, and accesses out of bounds: the generic Pallas interpreter sees neither"
LEFT_OVER = "a semaphore is not zero when the kernel ends: some DMA or signal is never waited for"
# Each DMA takes an entry of the vector clock, and a race between two that share one is missed. By default
# they all share one. Here they take turns, so that happens only to DMAs about this many apart.
CLOCK_ENTRIES = 1024
# The detector compares each access with every earlier one to its buffer, so it keeps only the latest.
REMEMBERED_ACCESSES = 256
# The TPU interpreter spends about 10 ms on a point of the grid, and a long grid would pass for a hang.
MAX_POINTS, MAX_POINTS_WITH_DMAS = 128, 512
DETECTING = pltpu.InterpretParams(
    detect_races=True,
    vector_clock_size=CLOCK_ENTRIES,
    uninitialized_memory="nan",
    out_of_bounds_reads="raise",
)
_ACCESS = re.compile(r"(read|write) of \W*(\w+).*?\)\[(.*)\] from .*?,? (\S+?:\d+|pallas_call)")
_dma_numbers = itertools.count()


def _needs_gpu(equation: Any) -> bool:
    """Masked loads, atomics and arrays as indices of a Ref: a TPU has none, nor has its interpreter."""
    name = equation.primitive.name
    if name in ("get", "swap", "addupdate"):
        indices = equation.invars[1 if name == "get" else 2 :]
        return any(index.aval.shape for index in indices)
    return name.startswith(("atomic_", "masked_load"))


def _points(parameters: Parameters) -> int:
    grid = parameters["grid_mapping"].grid if "grid_mapping" in parameters else ()
    return math.prod(size for size in grid if isinstance(size, int))


def _suits_generic(parameters: Parameters, steps: list[Any]) -> bool:
    """Whether the TPU interpreter would misjudge the kernel, or take minutes over it."""
    options = parameters.get("compiler_params")
    if (options is not None and not isinstance(options, pltpu.CompilerParams)) or any(map(_needs_gpu, steps)):
        return True
    if "grid_mapping" not in parameters:
        return False
    if any(step.primitive.name.startswith(("dma_", "semaphore_")) for step in steps):
        if _points(parameters) > MAX_POINTS_WITH_DMAS:
            skip(f"the Pallas TPU interpreter is too slow for grids of over {MAX_POINTS_WITH_DMAS} points")
        return False
    # A GPU's aliased output starts as the input, and a TPU's block of it does not. A kernel that asks for
    # the generic interpreter and names no TPU option may be written for either.
    in_place = parameters["interpret"] and parameters["input_output_aliases"] and options is None
    return bool(in_place) or _points(parameters) > MAX_POINTS


def _note_generic_launch() -> None:
    for watch in watches:
        watch.interpreter = watch.interpreter or GENERIC_NAME
    note_limits(COMPILED, RACES_AND_BOUNDS)


def _has_host() -> bool:
    """Callbacks need it, and JAX_PLATFORMS may leave it out."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def _generic(parameters: Parameters) -> Parameters:
    if _has_host():
        jax.debug.callback(_note_generic_launch)  # a jitted kernel is traced once, and launched often
    else:
        _note_generic_launch()
    return parameters | {"interpret": GENERIC_NAME}  # any true value selects it


def as_asked(parameters: Parameters) -> Parameters:
    """The parameters of a kernel that names an interpreter, such that its launches are noticed."""
    return _generic(parameters) if parameters["interpret"] is True else interpreted(parameters)


def interpreted(parameters: Parameters) -> Parameters:
    """A kernel's parameters, with the interpreter that suits it switched on."""
    chosen = parameters.get("interpret")
    if chosen in (DETECTING, GENERIC_NAME):  # transformations bind a kernel again
        return parameters
    steps = list(equations(parameters))
    if any(step.primitive.name == "prng_random_bits" for step in steps):
        skip("the Pallas TPU interpreter returns zeros for the hardware generator")
    if _points(parameters) == 0:
        skip("the Pallas interpreters read a first block even of an empty grid")
    if isinstance(chosen, pltpu.InterpretParams):  # its author may want several cores, or padded bounds
        checks = {"detect_races": True, "vector_clock_size": CLOCK_ENTRIES, "uninitialized_memory": "nan"}
        return parameters | {"interpret": dataclasses.replace(chosen, **checks)}
    if chosen not in (None, False, True):
        return parameters
    if _suits_generic(parameters, steps):
        return _generic(parameters)
    return parameters | {"interpret": DETECTING}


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
    return bool(watches) and numeric and jax.dtypes.itemsize_bits(dtype) >= 8 and _has_host()


def _unwritten_value(original: Callable[..., Any], dtype: Any, *mode: Any, **named: Any) -> Any:
    return poison.unwritten(np.dtype(dtype)) if _can_poison(dtype) else original(dtype, *mode, **named)


def _unwritten_array(original: Callable[..., Any], shape: Any, dtype: Any, *mode: Any, **named: Any) -> Any:
    """jax's own is always NaN, which a comparison swallows, or the largest integer, which a minimum does.
    The case's poison is asked for at run time, since a jitted kernel is traced once."""
    if not _can_poison(dtype):
        return original(shape, dtype, *mode, **named)
    element = jax.ShapeDtypeStruct((), dtype)
    return jnp.full(shape, jax.pure_callback(lambda: poison.unwritten(element.dtype), element), dtype)


def settle() -> None:
    """Wait for the case's launches. A failed one would otherwise fail every later launch too."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:  # the kernel's outputs carry the same error
        dispatch.runtime_tokens.clear()
    pltpu.reset_tpu_interpret_mode_state()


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
