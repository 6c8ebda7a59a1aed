"""`kf.pair` itself: from the example to an op and a target."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.references import Ran
from kernfuzz.declare.arguments import Function, one_of, several
from kernfuzz.declare.inputs import AnyInput, Choice
from kernfuzz.declare.op import op
from kernfuzz.declare.options import Example
from kernfuzz.declare.sizes import Dim
from kernfuzz.declare.target import Target, declaring_module, target, target_name
from kernfuzz.declare.wiring import Paired, Wiring
from kernfuzz.errors import describe
from kernfuzz.pairing.dims import infer_dims, kept_sizes
from kernfuzz.pairing.effects import (
    as_real,
    left_out,
    narrow_outputs,
    returning_mutated,
    screen,
    written_at_other_values,
)
from kernfuzz.pairing.example import Examples, read_examples
from kernfuzz.pairing.first_cases import fits, own_sizes, own_values
from kernfuzz.pairing.probe import Probe, sizes_in, total_of
from kernfuzz.pairing.values import (
    case_dtype,
    infer_inputs,
    kept_range,
    longest_segment,
    not_finite,
)
from kernfuzz.pairing.writing import Writer, call_source, name_in
from kernfuzz_oracles import DeclarationError, is_float

_OPTIONS = list(inspect.signature(target).parameters)[1:]


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # as in `Softmax.apply`
        return owner.__name__
    return getattr(function, "__name__", type(function).__name__)


def _check_arguments(kernel: Any, reference: Any, options: Mapping[str, Any]) -> None:
    for role, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise DeclarationError(f"the {role} of pair must be a function or a module, not {function!r}")
        if type(function).__module__.startswith("triton."):
            raise DeclarationError(f"the {role} of pair is the Python function that launches {function!r}")
    for key in options:
        one_of(key, _OPTIONS, "option of pair:")


def _probe_of(examples: Examples, on_host: Any) -> tuple[Probe, Ran]:
    """It starts from the example with the fewest axes of 1, which say nothing."""
    framework, ran = examples.framework, []
    function = examples.reference.around(on_host, "reference")
    for values in examples.values:
        try:
            ran.append(framework.run(function, values))
        except Exception as error:
            raise DeclarationError(f"the reference rejects the example: {describe(error)}") from error
    example = min(examples.values, key=lambda values: list(sizes_in(values).values()).count(1))
    arrays = [name for name, value in example.items() if isinstance(value, np.ndarray)]
    totals = {name: total for name in arrays if (total := total_of(name, example))}
    probe = (
        Probe(framework, function, example, totals).with_group_sizes(examples.values).with_legal_integers()
    )
    written = {*(name for each in ran for name in each.mutated), *written_at_other_values(probe)}
    return probe, Ran(ran[0].result, tuple(name for name in example if name in written))


def _inferred(examples: Examples, probe: Probe, ran: Ran, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `kf.target` that the examples imply."""
    return {
        "backend": examples.framework.name,
        "dtypes": list(dict.fromkeys(map(case_dtype, examples.values))),
        "grads": list(examples.grads),
        "mutates": list(ran.mutated),
        "outputs": narrow_outputs(probe, ran, case_dtype(examples.values[0]), given.get("dtypes")),
        "requires": "cuda" if examples.on_gpu else None,
    }


def _merged(inferred: dict[str, Any], first: list[Example], given: dict[str, Any]) -> dict[str, Any]:
    examples = [example for example in first if fits(example, given.get("dims"))]
    options = {key: value for key, value in (inferred | {"examples": examples}).items() if value} | given
    if isinstance(given.get("outputs"), Mapping):
        options["outputs"] = inferred["outputs"] | given["outputs"]
    return options


def _leaves(grads: Any, examples: Examples) -> Any:
    """A list, tuple or dict of arrays stands for its floats."""
    if not all(isinstance(name, str) for name in several(grads)):
        return grads
    values, names = examples.values[0], []
    floats = [key for key, value in values.items() if isinstance(value, np.ndarray) and is_float(value.dtype)]
    for name in several(grads):
        names += [leaf for leaf in examples.containers.get(name, ()) if leaf in floats] or [name]
    return list(dict.fromkeys(names))


def _declaration(
    examples: Examples,
    functions: tuple[Any, Any],
    truth: Wiring,
    dims: Mapping[str, Dim],
    inputs: Mapping[str, AnyInput],
    options: Mapping[str, Any],
) -> str:
    writer, stem = Writer(declaring_module(main=True), dims), re.sub(r"\W|^(?=\d)", "_", options["name"])
    kernel, reference = (name_in(writer.namespace, function) for function in functions)
    unnamed = [role for role, name in (("kernel", kernel), ("reference", reference)) if name is None]
    decorator = examples.framework.decorator
    replaced = dict.fromkeys(options.get("dims") or (), "  # your dims= below replaces it")
    lines = [
        *(f"# First give the name `{role}` to the {role} that you gave kf.pair." for role in unnamed),
        *(f"{name.upper()} = kf.{dim!r}{replaced.get(name, '')}" for name, dim in dims.items()),
        "",
        call_source("@kf.op", writer.keywords(inputs)),
        *([f"@kf.{decorator}"] if decorator else []),
        truth.definition(f"{stem}_truth", reference or "reference"),
        "",
        call_source("@kf.target", [f"{stem}_truth", *writer.keywords(options)]),
        examples.kernel.definition(f"{stem}_target", kernel or "kernel"),
    ]
    return "\n".join(lines).strip()


def pair(
    kernel: Callable[..., Any], reference: Callable[..., Any], *, example: Any, **options: Any
) -> Target:
    """Declare `kernel` as a target whose truth is `reference`, in torch, jax or numpy.

    `example` is a tuple of arguments that both take, a dict of keyword arguments, or a list of either. Dims,
    indices, dtypes, parameters and gradients are inferred from it, and the declaration is printed. `options`
    are those of `kf.target`, and go before what is inferred.
    """
    _check_arguments(kernel, reference, options)
    name = target_name(_name_of(kernel) if options.get("name") is None else options["name"])
    extras = [*(options.get("buffers") or ()), *(["state"] if options.get("setup") else [])]
    examples = read_examples(kernel, reference, example, extras)
    on_host = examples.framework.on_host(reference)
    probe, ran = _probe_of(examples, on_host)
    if examples.framework.name == "torch" and (parts := as_real(ran)):
        theirs, ours = (attrs.evolve(each, as_real=parts) for each in (examples.reference, examples.kernel))
        examples = attrs.evolve(examples, reference=theirs, kernel=ours)
        probe, ran = _probe_of(examples, on_host)
    unexamined = list(left_out(examples, reference, on_host, options))
    ordered = [probe.example, *(values for values in examples.values if values is not probe.example)]
    dims = infer_dims(probe, [sizes_in(values) for values in ordered], examples.parameters)
    inputs = infer_inputs(dims, ordered)
    pinned = {key for each in several(options.get("examples")) for key in getattr(each, "inputs", ())}
    for key in [key for key, spec in inputs.items() if isinstance(spec, Choice) and key not in pinned]:
        inputs[key] = longest_segment(probe, key, ordered) or inputs[key]
    if "grads" in options:
        options["grads"] = _leaves(options["grads"], examples)
    inferred = _inferred(examples, probe, ran, options)
    options = _merged(inferred, own_sizes(dims, examples, inputs), options) | {"name": name}
    truth = attrs.evolve(examples.reference, returned=returning_mutated(ran))
    op_name = _name_of(reference).replace("<lambda>", name)
    meaning = op(**inputs)(examples.framework.as_truth(truth.around(reference, op_name)))
    meaning.screen = functools.partial(screen, probe, ran.mutated)
    own = [each for each in own_values(dims, examples, inputs) if fits(each, options.get("dims"))]
    in_full: dict[str, Any] = options | {"examples": [*own, *several(options.get("examples"))]}
    declared = target(meaning, **in_full)(examples.kernel.around(kernel, name))
    unexamined += [
        f"NaN or infinity in {key}, {'but for' if own else 'as in'} the example: add nonfinite=True"
        for key in dict.fromkeys(key for values in examples.values for key in not_finite(values))
        if not (declared.nonfinite or key in declared.input_rules)
    ]
    text = _declaration(examples, (kernel, reference), truth, dims.dims, inputs, options)
    ranges = (kept_range(dims, key, spec) for key, spec in inputs.items() if key not in declared.input_rules)
    fixed = kept_sizes(dims, examples.parameters, has_complex=examples.has_complex)
    gaps = (*filter(None, ranges), *fixed, *unexamined)
    declared.paired = Paired(Function(kernel, (), (), takes_all=False), examples.kernel, text, gaps)
    print(declared.paired.announcement(name))
    return declared
