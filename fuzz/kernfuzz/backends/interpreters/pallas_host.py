"""Choosing an interpreter for a Pallas kernel. Import this at the first that is traced for one."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import dispatch
from jax.experimental.pallas import tpu as pltpu

from kernfuzz.backends.interpreters.pallas_hooks import COMPILED, has_host
from kernfuzz.backends.interpreters.pallas_interpreter import GENERIC_NAME, files_of
from kernfuzz.backends.interpreters.pallas_kernels import Parameters, equations
from kernfuzz.backends.watching import note_limits, watches
from kernfuzz.declare.options import Skip, skip

RACES_AND_BOUNDS = "races, and accesses out of bounds: the generic Pallas interpreter sees neither"
ONE_CORE = 'scratch memory that is carried along a "parallel" axis: a chip with two cores splits that axis'
# Each DMA takes an entry of the vector clock, and a race between two that share one is missed. By default
# they all share one. Here they take turns, so that happens only to DMAs about this many apart.
CLOCK_ENTRIES = 1024
# The TPU interpreter spends about 10 ms on a point of the grid, and a long grid would pass for a hang.
MAX_POINTS, MAX_POINTS_WITH_DMAS = 128, 512
DETECTING = pltpu.InterpretParams(
    detect_races=True,
    vector_clock_size=CLOCK_ENTRIES,
    uninitialized_memory="nan",
    out_of_bounds_reads="raise",
)
_PIPELINE, _INTERPRETER = "/pallas/mosaic/pipeline.py", "/pallas/mosaic/interpret/"
# The interpreter's checks raise other types than these.
_SLIP = re.compile(r"^(AttributeError|TypeError|NotImplementedError): .*", re.MULTILINE)
# What jax says of the code that the interpreter turns a kernel into.
_REFUSAL = re.compile(r"effects? not supported|with verifier errors", re.IGNORECASE)
_IN_CALLBACK = "error calling callback"

Kernel = tuple[str, str]  # a target, and where the kernel's function is
_traced: set[Kernel] = set()  # for the TPU interpreter, by the case in flight
# Those that it fails on, each with a reason to skip it if the generic one fails too.
_unsuited: dict[Kernel, str] = {}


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


def _kernel(parameters: Parameters) -> Kernel:
    return watches[-1].target if watches else "", str(parameters["jaxpr"].debug_info.func_src_info)


def _is_pipelines(step: Any) -> bool:
    """jax's pipeline rounds a ragged block's DMA up to a tile, which a TPU's buffers are padded to."""
    if step.primitive.name != "dma_start" or not step.source_info.traceback:
        return False
    return any(each.file_name.endswith(_PIPELINE) for each in step.source_info.traceback.frames)


def _suits_generic(parameters: Parameters, steps: list[Any]) -> bool:
    """Whether the TPU interpreter would misjudge the kernel, or take minutes over it."""
    options = parameters.get("compiler_params")
    if (options is not None and not isinstance(options, pltpu.CompilerParams)) or any(map(_needs_gpu, steps)):
        return True
    if "grid_mapping" not in parameters:
        return False
    if reason := _unsuited.get(_kernel(parameters)):
        skip(reason)
    blocks = (size for each in parameters["grid_mapping"].block_mappings for size in each.block_shape)
    # The TPU interpreter ignores the padding of a `pl.Element`.
    if _kernel(parameters) in _unsuited or any(any(getattr(size, "padding", ())) for size in blocks):
        return True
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


def _generic(parameters: Parameters) -> Parameters:
    if has_host():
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
    if "grid_mapping" in parameters:
        _traced.add(_kernel(parameters))
        semantics = getattr(parameters.get("compiler_params"), "dimension_semantics", None) or ()
        if parameters["grid_mapping"].num_scratch_operands and "parallel" in (
            getattr(each, "value", each) for each in semantics[-1:]
        ):
            note_limits(ONE_CORE)
    bounds = "padded" if any(map(_is_pipelines, steps)) else DETECTING.buffer_bounds
    return parameters | {"interpret": dataclasses.replace(DETECTING, buffer_bounds=bounds)}


def may_be_its_own(error: BaseException) -> bool:
    """Whether the TPU interpreter may be the cause, as where `jax.checkpoint` refuses its callbacks."""
    inside = _IN_CALLBACK in str(error) or any(_INTERPRETER in file for file in files_of(error))
    return bool(_traced and (_SLIP if inside else _REFUSAL).search(f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def generic_instead(error: BaseException) -> Iterator[None]:
    """For the kernels that were traced before this error: from now on, unless it raises there too."""
    kernels = set(_traced)
    _unsuited.update(dict.fromkeys(kernels, ""))
    settle()
    jax.clear_caches()
    for watch in watches[-1:]:
        watch.interpreter = watch.race = None
    try:
        yield
    except (Exception, Skip):
        jax.clear_caches()
        if _IN_CALLBACK in str(error) and (slip := _SLIP.search(str(error))):
            reason = f"the Pallas TPU interpreter fails on it, with {slip[0]}"
            _unsuited.update(dict.fromkeys(kernels, reason))
            skip(reason)
        for kernel in kernels:
            del _unsuited[kernel]
        raise


def settle() -> None:
    """Wait for the case's launches. A failed one would otherwise fail every later launch too."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:  # the kernel's outputs carry the same error
        dispatch.runtime_tokens.clear()
    pltpu.reset_tpu_interpret_mode_state()
    _traced.clear()
