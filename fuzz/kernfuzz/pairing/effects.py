"""What running the reference shows: its outputs, the inputs that it writes, and what no case examines."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kernfuzz.backends.references import Inputs, Ran, changed
from kernfuzz.declare.arguments import several
from kernfuzz.declare.options import Output
from kernfuzz.errors import rejected
from kernfuzz.pairing.example import Examples
from kernfuzz.pairing.probe import Probe
from kernfuzz_oracles import (
    FLOAT_DTYPES,
    DeclarationError,
    Discard,
    format_of,
    is_float,
    numpy_dtype,
    round_to,
)

# Beyond the usual limits of a clip, and within float16.
OTHER_VALUES = 64
_PARTS = "torch.stack([{0}.real, {0}.imag], -1) if {0}.is_complex() else {0}"


def outputs_of(result: Any) -> dict[str, Any]:
    """By the names that a truth's outputs have."""
    if isinstance(result, tuple | list):
        result = {f"out{index}": item for index, item in enumerate(result)}
    named = result if isinstance(result, Mapping) else {"out": result}
    for name, item in named.items():
        if isinstance(item, tuple | list | Mapping):
            raise DeclarationError(
                f"the reference's output {name!r} is a {type(item).__name__}: have it and the kernel "
                "return an array, or a flat tuple or dict of arrays"
            )
    return {name: np.asarray(item) for name, item in named.items() if item is not None}


def as_real(ran: Ran) -> str:
    """The result `out` with a last axis of 2 for each complex tensor, or nothing if it has none."""
    result, view = ran.result, _PARTS.format
    if not any(map(np.iscomplexobj, outputs_of(result).values())):
        return ""
    if isinstance(result, Mapping):
        entries = (f"{key!r}: {view(f'out[{key!r}]')}" for key in result if np.iscomplexobj(result[key]))
        return "{" + ", ".join(["**out", *entries]) + "}"
    if isinstance(result, tuple | list):
        items = ((view if np.iscomplexobj(item) else str)(f"out[{at}]") for at, item in enumerate(result))
        return f"[{', '.join(items)}]"
    return view("out")


def returning_mutated(ran: Ran) -> str:
    """What the truth returns for a reference that writes its inputs: those too, by name."""
    if not ran.mutated:
        return ""
    if isinstance(ran.result, Mapping):
        entries = ["**out"]
    else:
        entries = [f"{name!r}: out{f'[{name[3:]}]' * (name != 'out')}" for name in outputs_of(ran.result)]
    return "{" + ", ".join([*entries, *(f"{name!r}: {name}" for name in ran.mutated)]) + "}"


def _narrowed_outputs(ran: Ran, dtype: str) -> dict[str, Output]:
    return {
        name: Output(dtype=array.dtype.name)
        for name, array in outputs_of(ran.result).items()
        if is_float(array.dtype) and format_of(array.dtype).mantissa_bits < format_of(dtype).mantissa_bits
    }


def _in_widest(probe: Probe, ran: Ran, dtype: str, declared: Any) -> dict[str, Output]:
    """Outputs that stay as the example has them in a wider dtype of `dtypes=`, as a float32 loss does."""
    known = [each for each in several(declared or ()) if each in FLOAT_DTYPES]
    widest = max([dtype, *known], key=lambda each: format_of(each).mantissa_bits)
    if widest == dtype:
        return {}
    inputs = {
        name: round_to(value, widest) if getattr(value, "dtype", None) == numpy_dtype(dtype) else value
        for name, value in probe.example.items()
    }
    if probe.rejection(inputs):
        return {}
    own, wide = (
        outputs_of(ran.result),
        _narrowed_outputs(probe.framework.run(probe.reference, inputs), widest),
    )
    return {name: rule for name, rule in wide.items() if name in own and own[name].dtype.name == rule.dtype}


def screen(probe: Probe, mutated: tuple[str, ...], inputs: Inputs) -> list[str]:
    """In the example's dtypes: the reference need not run in every dtype that the kernel does."""
    given = {
        name: round_to(value, probe.example[name].dtype.name) if isinstance(value, np.ndarray) else value
        for name, value in inputs.items()
        if name in probe.example
    }
    written, error = probe.attempt(given)
    if error:
        raise error if isinstance(error, Discard) else rejected(error)
    advice = "it makes that for some inputs and for no example, so add one if the kernel must too"
    return [f"the reference's write to {name}: {advice}" for name in written if name not in mutated]


def written_at_other_values(probe: Probe) -> Iterator[str]:
    """A reference may write only what is too large, or only what is not zero."""
    for factor in (OTHER_VALUES, -OTHER_VALUES):
        inputs = {
            name: round_to((abs(value.astype(float)) + 1) * factor, value.dtype.name)
            for name, value in probe.example.items()
            if isinstance(value, np.ndarray) and is_float(value.dtype)
        }
        yield from probe.attempt({**probe.example, **inputs})[0]


def left_out(examples: Examples, reference: Any, on_host: Any, options: Mapping[str, Any]) -> Iterator[str]:
    """What no declaration examines, of what the example shows. `on_host` is the reference as it has run."""
    for first, second in examples.aliases:
        yield f"{first} and {second} as one array, as the example has them: they are drawn apart"
    if examples.has_complex:
        yield "writes to a complex input: both functions get a copy"
    before, after = map(examples.framework.buffers, (reference, on_host))
    if updated := changed(before, before | after):
        yield f"the buffers that the reference updates ({', '.join(updated)}): only results are compared"
    arguments = (value for name, value in examples.values[0].items() if name not in examples.parameters)
    floats = any(isinstance(value, np.ndarray) and is_float(value.dtype) for value in arguments)
    if examples.parameters and not (floats or "grads" in options):
        yield f"gradients, which no argument can ask for: add grads={list(examples.parameters)}"


def narrow_outputs(probe: Probe, ran: Ran, dtype: str, declared: Any) -> dict[str, Output]:
    """The rules for outputs that have fewer bits than a case's dtype. `declared` is the user's `dtypes=`."""
    return _narrowed_outputs(ran, dtype) | _in_widest(probe, ran, dtype, declared)
