"""What is worked out about a task before a candidate runs. Every worker needs it, so it is kept on disk."""

import contextlib
import hashlib
import inspect
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import attrs
import cattrs
import torch

from kernfuzz.backends import disk_cache
from kernfuzz.backends.tasks.instance import Instance, Sizes, measure, tensors_in
from kernfuzz.backends.tasks.scaling import AFFORDABLE, BASE, STRETCH, Scaler
from kernfuzz.backends.tasks.source import INPUTS, Reference
from kernfuzz.errors import HarnessError, describe, short_path

MAX_BYTES = 2**24
STEPS = (1, 2, 4, 8, 16, 32, 64)
# A size is fuzzed up to this, or up to twice its base. The cap on a case's elements keeps the others small.
MOST_SIZE = 4100


@attrs.frozen
class Argument:
    """One of the tensors that `get_inputs` gives."""

    name: str
    dtype: str
    # If it is a plain random draw, which any values may replace: each axis, as a factor and the sizes that
    # it multiplies. Anything else may have a structure, as a triangular matrix has, and stays the task's own.
    axes: list[tuple[int, list[str]]] | None
    mutated: bool


@attrs.frozen
class Plan:
    full: dict[str, int]
    base: dict[str, int]
    stretches: list[tuple[list[str], dict[str, int]]]  # the sizes that each keeps large, and all of its sizes
    # The least, the most and the step, of sizes that may change alone.
    ranges: dict[str, tuple[int, int, int]]
    arguments: list[Argument]
    elements: int  # of the largest tensor at `base`
    has_constant_parameters: bool


def is_constant(parameter: Any) -> bool:
    """As a norm's gain and bias start."""
    return parameter.numel() > 1 and bool((parameter == parameter.flatten()[0]).all())


def _range(scaler: Scaler, base: Sizes, name: str) -> tuple[int, int] | None:
    size = base[name]
    steps = sorted({step for step in (*STEPS, size) if size % step == 0})
    if (step := next((s for s in steps if scaler.measure({**base, name: size + s})), None)) is None:
        return None
    low, high = 0, size // step
    while high - low > 1:
        middle = (low + high) // 2 if low else 1
        low, high = (low, middle) if scaler.measure({**base, name: middle * step}) else (middle, high)
    return high * step, step


def _ranges(scaler: Scaler, base: Sizes) -> dict[str, tuple[int, int, int]]:
    found = {
        name: each for name in base if name not in scaler.groups and (each := _range(scaler, base, name))
    }
    smallest, ranges = {**base, **{name: least for name, (least, _) in found.items()}}, {}
    for name, (least, step) in found.items():
        # No cap on the inputs' elements holds the side of a square matrix that `get_inputs` makes itself.
        most = min(2 * scaler.full[name], MOST_SIZE)
        while most > 2 * base[name]:
            size = scaler.measure(smallest | {name: most - most % step})
            if size is None or STRETCH.excess(size) <= 1:
                break
            most //= 2
        ranges[name] = least, max(most, 2 * base[name]), step
    return ranges


def _axes(scaler: Scaler, base: Sizes) -> list[list[tuple[int, list[str]]] | None]:
    def shapes(sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(each.shape) for each in tensors_in(Instance(scaler.reference, sizes, "meta").inputs())]

    doubled = {}
    for name, size in base.items():
        with contextlib.suppress(Exception):
            doubled[name] = shapes({**base, name: 2 * size})
    found: list[list[tuple[int, list[str]]] | None] = []
    for index, (shape, full) in enumerate(zip(shapes(base), shapes(scaler.full), strict=True)):
        axes, exact = [], len(doubled) == len(base)
        for axis, size in enumerate(shape):
            names = [name for name, other in doubled.items() if other[index][axis] != size]
            axes.append((factor := size // math.prod(base[name] for name in names), names))
            exact &= all(doubled[name][index][axis] == 2 * size for name in names)
            exact &= full[axis] == factor * math.prod(scaler.full[name] for name in names)
        found.append(axes if exact else None)
    return found


def _names(instance: Instance, inputs: list[Any], taken: Sizes) -> list[str]:
    """Of each tensor, by the parameter of `forward` that takes it."""
    parameters = inspect.signature(instance.model.forward).parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names: list[str] = []
    for position, value in enumerate(inputs):
        for _ in tensors_in(value):
            name = known[position] if position < len(known) else f"input{position}"
            while name in (*taken, *names, "seed", "parameters", "state", "grad_out"):
                name += "_"
            names.append(name)
    return names


def _plan(reference: Reference) -> Plan:
    scaler, label = Scaler(reference), f"the reference {short_path(reference.path)}"
    base = scaler.within(BASE)
    least = scaler.measure(base) or measure(reference, base, forward=False)
    if AFFORDABLE.excess(least) > 1 and scaler.measure(base):
        raise HarnessError(
            f"the sizes of {label} cannot be scaled down: a tensor of {least.elements:,} elements and "
            f"{least.work:,} operations remain. "
            "Name its sizes at the top of the file, and let the model take any"
        )
    try:
        instance = Instance(reference, base)
        inputs = instance.inputs()
        tensors, draws = tensors_in(inputs), instance.mode.draws
        drawn = [sum(t is other for other in tensors) == 1 and any(t is d for d in draws) for t in tensors]
        before = [tensor.clone() for tensor in tensors]
        instance.forward(inputs)
    except Exception as error:
        raise HarnessError(f"{label} raised {describe(error)}") from error
    if not tensors:
        raise HarnessError(f"{INPUTS} of {label} gives no tensor")
    arguments = [
        Argument(
            name, str(new.dtype).removeprefix("torch."), axes if free else None, not torch.equal(old, new)
        )
        for name, old, new, free, axes in zip(
            _names(instance, inputs, base), before, tensors, drawn, _axes(scaler, base), strict=True
        )
    ]
    whole = [(tuple(base), scaler.full)]
    stretches = {
        tuple(sizes.values()): (list(names), sizes)
        for names, sizes in (whole if scaler.fits(scaler.full, STRETCH) else scaler.stretches(base))
        if any(sizes[name] > base[name] for name in names) and scaler.fits(sizes, STRETCH)
    }
    return Plan(
        scaler.full,
        base,
        list(stretches.values()),
        _ranges(scaler, base),
        arguments,
        least.elements,
        any(map(is_constant, instance.model.parameters())),
    )


def plan_of(reference: Reference) -> Plan:
    """Any trouble with the cache is only a miss."""
    if (folder := disk_cache.folder_of("tasks")) is None:
        return _plan(reference)
    sources = [reference.path, *sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(b"".join([torch.__version__.encode(), *map(Path.read_bytes, sources)]))
    path = folder / f"{digest.hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, cattrs.BaseValidationError):
        return cattrs.structure(json.loads(path.read_bytes()), Plan)
    plan = _plan(reference)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=path.suffix, delete=False) as file:
            json.dump(attrs.asdict(plan), file)
        os.replace(file.name, path)
        disk_cache.trim(path, MAX_BYTES)
    return plan
