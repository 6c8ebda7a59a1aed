"""The lines of a script that make one call: its inputs, the kernel, and the backward pass."""

from collections.abc import Mapping
from typing import Any, Protocol

import attrs
import numpy as np

from kernfuzz.backends.guarded import GuardedBytes
from kernfuzz.backends.poison import FILLS, NUMPY_CACHE_BYTES, WRITABLE_GUARDS
from kernfuzz.checks.truth import Expectation, gradient_name, in_form
from kernfuzz.data.recipe import DENSE, GRAD_OUT, VAST, Case
from kernfuzz.data.tuning import MAX_TRIALS, Trials
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.sizes import shape_of
from kernfuzz.declare.target import Target
from kernfuzz.generate.expand import dim_values, scalar_inputs
from kernfuzz.patterns.layouts import placement
from kernfuzz.repro.literals import WIDTH, Code, array_source, dtype_source, value_source
from kernfuzz_oracles import is_float, numpy_dtype, round_to


class Source(Protocol):
    """One way for a script to get hold of the user's functions."""

    def name_of(self, function: Function, target: str, path: str) -> str:
        """An expression for the function, which is at the attribute `path` of the target."""

    def text(self) -> str: ...


@attrs.frozen(eq=False, kw_only=True)
class Observed:
    """A call, and what the worker saw of it if it was safe to run."""

    expectation: Expectation
    case: Case
    device: str
    simulated: bool = False  # the script's device may be the simulator's, whose memory is the host's
    returned: type | None = None
    outputs: dict[str, np.ndarray] = attrs.field(factory=dict)

    def dtype_of(self, output: str) -> np.dtype:
        if output in self.outputs:
            return self.outputs[output].dtype
        truth = self.expectation.everything[output].value
        return numpy_dtype(self.expectation.declared_dtype(output)) if is_float(truth.dtype) else truth.dtype


def indented(lines: list[str]) -> list[str]:
    return ["    " + line.replace("\n", "\n    ") for line in lines]


def dictionary(entries: Mapping[str, str]) -> str:
    items = [f"{name!r}: {source}" for name, source in entries.items()]
    if len(line := ", ".join(items)) <= WIDTH and "\n" not in line:
        return "{" + line + "}"
    return "{\n" + "".join(f"{item},\n" for item in indented(items)) + "}"


@attrs.frozen(eq=False)
class CallWriter:
    observed: Observed
    source: Source
    guards: bool
    dirty: bool
    autotuned: bool  # some call of the script names a configuration

    @property
    def target(self) -> Target:
        return self.observed.expectation.target

    @property
    def writable(self) -> list[str]:
        return [*self.target.mutates, *self.target.buffers]

    def arrays(self) -> dict[str, np.ndarray]:
        """The inputs that are arrays, and the poisoned buffers."""
        inputs, recipe = self.observed.expectation.inputs, self.observed.case.recipe
        arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        for name, out in self.target.buffers.items():
            like = None if out.like is None else inputs[out.like]
            shape = shape_of(out.shape, recipe.dims) if like is None else like.shape
            dtype = numpy_dtype(out.dtype or recipe.dtype) if like is None or out.dtype else like.dtype
            fill = FILLS[recipe.poison] & (1 if dtype.kind == "b" else 0xFF)
            arrays[name] = np.full((*shape, dtype.itemsize), fill, np.uint8).view(dtype).reshape(shape)
        return arrays

    def upstream(self) -> dict[str, np.ndarray]:
        return {
            name: round_to(values, self.observed.dtype_of(name).name)
            for name, values in self.observed.expectation.grad_out.items()
        }

    def layout_of(self, name: str) -> str:
        recipe, (slot, _, output) = self.observed.case.recipe, name.partition(".")
        if slot == GRAD_OUT:
            return recipe.upstream_layout(list(self.observed.expectation.grad_out).index(output))
        return recipe.arrays[slot].layout if slot in recipe.arrays else DENSE

    def memory_of(self, name: str, values: np.ndarray) -> tuple[tuple[int, ...], int, int, int]:
        """Strides, start and length in elements, and the byte around the elements."""
        layout, guard = self.layout_of(name), self.observed.case.recipe.guard
        where = placement(layout, values.shape)
        band = GuardedBytes(values, layout, 0).band // values.itemsize if self.guards else 0
        fill = (WRITABLE_GUARDS if name in self.writable else FILLS)[guard]
        return where.strides, band + where.offset, where.span(values.shape) + 2 * band, fill

    def on_device(self, source: str) -> str:
        moved = self.target.backend == "torch" and self.observed.device != "cpu"
        return f"{source}.to({self.observed.device!r})" if moved else source

    def placed(self, name: str, values: np.ndarray) -> str:
        backend = self.target.backend
        source = self.on_device(array_source(values, backend))
        if self.layout_of(name) == VAST:
            spread = placement(VAST, values.shape)
            return f"place_vast({source},\n    strides={spread.strides}, length={spread.span(values.shape)})"
        if backend == "jax" or not (self.guards or self.layout_of(name) != DENSE):
            return source
        strides, start, length, fill = self.memory_of(name, values)
        function = "place_tensor" if backend == "torch" else "place_array"
        return f"{function}({source},\n    strides={strides}, start={start}, length={length}, fill={fill:#x})"

    def name_of(self, function: Function, path: str) -> str:
        if function is self.target.kernel and (paired := self.target.paired):
            callee = self.source.name_of(paired.kernel, self.target.name, "paired.kernel")
            return paired.wiring.expression(callee)
        if function is self.target.kernel and self.target.reference:
            from kernfuzz.repro.candidate import caller_of

            candidate: Any = function.function
            return caller_of(candidate, self.observed.expectation.inputs, self.observed.device)
        return self.source.name_of(function, self.target.name, path)

    def setup(self) -> str:
        target, recipe, device = self.target, self.observed.case.recipe, self.observed.device
        assert target.setup is not None
        dtype = dtype_source(numpy_dtype(recipe.dtype), target.backend)
        offer = {
            n: value_source(v)
            for n, v in (dim_values(target, recipe) | scalar_inputs(target, recipe)).items()
        }
        offer["dtype"] = dtype if target.backend == "torch" else f"np.dtype({dtype})"
        offer["device"] = {"torch": f"torch.device({device!r})", "jax": jax_device(device)}.get(
            target.backend, repr(device)
        )
        return f"{self.name_of(target.setup, 'setup')}(**{dictionary(target.setup.select(offer))})"

    def names(self) -> list[str]:
        """The keys of the script's `inputs`."""
        extras = [*self.target.buffers, *(["state"] if self.target.setup else [])]
        return [*self.observed.expectation.inputs, *extras]

    def inputs(self, state: str, earlier: "CallWriter | None" = None) -> list[str]:
        arrays, given = self.arrays(), self.observed.expectation.inputs
        entries = {"state": state} | {name: value_source(given[name]) for name in given.keys() - arrays}
        entries |= {name: self.placed(name, values) for name, values in arrays.items()}
        lines = [f"inputs = {dictionary({name: entries[name] for name in self.names()})}"]
        if not (earlier and earlier.target is self.target and self.observed.case.recipe.reuse):
            return lines
        old = {name: (a.shape, a.dtype, earlier.layout_of(name)) for name, a in earlier.arrays().items()}
        reused = [
            name for name, a in arrays.items() if old.get(name) == (a.shape, a.dtype, self.layout_of(name))
        ]
        if not reused or self.target.backend == "jax":
            return lines
        refill = "refill_tensor" if self.target.backend == "torch" else "np.copyto"
        return [
            "earlier = inputs",
            *lines,
            f"for name in {reused!r}:  # new values in the same memory",
            *indented([f"{refill}(earlier[name], inputs[name])", "inputs[name] = earlier[name]"]),
        ]

    def invoke(self, function: Function, path: str, inputs: str = "inputs", **extras: str) -> str:
        taken = [name for name in self.names() if function.takes(name)]
        given = "".join(
            f"{name}={source}, " for name, source in extras.items() if name in function.parameters
        )
        chosen = inputs if taken == self.names() else f"{{name: {inputs}[name] for name in {taken!r}}}"
        if not taken:
            return f"{self.name_of(function, path)}({given.removesuffix(', ')})"
        return f"{self.name_of(function, path)}({given}**{chosen})"

    def outputs(self, inputs: str = "inputs", *, baseline: bool = False) -> dict[str, str]:
        """An expression for each output, once the kernel's answer is in `result`."""
        names, returned = (
            list(self.observed.expectation.outputs),
            None if baseline else self.observed.returned,
        )
        written = [name for name in self.writable if self.target.backend != "jax" and name != GRAD_OUT]
        missing = [name for name in names if name not in written]

        def found(name: str) -> str:
            generic = f"output_of(result, {name!r}{', alone=True' * (len(missing) <= 1)})"
            if name in written and not (baseline and name not in self.target.mutates):
                return f"{inputs}[{name!r}]"
            if name in written or len(names) == len(written) == 1:
                buffer = f"{inputs}[{name if name in written else written[0]!r}]"
                return buffer if returned is type(None) else f"({buffer} if result is None else {generic})"
            if returned is None or (issubclass(returned, tuple | list) and len(missing) == 1):
                return generic
            if issubclass(returned, Mapping):
                return f"result[{name!r}]"
            return (
                f"result[{int(name.removeprefix('out'))}]" if issubclass(returned, tuple | list) else "result"
            )

        return {name: found(name) for name in names}

    def in_form(self, sources: Mapping[str, str]) -> str:
        """Expressions by output name, as the array, tuple or dict that the truth returned."""
        expectation, parts = self.observed.expectation, {name: Code(text) for name, text in sources.items()}
        return repr(in_form(expectation.form, list(expectation.outputs), parts))

    def gradients(self) -> dict[str, str]:
        return {gradient_name(name): f"gradients[{name!r}]" for name in self.target.grads}

    def _dirtying(self) -> list[str]:
        if not self.dirty:
            return []
        recipe, device = self.observed.case.recipe, self.observed.device
        counts = {out.value.size for out in self.observed.expectation.everything.values()}
        counts |= {*recipe.dims.values(), *(array.size for array in self.arrays().values())}
        sizes = sorted({n * width for n in counts for width in self.observed.expectation.widths} - {0})
        fill = f"{FILLS[recipe.poison]:#x}"
        if device == "cpu":
            small = [size for size in sizes if size < NUMPY_CACHE_BYTES and self.target.backend == "numpy"]
            return [f"dirty_heap({fill}, {small})"]
        block = f"jnp.full(size, {fill}, np.uint8).block_until_ready()"
        if self.target.backend == "torch":
            block = f"torch.full((size,), {fill}, dtype=torch.uint8, device={device!r})"
        heap = [f"dirty_heap({fill}, [])"] if self.observed.simulated else []
        return [*heap, f"[{block} for size in {sizes}]  # freed at once, and so handed out again"]

    def _pinning(self) -> list[str]:
        tuning = self.observed.case.recipe.tuning
        if not self.autotuned:
            return []
        # Namesakes are told apart by their configurations.
        chosen = [(kernel.partition(" #")[0], name) for kernel, name in tuning.chosen.items()]
        trials = f", trials={MAX_TRIALS}" if tuning.trials is Trials.FIRST_CALL else ""
        return [f"pin_autotuning({chosen!r}{trials})"]

    def run(self, *, backward: bool) -> list[str]:
        """Leaves `result`, and after a backward pass `gradients`."""
        return self._pinning() + self._calling(backward)

    def _calling(self, backward: bool) -> list[str]:
        target, dirtying = self.target, self._dirtying()
        backward = backward and bool(self.observed.expectation.gradients)
        forward = [*dirtying, f"result = {self.invoke(target.kernel, 'kernel')}"]
        wait = ["jax.block_until_ready(result)"] if target.backend == "jax" else []
        if target.backend == "torch" and self.observed.device != "cpu":
            wait = ["torch.accelerator.synchronize()"]
        if not backward:
            return forward + wait
        upstream = {
            name: self.placed(f"{GRAD_OUT}.{name}", values) for name, values in self.upstream().items()
        }
        lines = [f"grad_out = {dictionary(upstream)}"]
        if target.declared_backward:
            shaped = self.in_form({name: f"grad_out[{name!r}]" for name in upstream})
            call = self.invoke(
                target.declared_backward, "declared_backward", grad_out=shaped, result="result"
            )
            lines += [*forward, *dirtying, f"gradients = {call}"]
        else:
            lines += self._jax_backward() if target.backend == "jax" else self._torch_backward()
        return lines + [line.replace("result", "gradients") for line in wait]

    def _torch_backward(self) -> list[str]:
        leaves = {
            name: f"inputs[{name!r}].detach(){'.clone()' * (name in self.target.mutates)}.requires_grad_()"
            for name in self.target.grads
        }
        copies = {
            n: f"inputs[{n!r}].detach().copy_(leaves[{n!r}])" for n in leaves if n in self.target.mutates
        }
        outputs = self.outputs("arguments")
        linked = ", ".join(outputs[name] for name in self.upstream())
        return [
            f"leaves = {dictionary(leaves)}",
            "arguments = inputs | leaves" + f" | {dictionary(copies)}" * bool(copies),
            *self._dirtying(),
            f"result = {self.invoke(self.target.kernel, 'kernel', 'arguments')}",
            f"gradients = torch_gradients([{linked}], grad_out, leaves)",
        ]

    def _jax_backward(self) -> list[str]:
        outputs = {name: source for name, source in self.outputs().items() if name in self.upstream()}
        varied = dictionary({name: f"inputs[{name!r}]" for name in self.target.grads})
        body = [
            f"result = {self.invoke(self.target.kernel, 'kernel', '(inputs | varied)')}",
            f"return {dictionary(outputs)}, result",
        ]
        return [
            "def forward(varied):",
            *indented(body),
            *self._dirtying(),
            f"_, pullback, result = jax.vjp(forward, {varied}, has_aux=True)",
            "(gradients,) = pullback(grad_out)",
        ]


def jax_device(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"jax.devices({kind!r})[{int(index or 0)}]"
