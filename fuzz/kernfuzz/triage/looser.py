"""The precisions that might excuse a failure, and how a user writes them."""

import json
from collections.abc import Iterator
from typing import Any

import attrs

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Recipe
from kernfuzz.declare.target import Target
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.triage.identity import TRIVIAL_SIZE
from kernfuzz_oracles import Format, Precision
from kernfuzz_oracles.precision import format_in

HALVES = ("float16", "bfloat16")
ROUNDED = {"compute": "steps", "accumulate": "partial sums", "matmul": "a product's operands"}


def _changes(dtype: str, declared: Precision, *, small: bool) -> list[dict[str, str]]:
    """The least loosening first."""
    if dtype in HALVES:
        # By default every step may be rounded to the dtype, and so may the operands of a product.
        fields = (
            ("matmul", "compute", "accumulate") if format_in(dtype, declared.compute) else ("accumulate",)
        )
        return [{field: dtype} for field in fields]
    if dtype in ("float32", "float64") and not small:
        # A narrower format shows at any size. Only tf32 is often kept for large sizes.
        return [{"matmul": "tf32"}] if dtype == "float32" else []
    if dtype == "float64":
        return [{"compute": "float32", "accumulate": "float32"}]
    halves = [{field: half} for field in ("matmul", "compute", "accumulate") for half in HALVES]
    return [{"matmul": "tf32"}, *halves] if dtype == "float32" else halves


def _confined(target: Target, dtype: str, old: Any, new: str) -> Any:
    """A format that excuses one dtype must not loosen the others: 16-bit sums would blind float32 cases."""
    if len(target.dtypes) == 1:
        return new
    # What rounds to one 16-bit dtype does so in the other too.
    changed = {each: each for each in target.dtypes if each in HALVES} if dtype in HALVES else {dtype: new}
    kept = old if isinstance(old, dict) else dict.fromkeys(target.dtypes if old else (), old)
    return kept | changed


def looser_precisions(target: Target, shrunk: Recipe) -> Iterator[Precision]:
    declared, dtype, space = target.precision or Precision(), shrunk.dtype, space_of(target, NO_MEMORY_LIMIT)
    sizes = space.active(shrunk.dims).items()
    small = all(size <= max(space.smallest[name], TRIVIAL_SIZE) for name, size in sizes)
    for change in _changes(dtype, declared, small=small):
        fields = {
            name: _confined(target, dtype, getattr(declared, name), new) for name, new in change.items()
        }
        yield attrs.evolve(declared, **fields)


def what_it_permits(runner: Runner, call: Call, looser: Precision) -> str:
    """In a worker: the one field that is new, which is hard to spot in the whole declaration."""
    declared, dtype = runner.targets[call.target].precision or Precision(), call.case.recipe.dtype
    name = next(name for name in ROUNDED if getattr(looser, name) != getattr(declared, name))
    field = getattr(looser, name)
    narrow = field[dtype] if isinstance(field, dict) else field
    return f"a kernel that rounds {ROUNDED[name]} to {narrow} can be this far off"


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json.dumps(dtype)}: {_written(each)}" for dtype, each in value.items()) + "}"
        )
    return f"kf.{value!r}" if isinstance(value, Format) else json.dumps(value)


def source_of(precision: Precision) -> str:
    fields = attrs.asdict(precision, recurse=False).items()
    return f"kf.Precision({', '.join(f'{name}={_written(value)}' for name, value in fields if value)})"
