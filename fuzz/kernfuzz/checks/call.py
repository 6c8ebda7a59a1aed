"""Calling a kernel: guarded arguments in, named numpy outputs out."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from kernfuzz.backends.interface import Arrays, Backend, Buffer, Pullback
from kernfuzz.backends.poison import FILLS, WRITABLE_GUARDS, poison_heap, stop_poisoning
from kernfuzz.backends.vast import no_second_span
from kernfuzz.backends.watching import note_limits
from kernfuzz.checks.truth import Expectation, gradient_name, in_form
from kernfuzz.data.recipe import DENSE, GRAD_OUT, Recipe
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import Skip
from kernfuzz.declare.sizes import shape_of
from kernfuzz.phase import Phase, PhaseClock
from kernfuzz.wording import counted
from kernfuzz_oracles import format_of, is_float, numpy_dtype, round_to

T = TypeVar("T")
Work = Callable[[], None]
IN_A_GRAPH = "overwritten results: they lie in a CUDA graph's memory, which each replay writes again"


class KernelRaised(Exception):
    """The kernel raised `error`, as opposed to the harness around it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Malformed(Exception):
    """The kernel's result is not the array, tuple or dict that the truth returns."""


def named_results(result: Any) -> Arrays:
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple | list):
        return {f"out{index}": value for index, value in enumerate(result)}
    return {} if result is None else {"out": result}


def _described(result: Any) -> str:
    if isinstance(result, Mapping):
        keys = (f"{key} (None)" if value is None else str(key) for key, value in result.items())
        return f"a dict of {', '.join(keys) or 'nothing'}"
    if isinstance(result, tuple | list):
        places = ["None" if value is None else "an array" for value in result]
        return f"({', '.join(places)})" if "None" in places else counted(len(result), "array")
    return "None" if result is None else "one array"


@attrs.define(eq=False)
class KernelCall:
    """One call, forward and backward. Construct it, then `place`, then `run`."""

    expectation: Expectation
    recipe: Recipe
    backend: Backend
    clock: PhaseClock
    state: Any = None
    buffers: dict[str, Buffer] = attrs.field(factory=dict)
    outputs: dict[str, np.ndarray] = attrs.field(factory=dict)  # gradients too
    on_device: Arrays = attrs.field(factory=dict)  # the same outputs, as the kernel left them
    unlinked: list[str] = attrs.field(factory=list)  # gradients that the backward pass did not produce
    seconds: float = 0.0
    _arguments: Arrays = attrs.field(factory=dict)
    _result: Any = None
    _unnamed: Arrays = attrs.field(factory=dict)  # inputs that it may write, and that name no output
    _held: dict[str, np.ndarray | None] = attrs.field(factory=dict)  # where that is not `outputs`

    @property
    def result(self) -> Any:
        """What the kernel returned."""
        return self._result

    @property
    def writable(self) -> list[str]:
        target = self.expectation.target
        return [*target.mutates, *target.buffers]

    def place(self, earlier: Mapping[str, Buffer]) -> None:
        """Make the arguments, in the `earlier` buffers where they fit."""
        inputs, recipe = self.expectation.inputs, self.recipe
        arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        for name, out in self.expectation.target.buffers.items():
            like = None if out.like is None else inputs[out.like]
            shape = shape_of(out.shape, recipe.dims) if like is None else like.shape
            dtype = numpy_dtype(out.dtype or recipe.dtype) if like is None or out.dtype else like.dtype
            fill = FILLS[recipe.poison] & 1 if dtype.kind == "b" else FILLS[recipe.poison]
            arrays[name] = np.full(
                shape, np.frombuffer(bytes([fill]) * dtype.itemsize, f"u{dtype.itemsize}")[0]
            ).view(dtype)
        for name, values in arrays.items():
            layout = recipe.arrays[name].layout if name in recipe.arrays else DENSE
            guard = (WRITABLE_GUARDS if name in self.writable else FILLS)[recipe.guard]
            if name in earlier and earlier[name].refill(values, layout, guard):
                self.buffers[name] = earlier[name]
            else:
                self.buffers[name] = self.backend.place(values, layout, guard)
        self._arguments = inputs | {name: buffer.array for name, buffer in self.buffers.items()}

    def _in_kernel(self, action: Callable[..., T], *arguments: Any) -> T:
        """The user's code runs here: timed, on dirty memory, and with its exceptions told from ours."""
        fill, expectation = FILLS[self.recipe.poison], self.expectation
        counts = {out.value.size for out in expectation.everything.values()}
        if expectation.target.backend == "numpy":  # its small temporaries come from a cache of exact sizes
            counts |= {
                *self.recipe.dims.values(),
                *(np.size(buffer.array) for buffer in self.buffers.values()),
            }
        sizes = {count * width for count in counts for width in expectation.widths}
        self.backend.dirty(fill, sizes)
        self.clock.set(Phase.KERNEL)
        try:
            poison_heap(fill, sizes)
            with no_second_span() if self.recipe.vast else contextlib.nullcontext():
                result = action(*arguments)
            self.backend.wait()
            return result
        except (Malformed, Skip):
            raise
        except BaseException as error:
            raise KernelRaised(error) from None
        finally:
            stop_poisoning()
            self.seconds += self.clock.read()[1]
            self.clock.set(Phase.CHECKING)

    def _forward(self, kernel: Function, arguments: Arrays) -> Arrays:
        extras = {"state": self.state} if self.expectation.target.setup else {}
        result = self._result = kernel(arguments | extras)
        names, returned = list(self.expectation.outputs), named_results(result)
        written = [name for name in self.writable if self.backend.writable and name != GRAD_OUT]
        if kernel is not self.expectation.target.kernel:  # a baseline need not use the kernel's buffers
            written = [name for name in written if result is None or name in self.expectation.target.mutates]
        outputs = {name: arguments[name] for name in names if name in written}
        missing = [name for name in names if name not in outputs]
        if result is None and len(names) == len(missing) == len(written) == 1:
            return {names[0]: arguments[written[0]]}
        mutates = self.expectation.target.mutates
        self._unnamed = {name: arguments[name] for name in written if name in mutates and name not in names}
        if len(missing) == len(returned) == 1 and not isinstance(result, Mapping):
            return outputs | {missing[0]: next(iter(returned.values()))}
        if any(returned.get(name) is None for name in missing):
            wanted = "a dict of " * (self.expectation.form == "dict") + ", ".join(names)
            raise Malformed(f"the kernel returned {_described(result)}, and the truth gives {wanted}")
        return outputs | {name: returned[name] for name in missing}

    def _fetch(self, values: Arrays) -> None:
        for name, value in values.items():
            array = self.backend.to_numpy(value)
            if array.dtype.kind not in "biu" and not is_float(array.dtype):
                raise Malformed(
                    f"{name} is not an array of real numbers, but {type(value).__name__} of {array.dtype}"
                )
            self.outputs[name], self.on_device[name] = array, value

    def run(self, kernel: Function, *, backward: bool = True, meanwhile: Work | None = None) -> None:
        """`meanwhile` is called if the device is still at work when the forward call has returned."""
        expectation = self.expectation
        wanted = backward and bool(expectation.gradients)
        pullback = self._in_kernel(self._run_forward, kernel, wanted, meanwhile)
        if not wanted or not all(self._takes_gradient(name) for name in expectation.grad_out):
            return  # an output of the wrong shape or dtype is the finding
        upstream = {}
        for position, (name, values) in enumerate(expectation.grad_out.items()):
            buffer = self.buffers[f"{GRAD_OUT}.{name}"] = self.backend.place(
                round_to(values, self.outputs[name].dtype.name),
                self.recipe.upstream_layout(position),
                FILLS[self.recipe.guard],
            )
            upstream[name] = buffer.array
        self._in_kernel(self._run_backward, pullback, upstream)
        self.hold()  # the backward pass may have used the forward's outputs as its scratch

    def hold(self) -> None:
        """Note what the results hold now, after a write to them that is no later call's doing."""
        if self.backend.writable:
            self._held = {name: self.backend.reread(array) for name, array in self.on_device.items()}

    def overwritten(self) -> str | None:
        """A result that no longer holds what it did. They are kept alive, as a user would keep them."""
        for name, array in self.on_device.items():
            old, new = self._held.get(name, self.outputs[name]), self.backend.reread(array)
            if old is not None and new is not None and old.tobytes() != new.tobytes():
                if not self.backend.is_replayed_into(array):
                    return name
                note_limits(IN_A_GRAPH)
        return None

    def _run_forward(self, kernel: Function, differentiated: bool, meanwhile: Work | None) -> Pullback:
        target = self.expectation.target
        if differentiated and target.declared_backward is None:
            outputs, pullback = self.backend.differentiate(
                lambda arguments: self._forward(kernel, arguments),
                self._arguments,
                target.grads,
                target.mutates,
            )
        else:
            outputs, pullback = self._forward(kernel, self._arguments), self._backward_by_hand
        self.backend.check_launches()  # torch clears that error when it finds a stream busy
        if meanwhile and self.backend.is_busy(outputs):
            self._aside(meanwhile)
        self._fetch(outputs)
        for name, array in self._unnamed.items():
            held = self.backend.reread(array)
            if held is not None and all(held.tobytes() != got.tobytes() for got in self.outputs.values()):
                note_limits(f"{name} after the call: mutates= names it, but the truth has no output {name}")
        return pullback

    def _aside(self, work: Work) -> None:
        """Our own work in the middle of a call, which is not the kernel's time."""
        stop_poisoning()
        elapsed = self.clock.read()[1]
        self.clock.set(Phase.CHECKING)
        work()
        self.clock.set(Phase.KERNEL, elapsed)

    def _run_backward(self, pullback: Pullback, upstream: Arrays) -> None:
        gradients = pullback(upstream)
        for name in self.expectation.target.grads:
            if gradients[name] is None:
                self.outputs[gradient_name(name)] = np.zeros_like(self.expectation.inputs[name])
                self.unlinked.append(gradient_name(name))
            else:
                self._fetch({gradient_name(name): gradients[name]})

    def _takes_gradient(self, name: str) -> bool:
        got, upstream = self.outputs[name], self.expectation.grad_out[name]
        return got.shape == upstream.shape and is_float(got.dtype) and holds(got.dtype, upstream.dtype.name)

    def _backward_by_hand(self, upstream: Arrays) -> Arrays:
        expectation, target = self.expectation, self.expectation.target
        assert target.declared_backward is not None
        grad_out = in_form(expectation.form, list(expectation.outputs), upstream)
        gradients = target.declared_backward(
            self._arguments, grad_out=grad_out, result=self._result, state=self.state
        )
        if not isinstance(gradients, Mapping) or not gradients.keys() >= set(target.grads):
            raise Malformed(
                f"the backward returned {_described(gradients)}, not a dict of {', '.join(target.grads)}"
            )
        return dict(gradients)


@functools.cache
def holds(dtype: np.dtype, declared: str) -> bool:
    """Whether a float dtype is at least as wide as the declared one, in precision and in range."""
    got, wanted = format_of(dtype), format_of(declared)
    return got.mantissa_bits >= wanted.mantissa_bits and got.exponent_bits >= wanted.exponent_bits
