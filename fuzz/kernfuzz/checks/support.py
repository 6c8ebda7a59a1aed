"""What a kernel needs before it can be called: its requirements, and the state from its setup."""

import collections
import functools
import importlib.util
from typing import Any

from kernfuzz.backends import DEVICE_TYPES
from kernfuzz.backends.interface import Backend
from kernfuzz.data.recipe import Recipe
from kernfuzz.data.verdict import Kind, Outcome, Verdict
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe
from kernfuzz.generate.expand import dim_values, scalar_inputs

# A state may hold a model's weights. This many let a shape that comes back find its own again.
KEPT_STATES = 8
NO_LAUNCH = "it requires cuda and launched no kernel that the simulator runs, so only torch's CPU code ran"


@functools.cache
def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _offer(target: Target, recipe: Recipe, backend: Backend) -> dict[str, Any]:
    framework = {"dtype": backend.own_dtype(recipe.dtype), "device": backend.own_device()}
    return dim_values(target, recipe) | scalar_inputs(target, recipe) | framework


def _called(function: Function, offer: dict[str, Any], backend: Backend, role: str) -> Any:
    try:
        return function(offer)
    except Skip:
        raise
    except BaseException as error:
        if backend.is_out_of_memory(error):
            raise MemoryError from error
        if excuse := backend.excuse(error):
            skip(excuse)
        raise HarnessError(f"{role} raised {describe(error)}") from error


def needs_simulator(target: Target) -> bool:
    """Whether, where there is no GPU, the target can run only under the illusion of one."""
    return target.backend == "torch" and "cuda" in target.requires


def lacking(target: Target, backend: Backend) -> str | None:
    """Why no case of the target can run here, if none can."""
    names = [name for name in target.requires if isinstance(name, str)]
    devices = [name for name in names if name in DEVICE_TYPES]
    if devices and not any(backend.has_device(kind) for kind in devices):
        here = "a simulated GPU" if backend.simulated else backend.device
        return f"needs a {' or '.join(devices)} device, and this is {here}"
    missing = [name for name in names if name not in devices and not _installed(name)]
    return f"needs {missing[0]}, which is not installed" if missing else None


def require_support(target: Target, recipe: Recipe, backend: Backend) -> None:
    for function in target.requires:
        if isinstance(function, Function) and not _called(
            function, _offer(target, recipe, backend), backend, "requires"
        ):
            name = getattr(function.function, "__name__", "<lambda>")
            skip("a function in requires= is false" if name == "<lambda>" else f"requires {name}")


def require_launch(target: Target, backend: Backend, verdict: Verdict) -> Verdict:
    """Without a launch, a target that requires CUDA ran only torch's code for the CPU, right or wrong.

    What it raised on the way to a launch is still its own. A candidate has a verdict of its own for that.
    """
    raised = verdict.failure and verdict.failure.kind in (Kind.EXCEPTION, Kind.LOWERING)
    if (
        backend.simulated
        and needs_simulator(target)
        and not (verdict.interpreted or raised or target.reference)
    ):
        return Verdict(Outcome.SKIPPED, NO_LAUNCH, spoiled=verdict.spoiled)
    return verdict


class States:
    def __init__(self) -> None:
        self._states: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def get(self, target: Target, recipe: Recipe, backend: Backend) -> Any:
        if target.setup is None:
            return None
        offer = _offer(target, recipe, backend)
        key = (target, recipe.dtype, repr(dim_values(target, recipe)), repr(target.setup.select(offer)))
        if key not in self._states:
            self._states[key] = _called(target.setup, offer, backend, "setup")
            if len(self._states) > KEPT_STATES:
                self._states.popitem(last=False)
        self._states.move_to_end(key)
        return self._states[key]
