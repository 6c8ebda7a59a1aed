"""Format 1: a finding as JSON and safetensors. docs/formats.md describes it."""

import hashlib
import json
import re
from typing import Any

import attrs
import cattrs
import numpy as np
import safetensors
import safetensors.numpy

from kernfuzz.backends.poison import FILLS
from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import FIRST_CALL, Trigger
from kernfuzz.data.recipe import RECIPE_VERSION, VAST, Call, Case, Recipe, Swept
from kernfuzz.data.tuning import AS_A_PROGRAM
from kernfuzz.patterns.indices import INDEX_PATTERNS, OFFSET_PATTERNS
from kernfuzz.patterns.layouts import LAYOUTS
from kernfuzz.patterns.values import PATTERNS
from kernfuzz_oracles import FLOAT_DTYPES, numpy_dtype

FORMAT = 1
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_CONVERTER = cattrs.Converter()
_CONVERTER.register_structure_hook(Call, lambda call, _: call)
_CONVERTER.register_unstructure_hook(Call, lambda call: None)
_FLAT_LIST = re.compile(r"\[\n\s+((?:-?[\d.e+-]+,\n\s+)*-?[\d.e+-]+)\n\s+\]")


class Unreadable(Exception):
    """`inputs` says whether the fault is in the safetensors file rather than the JSON."""

    def __init__(self, reason: str, *, inputs: bool = False) -> None:
        super().__init__(reason)
        self.inputs = inputs


@attrs.frozen
class _StoredArray:
    digest: str
    dtype: str | None = None  # None where the array is not stored, but expanded from the recipe


@attrs.frozen
class _StoredCall:
    target: str
    recipe: Recipe
    arrays: dict[str, _StoredArray]
    pinned: bool = False
    raises: str | None = None
    swept: Swept | None = None


def array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(f"{array.dtype.name}{array.shape}".encode() + array.tobytes()).hexdigest()[:32]


def encode_json(finding: Finding) -> bytes:
    calls = [
        _StoredCall(
            call.target,
            call.case.recipe,
            {
                name: _StoredArray(
                    digest, call.case.literals[name].dtype.name if name in call.case.literals else None
                )
                for name, digest in digests.items()
            },
            call.case.pinned,
            call.case.raises,
            call.case.swept,
        )
        for call, digests in zip(finding.calls, finding.digests, strict=True)
    ]
    fields = {
        key: value
        for key, value in _CONVERTER.unstructure(finding).items()
        if key not in ("digests", "known")
    }
    document = (
        {"format": FORMAT, "recipe_version": RECIPE_VERSION}
        | fields
        | {"calls": _CONVERTER.unstructure(calls)}
    )
    text = json.dumps(document, indent=1, allow_nan=False)
    return (_FLAT_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n").encode()


def encode_inputs(finding: Finding) -> bytes:
    return safetensors.numpy.save(
        {
            f"{index}.{name}": np.array(array, order="C")
            for index, call in enumerate(finding.calls)
            for name, array in call.case.literals.items()
        }
    )


def _document(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"is not valid JSON, and may be truncated ({error})") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise Unreadable('has no "format" number, so it is not a kernfuzz case')
    for key, newest in (("format", FORMAT), ("recipe_version", RECIPE_VERSION)):
        version = document.get(key)
        if type(version) is int and version > newest:
            raise Unreadable(
                f"has {key} {version}, newer than the {newest} that this kernfuzz reads: upgrade kernfuzz"
            )
        if type(version) is not int or version < 1:
            raise Unreadable(f"has the unknown {key} {version!r}")
    return document


def _validate(recipe: Recipe) -> None:
    names = [(recipe.dtype, FLOAT_DTYPES), (recipe.poison, FILLS), (recipe.guard, FILLS)]
    for array in recipe.arrays.values():
        names += [
            (array.pattern, ("", *PATTERNS, *INDEX_PATTERNS, *OFFSET_PATTERNS)),
            (array.layout, (*LAYOUTS, VAST)),
        ]
    for name, known in names:
        if name not in known:
            raise Unreadable(f"has a recipe with the unknown {name!r}, perhaps from a newer kernfuzz")
    if min(recipe.schedule, 0, *recipe.dims.values(), *(array.seed for array in recipe.arrays.values())) < 0:
        raise Unreadable("has a recipe with a negative size or seed")
    if sum(array.layout == VAST for array in recipe.arrays.values()) > 1:
        raise Unreadable("has a recipe with several vast arrays")


def _call(index: int, stored: _StoredCall, tensors: dict[str, Any]) -> Call:
    _validate(stored.recipe)
    literals = {}
    for name, entry in stored.arrays.items():
        if entry.dtype is None:
            continue
        try:
            tensor = tensors[f"{index}.{name}"]
            literals[name] = np.frombuffer(tensor["data"], numpy_dtype(entry.dtype)).reshape(tensor["shape"])
        except (KeyError, ValueError):
            raise Unreadable(f"does not hold {name} as {entry.dtype}", inputs=True) from None
        if array_digest(literals[name]) != entry.digest:
            raise Unreadable(f"is damaged: {name} does not match its digest", inputs=True)
    return Call(stored.target, Case(stored.recipe, literals, stored.pinned, stored.raises, stored.swept))


def _migrated(trigger: Trigger) -> Trigger:
    """Early files tell the need to be a first call only by its words."""
    first = ("history", "to be the first call")
    needs = [attrs.evolve(n, name=FIRST_CALL) if (n.aspect, n.text) == first else n for n in trigger.needs]
    return attrs.evolve(trigger, needs=needs)


def _tuned_as_then(finding: Finding) -> Finding:
    """For a file that names no tuning. On a GPU the tuner's cache then decided which calls had trials."""
    environment = finding.environment
    if not (finding.fresh and "triton" in environment and environment.get("device", "cpu") != "cpu"):
        return finding
    calls = tuple(Call(call.target, call.case.with_recipe(tuning=AS_A_PROGRAM)) for call in finding.calls)
    return attrs.evolve(finding, calls=calls)


def decode(text: bytes, inputs: bytes, known: str | None) -> Finding:
    if text.startswith(LFS_POINTER) or inputs.startswith(LFS_POINTER):
        raise Unreadable(
            "is a Git LFS pointer, and not the file itself: run `git lfs pull`, or check out with LFS on",
            inputs=inputs.startswith(LFS_POINTER),
        )
    document = _document(text)
    try:
        tensors = dict(safetensors.deserialize(inputs))
    except safetensors.SafetensorError as error:
        raise Unreadable(f"is not valid safetensors, and may be truncated ({error})", inputs=True) from None
    try:
        stored = _CONVERTER.structure(document.get("calls"), list[_StoredCall])
        calls = [_call(index, call, tensors) for index, call in enumerate(stored)]
        digests = [{name: entry.digest for name, entry in call.arrays.items()} for call in stored]
        finding = _CONVERTER.structure(
            document | {"calls": calls, "digests": digests, "known": known}, Finding
        )
    except (cattrs.BaseValidationError, TypeError, ValueError) as error:
        problem = (
            cattrs.transform_error(error)[0]
            if isinstance(error, cattrs.BaseValidationError)
            else 'no "calls"'
        )
        raise Unreadable(f"is malformed: {problem}") from None
    if not calls or finding.victim.target != finding.target:
        raise Unreadable("does not end in a call to its own target")
    if not 1 <= finding.failures <= finding.runs or finding.repeats < 1:
        raise Unreadable("has an impossible failure rate or number of repeats")
    for spared in finding.spared:
        _validate(spared.recipe)
    if "tuning" not in document["calls"][-1]["recipe"]:
        finding = _tuned_as_then(finding)
    return attrs.evolve(finding, triggers=list(map(_migrated, finding.triggers)))
