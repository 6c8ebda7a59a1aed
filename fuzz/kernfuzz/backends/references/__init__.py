"""Running a user's reference in its own framework, on the host, to learn what it accepts."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

# By the package that an array's class, or one of its bases, is defined in.
_FRAMEWORKS = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "numpy": "numpy"}
Inputs = Mapping[str, Any]


@attrs.frozen
class Ran:
    result: Any  # as the reference returned it, in numpy arrays
    mutated: tuple[str, ...] = ()  # the inputs that it wrote
    after: Inputs = attrs.field(factory=dict)  # what those hold now


@attrs.frozen
class Native:
    """A truth's reference, as its own framework runs it."""

    backend: str
    function: Callable[..., Any]


def with_native(truth: Callable[..., Any], backend: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    vars(truth)["native"] = Native(backend, reference)
    return truth


def native_of(truth: Callable[..., Any]) -> Native | None:
    return getattr(truth, "native", None)


class Framework:
    """The defaults are numpy's."""

    name = "numpy"
    decorator: str | None = None  # the name in `kf` of what makes a truth of a reference

    def as_truth(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.array(array)

    def wants_gradient(self, array: Any) -> bool:
        return False

    def is_on_gpu(self, array: Any) -> bool:
        return False

    def parameters(self, function: Any) -> dict[str, Any] | None:
        """Those of a module, by their paths in it. None for anything else."""
        return None

    def buffers(self, function: Any) -> dict[str, np.ndarray]:
        """Those of a module, as they are now."""
        return {}

    def on_host(self, function: Any) -> Any:
        """The reference as it may be tried out: nothing that a trial does to it reaches the user's."""
        return function

    def vocabulary(self) -> contextlib.AbstractContextManager[None]:
        """Within it, `kf.assume`, `kf.opaque` and their kin take this framework's real arrays."""
        return contextlib.nullcontext()

    def run(self, function: Callable[..., Any], inputs: Inputs) -> Ran:
        """Raises what the reference raises."""
        given = {name: np.array(v) if isinstance(v, np.ndarray) else v for name, v in inputs.items()}
        with np.errstate(all="ignore"):
            result, written = function(**given), changed(inputs, given)
        return Ran(result, written, {name: given[name] for name in written})

    def try_out(self, function: Callable[..., Any], inputs: Inputs) -> tuple[str, ...]:
        """As `run`, where only an exception matters, and the inputs that it wrote."""
        return self.run(function, inputs).mutated


def changed(before: Inputs, after: Inputs) -> tuple[str, ...]:
    arrays = {name: value for name, value in before.items() if isinstance(value, np.ndarray)}
    return tuple(name for name, array in arrays.items() if array.tobytes() != after[name].tobytes())


def framework_of(value: Any) -> str | None:
    """None if it is no array."""
    if isinstance(value, np.generic | type) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((_FRAMEWORKS[package] for package in packages if package in _FRAMEWORKS), None)


def open_framework(name: str) -> Framework:
    if name == "numpy":
        return Framework()
    framework: Framework = importlib.import_module(f"{__name__}.{name}_framework").FRAMEWORK
    return framework
