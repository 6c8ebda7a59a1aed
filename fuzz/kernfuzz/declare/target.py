"""A target: one kernel, the op that it claims to compute, and what it supports."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from kernfuzz.data.recipe import GRAD_OUT
from kernfuzz.declare.arguments import Function, flag, mapping_of, one_of, several, whole_number
from kernfuzz.declare.inputs import ArrayInput, Choice, Derived, Tensor, dtype_name
from kernfuzz.declare.op import F, Op, Properties
from kernfuzz.declare.options import Example, Input, Out, Output
from kernfuzz.declare.sizes import Dim, Shape, dim_over, named_in
from kernfuzz.declare.sweep import Sweep, validate_sweeps
from kernfuzz.declare.wiring import Paired
from kernfuzz.patterns.values import representable_range
from kernfuzz_oracles import FLOAT_DTYPES, DeclarationError, Precision, is_float

# Each is the module kernfuzz.backends.<name>_backend.
BACKENDS = ("numpy", "torch", "jax")
# Each module lists the targets declared while it ran, so that those made in a loop are found too.
DECLARED = "__kernfuzz_targets__"
# A name becomes a folder name: escaped, this many bytes still fit every file system's 255.
MAX_NAME_BYTES = 80


@attrs.define(eq=False, repr=False, kw_only=True)
class Target(Properties):
    """What `@kf.target` returns. Calling it calls the kernel."""

    op: Op
    kernel: Function
    file: str
    backend: str
    dtypes: tuple[str, ...]
    dims: dict[str, Dim | Shape]
    grads: tuple[str, ...]
    mutates: tuple[str, ...]
    contiguous: bool
    nonfinite: bool
    deterministic: bool
    default_stream: bool
    precision: Precision | None
    baseline: Function | None
    input_rules: dict[str, Input]
    output_rules: dict[str, Output]
    buffers: dict[str, Out]
    setup: Function | None
    examples: tuple[Example, ...]
    requires: tuple[str | Function, ...]
    max_elements: int | None
    lowers: dict[str, bool]
    sweeps: tuple[Sweep, ...]
    declared_backward: Function | None = None
    paired: Paired | None = None
    reference: Function | None = None  # of a candidate: its task's model, run as a kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel.function(*args, **kwargs)

    def backward(self, function: F) -> F:
        """`function(grad_out, **inputs)` replaces autodiff, and returns a dict by input name.

        It may also take `result` (what the kernel returned), `state` and the buffers.
        """
        if not self.grads:
            raise DeclarationError(f"{self.name!r} has a backward but no grads=[...] to check")
        self.declared_backward = self._taking(
            function, "backward", GRAD_OUT, "result", "state", *self.buffers
        )
        return function


def target_name(name: Any) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or "::" in name:
        raise DeclarationError(f"a target's name is printable text without '::', not {name!r}")
    if name == "<lambda>":
        raise DeclarationError("a target made from a lambda needs name=")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise DeclarationError(f"a target's name has at most {MAX_NAME_BYTES} bytes: {name!r}")
    return name


def _dims(op: Op, replacements: Any) -> dict[str, Dim | Shape]:
    dims = dict(op.dims)
    for name, dim in mapping_of(replacements, (Dim, Shape, int), "dims", '{"cols": kf.Dim(...)}').items():
        old = dims[one_of(name, dims, "dim")]
        if isinstance(old, Dim) and not isinstance(dim, Shape):
            dims[name] = dim_over(name, dim.sizes) if isinstance(dim, Dim) else Dim.of(name, dim)
        elif isinstance(old, Shape) and isinstance(dim, Shape) and dim.name == name:
            dims[name] = dim
        else:
            raise DeclarationError(f"{name!r} can only be replaced by a {type(old).__name__} of that name")
    return dims


def _arrays(op: Op, names: Any, what: str) -> tuple[str, ...]:
    for name in several(names):
        if not isinstance(op.inputs[one_of(name, op.inputs, f"input in {what}:")], ArrayInput | Derived):
            raise DeclarationError(f"{what} names {name!r}, which is not an array")
    return tuple(dict.fromkeys(several(names)))


def _grads(op: Op, names: Any) -> tuple[str, ...]:
    grads = _arrays(op, names, "grads")
    for name in grads:
        dtype = getattr(op.inputs[name], "dtype", None)
        if dtype is not None and not is_float(dtype):
            raise DeclarationError(f"grads names {name!r}, which is {dtype} and has no gradient")
    return grads


def _mutates(op: Op, names: Any) -> tuple[str, ...]:
    """Inputs, and `grad_out`, which a backward pass may use as its scratch."""
    inputs = [name for name in several(names) if name != GRAD_OUT]
    return _arrays(op, inputs, "mutates") + ((GRAD_OUT,) if GRAD_OUT in several(names) else ())


def _buffers(op: Op, buffers: Any) -> dict[str, Out]:
    declared: dict[str, Out] = mapping_of(buffers, Out, "buffers", '{"out": kf.Out(like="x")}')
    for name, buffer in declared.items():
        if name in op.inputs or name == GRAD_OUT:
            raise DeclarationError(f"the buffer {name!r} has the name of an input; for that, use mutates=")
        _arrays(op, buffer.like, "like")
        for dim in named_in(*buffer.shape):
            one_of(dim.name, op.dims, f"dim in the buffer {name!r}:")
    return declared


def _input_rules(op: Op, rules: Any, buffers: Mapping[str, Out]) -> dict[str, Input]:
    declared: dict[str, Input] = mapping_of(rules, Input, "inputs", '{"x": kf.Input(contiguous=True)}')
    for name, rule in declared.items():
        if name != GRAD_OUT and name not in buffers:
            _arrays(op, name, "inputs")
        sets_values = rule.values or rule.low is not None or rule.high is not None or rule.nonfinite
        if sets_values and name != GRAD_OUT and not isinstance(op.inputs.get(name), Tensor):
            raise DeclarationError(
                f"low, high, values and nonfinite apply to a Tensor, and {name!r} is not one"
            )
    return declared


def narrowed(spec: Tensor, rule: Input | None) -> Tensor:
    """A tensor as one kernel takes it: the op's range cut down by the target's rule."""
    if rule is None:
        return spec
    return Tensor(
        *spec.shape,
        dtype=spec.dtype,
        low=max((bound for bound in (spec.low, rule.low) if bound is not None), default=None),
        high=min((bound for bound in (spec.high, rule.high) if bound is not None), default=None),
        values=rule.values or spec.values,
        scale=spec.scale.function if isinstance(spec.scale, Function) else spec.scale,
    )


def _validate(declared: Target) -> None:
    """The rules that span several options."""
    op, name = declared.op, declared.name
    what = f"the kernel {name!r}"
    offered = [*op.inputs, *declared.buffers, *(["state"] if declared.setup else [])]
    op.require_use(declared.kernel.needs_only(offered, what), what)
    for extra in offered[len(op.inputs) :]:
        if extra in op.inputs or not declared.kernel.takes(extra):
            raise DeclarationError(f"{what} needs a parameter {extra!r} that is not an input")
    if declared.baseline:
        declared.baseline.needs_only(offered, f"the baseline of {name!r}")
    validate_sweeps(declared, offered)
    options = [key for key, spec in op.inputs.items() if isinstance(spec, Choice | Dim)]
    for function in (declared.setup, *declared.requires):
        if isinstance(function, Function):
            function.needs_only([*op.dims, *options, "dtype", "device"], f"setup or requires of {name!r}")
    for key, spec in op.inputs.items():
        if isinstance(spec, Tensor):
            tensor = narrowed(spec, declared.input_rules.get(key))
            for dtype in declared.dtypes:
                representable_range(tensor.dtype or dtype, tensor.low, tensor.high)
    for example in declared.examples:
        if not isinstance(example, Example):
            raise DeclarationError(f"examples must be kf.Example objects, not {example!r}")
        if example.after is not None and not isinstance(example.after, Target):
            raise DeclarationError(f"after must be a target, not {example.after!r}")
        if example.dtype is not None:
            one_of(example.dtype, declared.dtypes, "dtype in an Example:")


def declaring_module(*, main: bool = False) -> dict[str, Any]:
    """The globals of the module being imported. Unless `main`, a program's or a test's are a throwaway."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or (frame.f_globals.get("__name__") == "__main__" and not main):
        return {}
    return frame.f_globals


def target(
    op: Op,
    *,
    backend: str | None = None,
    dtypes: Sequence[Any] = ("float32",),
    name: str | None = None,
    dims: Mapping[str, Dim | Shape | int] | None = None,
    grads: Sequence[str] | None = None,
    mutates: Sequence[str] | None = None,
    contiguous: bool = False,
    nonfinite: bool = False,
    deterministic: bool = False,
    precision: Precision | None = None,
    baseline: Callable[..., Any] | None = None,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[Any, Output] | None = None,
    buffers: Mapping[str, Out] | None = None,
    setup: Callable[..., Any] | None = None,
    examples: Sequence[Example] | None = None,
    requires: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    max_elements: int | None = None,
    lowers: Mapping[str, bool] | None = None,
    sweeps: Sequence[Sweep] | None = None,
    default_stream: bool = False,
) -> Callable[[Callable[..., Any]], Target]:
    """Declare the function below as a kernel for `op`. It takes the op's inputs by name, and stays callable.

    backend: "numpy", "torch" or "jax": the arrays that the kernel gets. It is required.
    dtypes: any of float64, float32, float16, bfloat16, float8_e4m3fn and float8_e5m2.
    name: unique within a run. By default the function's.
    dims: `{"cols": kf.Dim(...)}` or `{"cols": 128}` replaces a dim for this kernel.
    grads: the inputs whose gradients are checked.
    mutates: the inputs, or "grad_out", that the kernel may write. They never have stride 0, and are judged
        where the truth's dict names them.
    contiguous: only dense row-major arrays, which may still start off alignment.
    nonfinite: NaN and infinity among the inputs too.
    deterministic: repeats that differ are a finding, and not a note.
    precision: what the kernel may round to, as a `Precision`. By default, each step to the case's dtype, and
        partial sums to float32.
    baseline: a second implementation or target, whose error bounds the kernel's.
    inputs: an `Input` by the name of an input, a buffer or "grad_out".
    outputs: an `Output` by the name of an output. The gradient of `q` is the output "grad_q".
    buffers: an `Out` by name: further arguments, for the kernel to write.
    setup: builds the kernel's `state` argument, which is kept for each shape and dtype.
    examples: the `Example` cases that every run starts with.
    requires: device types ("cuda"), module names ("triton"), or functions that are false for a case to skip.
    max_elements: a cap on the product of the dims, and on each input. By default 2²⁴ and 2²¹.
    lowers: `{"tpu": False}` declares what `kernfuzz lower` should find.
    sweeps: the `Sweep` grids for `kernfuzz sweep`.
    default_stream: the kernel launches on the default stream, so it is never called on a side stream.
    """
    if not isinstance(op, Op):
        raise DeclarationError(f"the first argument of target is a function under @kf.op, not {op!r}")
    if backend is None:
        raise DeclarationError(f"target needs backend=, one of {', '.join(BACKENDS)}")
    if precision is not None and not isinstance(precision, Precision):
        raise DeclarationError(f"precision must be a kf.Precision, not {precision!r}")
    names = [one_of(dtype_name(dtype), FLOAT_DTYPES, "float dtype") for dtype in several(dtypes)]
    if not names:
        raise DeclarationError("dtypes must name at least one dtype")
    out_buffers = _buffers(op, buffers)
    output_rules = mapping_of(outputs, Output, "outputs", '{"lse": kf.Output(dtype="float32")}')
    options: dict[str, Any] = {
        "backend": one_of(backend, BACKENDS, "backend"),
        "dtypes": tuple(dict.fromkeys(names)),
        "dims": _dims(op, dims),
        "grads": _grads(op, grads),
        "mutates": _mutates(op, mutates),
        "contiguous": flag(contiguous, "contiguous"),
        "nonfinite": flag(nonfinite, "nonfinite"),
        "deterministic": flag(deterministic, "deterministic"),
        "default_stream": flag(default_stream, "default_stream"),
        "precision": precision,
        "baseline": None if baseline is None else _function(baseline, "baseline"),
        "input_rules": _input_rules(op, inputs, out_buffers),
        "output_rules": {f"out{key}" if isinstance(key, int) else key: r for key, r in output_rules.items()},
        "buffers": out_buffers,
        "setup": None if setup is None else Function.of(setup, "setup"),
        "examples": several(examples),
        "requires": tuple(r if isinstance(r, str) else Function.of(r, "requires") for r in several(requires)),
        "max_elements": None if max_elements is None else whole_number(max_elements, "max_elements", 1),
        "lowers": mapping_of(lowers, bool, "lowers", '{"tpu": False}'),
        "sweeps": several(sweeps),
    }

    def declare(function: Callable[..., Any]) -> Target:
        module = declaring_module()
        kernel = _function(function, "the kernel")
        declared = Target(
            name=target_name(getattr(kernel.function, "__name__", "<lambda>") if name is None else name),
            inputs=op.inputs,
            op=op,
            kernel=kernel,
            file=module.get("__file__") or "",
            **options,
        )
        _validate(declared)
        module.setdefault(DECLARED, []).append(declared)
        return declared

    return declare


def _function(function: Any, what: str) -> Function:
    return function.kernel if isinstance(function, Target) else Function.of(function, what)


def truth_as_target(op: Op) -> Target:
    """A target with every default, which no run picks up."""
    declared = target(op, backend="numpy", name="truth")(op.truth.function)
    declaring_module().get(DECLARED, [declared]).remove(declared)
    return declared
