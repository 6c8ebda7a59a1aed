"""From a target's sweeps and the command line to the configurations to run. This runs in a worker."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import attrs

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Case, Swept, json_text
from kernfuzz.data.verdict import Pairing
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.criteria import Criterion
from kernfuzz.declare.options import Skip
from kernfuzz.declare.sweep import Grid, Sweep, criteria_of, pairings_of, scaled_inputs
from kernfuzz.errors import HarnessError
from kernfuzz.generate.draw import ordinary_sizes, plain_recipe
from kernfuzz.generate.profile import BYTES_PER_ELEMENT, Profile
from kernfuzz.generate.space import Space


@attrs.frozen(kw_only=True)
class Overrides:
    """What the command line changes in every sweep."""

    grid: dict[str, tuple[str, ...]] = attrs.field(factory=dict)  # as typed
    seeds: int | None = None
    dtypes: tuple[str, ...] = ()
    scales: tuple[float, ...] = ()
    full: bool = False


@attrs.frozen
class Configuration:
    dims: dict[str, int]
    options: dict[str, Any]
    seed: int
    scale: float

    def case(self, space: Space, dtype: str, sweep: str) -> Case:
        recipe = plain_recipe(space, dtype, self.dims, self.seed)
        recipe = attrs.evolve(recipe, options=recipe.options | self.options)
        return Case(recipe, pinned=True, swept=Swept(sweep, self.scale))


@attrs.frozen(kw_only=True)
class Plan:
    name: str
    declared: int  # how many configurations the declaration has
    configurations: list[Configuration]  # each runs in every dtype
    criteria: dict[str, list[Criterion]]  # by dtype
    pairings: dict[str, list[Pairing]]
    reduced: bool = False  # by cpu_grid or cpu_seeds
    skipped: str = ""


def sweep_names(runner: Runner, names: list[str]) -> dict[str, list[str]]:
    return {name: [sweep.name for sweep in runner.targets[name].sweeps] for name in names}


def _typed(text: str, known: tuple[Any, ...] = ()) -> Any:
    """One of the `known` choices as Python or JSON spells it, or else the text as JSON or as it is."""
    for value in known:
        if text in (str(value), json_text(value)):
            return value
    with contextlib.suppress(ValueError):
        return json.loads(text, parse_constant=str)
    return text


def _require_legal(space: Space, axis: str, value: Any) -> None:
    if axis in space.dims:
        if type(value) is not int or value not in space.dims[axis].sizes:
            raise HarnessError(f"{axis} = {value!r} is outside {space.dims[axis]}")
    elif axis not in space.choices:
        raise HarnessError(f"the grid has an {unknown('axis', axis, [*space.dims, *space.choices])}")
    elif json.dumps(value, sort_keys=True, default=repr) not in map(json_text, space.choices[axis]):
        raise HarnessError(f"{axis} = {value!r} is not among its choices, {json_text(space.choices[axis])}")


def _points(space: Space, grid: Grid) -> Iterator[tuple[dict[str, int], dict[str, Any]]]:
    """The grid's points whose sizes fit together. Dims that it leaves out take ordinary sizes."""
    for axis, values in grid.items():
        for value in values:
            _require_legal(space, axis, value)
    distinct = [{json_text(value): value for value in values}.values() for values in grid.values()]
    for values in itertools.product(*distinct):
        point = dict(zip(grid, values, strict=True))
        given = {axis: size for axis, size in point.items() if axis in space.dims}
        if (dims := ordinary_sizes(space, given)) is not None:
            yield dims, {axis: json.loads(json_text(v)) for axis, v in point.items() if axis not in given}


def plan_sweep(runner: Runner, profile: Profile, name: str, given: Overrides, memory_limit: int) -> Plan:
    target, space = runner.targets[profile.name], profile.space
    sweep = next((sweep for sweep in target.sweeps if sweep.name == name), Sweep())
    declared = len(list(_points(space, sweep.grid))) * sweep.seeds * len(sweep.scales)
    empty = Plan(name=sweep.name, declared=declared, configurations=[], criteria={}, pairings={})
    try:
        on_cpu = runner.backend_of(target).device == "cpu"
    except Skip as reason:
        return attrs.evolve(empty, skipped=str(reason))
    offered = sweep.dtypes or target.dtypes
    if not (dtypes := [dtype for dtype in offered if dtype in (given.dtypes or offered)]):
        return attrs.evolve(empty, skipped=f"it runs only in {', '.join(offered)}")
    reduced = on_cpu and not given.full and bool(sweep.cpu_grid or sweep.cpu_seeds)
    typed = {
        axis: tuple(_typed(text, space.choices.get(axis, ())) for text in texts)
        for axis, texts in given.grid.items()
        if axis in space.dims or axis in space.choices
    }
    points = list(_points(space, sweep.grid | (sweep.cpu_grid if reduced else {}) | typed))
    if not points:
        raise HarnessError("no point of the grid has sizes that fit together")
    for dims, _ in points:
        if space.elements(dims) * BYTES_PER_ELEMENT > memory_limit:
            raise HarnessError(f"{space.active(dims)} is beyond the memory limit: raise --memory-limit")
    seeds = given.seeds or (sweep.cpu_seeds if reduced else None) or sweep.seeds
    scales = given.scales or sweep.scales
    if scales != (1,) and not scaled_inputs(target, sweep):
        raise HarnessError("no input is free to be scaled: name some in the sweep's scaled=")
    return attrs.evolve(
        empty,
        reduced=reduced,
        configurations=[
            Configuration(dims, options, seed, scale)
            for (dims, options), scale, seed in itertools.product(points, scales, range(seeds))
        ],
        criteria={dtype: criteria_of(target, sweep, dtype) for dtype in dtypes},
        pairings={dtype: pairings_of(target, sweep, dtype) for dtype in dtypes},
    )
