"""Reading an example: a name for each value in it, and how each function is called with them."""

import ast
import inspect
import itertools
import keyword
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.references import Framework, framework_of, open_framework
from kernfuzz.data.recipe import GRAD_OUT, json_text
from kernfuzz.declare.wiring import Wiring
from kernfuzz_oracles import DeclarationError

# An input of one of these names would hide something in a declaration or a script.
_RESERVED = (GRAD_OUT, "state", "out", "result", "call", "torch", "kf")
_AS_COMPLEX = "torch.complex("


@attrs.frozen
class Examples:
    framework: Framework
    values: list[dict[str, Any]]  # of each example, by input, with the arrays in numpy
    parameters: tuple[str, ...]  # the inputs that are a module's parameters
    grads: tuple[str, ...]
    on_gpu: bool
    reference: Wiring
    kernel: Wiring
    aliases: tuple[tuple[str, str], ...]  # the pairs of inputs that are one array
    containers: dict[str, list[str]]  # by argument that is a list, tuple or dict: the inputs in it

    @property
    def has_complex(self) -> bool:
        """Whether some input stands for a complex tensor."""
        return _AS_COMPLEX in self.reference.call("")


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # as for torch's own functions
        return None


def _mismatch(function: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    """Why the function cannot be called so, if that can be told."""
    try:
        if signature := _signature(function):
            signature.bind(*positional, **keywords)
    except TypeError as error:
        return str(error)
    return ""


def _calls(example: Any, reference: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Each example's positional and keyword arguments."""
    several = isinstance(example, list) and (
        all(isinstance(each, tuple | dict) for each in example) or _mismatch(reference, example, {})
    )
    examples = example if several else [tuple(example) if isinstance(example, list) else example]
    if not examples:
        raise DeclarationError("example= is an empty list")
    return [
        ((), dict(each)) if isinstance(each, dict) else (each if isinstance(each, tuple) else (each,), {})
        for each in examples
    ]


def _new_name(wanted: str, taken: Mapping[str, Any]) -> str:
    name = re.sub(r"\W", "_", wanted, flags=re.ASCII)
    name = name if name[:1].isalpha() else f"p{name}"
    while name in taken or name in _RESERVED or keyword.iskeyword(name):
        name += "_"
    return name


def _is_option(value: Any) -> bool:
    try:
        json_text(value)
    except (TypeError, ValueError):
        return False
    return True


def _source(wanted: str, value: Any, values: dict[str, Any], fixes_none: bool = True) -> str:
    """The argument as source. Its arrays and options are added to `values`."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None and fixes_none:
        return "None"
    if framework_of(value) == "torch" and value.is_complex():
        parts = sys.modules["torch"].view_as_real(value.resolve_conj())
        widened = f"{_source(wanted, parts, values)}.to({parts.dtype})"
        return f"{_AS_COMPLEX}*{widened}.unbind(-1))"
    if framework_of(value) == "jax" and str(value.dtype).startswith("key<"):
        raise DeclarationError(
            f"the example's {wanted!r} is a random key, and kernfuzz cannot follow jax's draws: "
            "give both functions the noise or the mask as an array"
        )
    if framework_of(value) or _is_option(value):
        values[name := _new_name(wanted, values)] = value
        return name
    if type(value) in (tuple, list):
        items = ", ".join(_source(f"{wanted}{index}", item, values) for index, item in enumerate(value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if type(value) is dict and all(isinstance(key, str) for key in value):
        entries = (f"{key!r}: {_source(f'{wanted}_{key}', item, values)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, float):
        return f"float({str(value)!r})"
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return repr(value)
    raise DeclarationError(
        f"the example's {wanted!r} is a {type(value).__name__}, and an input is an array or a JSON value: "
        "bind it to the kernel and the reference with functools.partial"
    )


def _positional_names(reference: Any, count: int) -> list[str]:
    signature = _signature(reference)
    known = signature.parameters.values() if signature else ()
    names = [p.name for p in known if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"arg{index}" for index in range(len(names), count)]


def _containers(reference: Any, wiring: Wiring) -> dict[str, list[str]]:
    names = _positional_names(reference, len(wiring.positional))
    sources = dict(zip(names, wiring.positional, strict=True)) | wiring.keywords
    return {
        name: [node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
        for name, source in sources.items()
        if name not in wiring.names
    }


def _read(
    reference: Any, positional: tuple[Any, ...], keywords: dict[str, Any], given: Collection[object]
) -> tuple[Wiring, Any]:
    """At the places `given`, some example has a value. There, None is one more option."""
    if cause := _mismatch(reference, positional, keywords):
        raise DeclarationError(f"the example does not fit the reference's parameters: {cause}")
    for key in keywords:
        if not isinstance(key, str) or not key.isidentifier() or keyword.iskeyword(key):
            raise DeclarationError(f"the keys of an example are names of parameters, and {key!r} is none")
    names, values = _positional_names(reference, len(positional)), dict[str, Any]()
    sources = tuple(_source(names[at], value, values, at not in given) for at, value in enumerate(positional))
    named = {key: _source(key, keywords[key], values, key not in given) for key in keywords}
    return Wiring(tuple(values), sources, named), values


def _kernel_with(kernel: Any, wiring: Wiring, theirs: dict[str, Any], framework: Framework) -> Wiring | None:
    """How the kernel takes the reference's parameters, `theirs`. None if it does not."""
    inputs = list(wiring.parameters.values())
    if (own := framework.parameters(kernel)) is not None:
        shapes, their_shapes = ({path: tuple(p.shape) for path, p in each.items()} for each in (own, theirs))
        if shapes == their_shapes:
            return wiring
        if list(shapes.values()) == list(their_shapes.values()):
            return attrs.evolve(wiring, parameters=dict(zip(own, inputs, strict=True)))
        raise DeclarationError(
            f"the kernel's parameters {shapes} match the reference's {their_shapes} "
            "neither by name nor in order"
        )
    plain = attrs.evolve(wiring, parameters={})
    by_name = attrs.evolve(plain, keywords=plain.keywords | {name: name for name in inputs})
    in_order = attrs.evolve(plain, positional=(*plain.positional, *inputs))
    fitting = (each for each in (by_name, in_order) if not _mismatch(kernel, each.positional, each.keywords))
    return next(fitting, None) if _signature(kernel) else in_order


def _one_framework(values: Mapping[str, Any]) -> Framework:
    names = sorted(set(filter(None, map(framework_of, values.values()))))
    if not names:
        raise DeclarationError("the example holds no array of torch, jax or numpy")
    if len(names) > 1:
        raise DeclarationError(f"the example mixes arrays of {' and '.join(names)}")
    return open_framework(names[0])


def _form(wiring: Wiring, values: Mapping[str, Any]) -> Any:
    ranks = {name: len(value.shape) for name, value in values.items() if framework_of(value)}
    return wiring.positional, wiring.keywords, ranks


def read_examples(kernel: Any, reference: Any, example: Any, extras: Sequence[str]) -> Examples:
    """`extras` are the kernel's further keyword arguments: its buffers and its state."""
    calls = _calls(example, reference)
    places = (pair for positional, keywords in calls for pair in (*enumerate(positional), *keywords.items()))
    given = {place for place, value in places if value is not None}
    read = [_read(reference, *call, given) for call in calls]
    wiring, first = read[0]
    if any(_form(*each) != _form(wiring, first) for each in read):
        raise DeclarationError("the examples must have the same arguments, and arrays of the same ranks")
    framework, parameters = _one_framework(first), dict[str, Any]()
    for_kernel = attrs.evolve(wiring, keywords=wiring.keywords | {name: name for name in extras})
    if theirs := framework.parameters(reference):
        for path, parameter in theirs.items():
            parameters[_new_name(path, first | parameters)] = parameter
        added: dict[str, Any] = {
            "names": (*first, *parameters),
            "parameters": dict(zip(theirs, parameters, strict=True)),
        }
        if taking := _kernel_with(kernel, attrs.evolve(for_kernel, **added), theirs, framework):
            wiring, for_kernel = attrs.evolve(wiring, **added), taking
        else:  # it has the module's own, so they stay as they are
            parameters = {}
    if cause := _mismatch(kernel, for_kernel.positional, for_kernel.keywords):
        raise DeclarationError(f"the example does not fit the kernel's parameters: {cause}")
    arrays = {name: value for name, value in first.items() if framework_of(value)}
    # Parameters ask for gradients by default, which does not say that the kernel has a backward pass.
    wanted = [n for n in arrays if any(framework.wants_gradient(values[n]) for _, values in read)]
    wanted += [n for n, parameter in parameters.items() if wanted and framework.wants_gradient(parameter)]
    beside = next(iter(arrays)) if framework.buffers(kernel) else ""
    return Examples(
        framework,
        [
            {n: framework.to_numpy(v) if framework_of(v) else v for n, v in (values | parameters).items()}
            for _, values in read
        ],
        tuple(parameters),
        tuple(wanted),
        any(map(framework.is_on_gpu, arrays.values())),
        wiring,
        attrs.evolve(for_kernel, names=(*for_kernel.names, *extras), beside=beside),
        tuple((a, b) for a, b in itertools.combinations(arrays, 2) if arrays[a] is arrays[b]),
        _containers(reference, wiring),
    )
