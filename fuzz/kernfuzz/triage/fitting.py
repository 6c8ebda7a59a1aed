"""A saved case, made to fit the targets as they are today."""

import shlex

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call, Recipe
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.space import Space
from kernfuzz.workers.discover import Catalog


def how_to_rename(target: str) -> str:
    return f"if it was renamed: kernfuzz corpus rename {shlex.quote(target)} FILE::NEW_NAME"


def retargeted(finding: Finding, name: str) -> Finding:
    calls = tuple(Call(name, call.case) if call.target == finding.target else call for call in finding.calls)
    return attrs.evolve(finding, calls=calls, known=None)


def with_todays_arrays(recipe: Recipe, space: Space) -> Recipe:
    """Buffers and gradients belong to a kernel, and may have come or gone since."""
    plain = plain_recipe(space, recipe.dtype, recipe.dims).arrays
    return attrs.evolve(
        recipe, arrays={name: recipe.arrays.get(name, array) for name, array in plain.items()}
    )


def fitted(finding: Finding, catalog: Catalog) -> Finding:
    """The finding with recipes that today's targets can expand. Raises HarnessError if they have changed."""
    calls = []
    for call in finding.calls:
        if call.target not in catalog.profiles:
            role = "its target" if call is finding.victim else "the target of an earlier call,"
            gone = f"{role} {call.target} is gone, or is not among the TARGETS"
            loaded = {short_path(profile.file) for profile in catalog.profiles.values()}
            named = finding.source and call is finding.victim and finding.source not in loaded
            was = f"; if it has not moved, name {shlex.join(finding.sources)} among them" if named else ""
            raise HarnessError(
                catalog.broken.get(call.target) or f"{gone}{was}; {how_to_rename(call.target)}"
            )
        profile, recipe = catalog.profiles[call.target], call.case.recipe
        space = profile.space
        if call.target == finding.victim.target and profile.signature != finding.signature:
            old, new = finding.signature, profile.signature
            changes = [
                f"{name} was {old.get(name, 'absent')} and is {new.get(name, 'absent')}"
                for name in old | new
                if old.get(name) != new.get(name)
            ]
            raise HarnessError(f"{call.target} has another signature: {'; '.join(changes)}")
        if recipe.dims.keys() != space.dims.keys() or recipe.options.keys() != {*space.choices, *space.seeds}:
            raise HarnessError(f"{call.target} has another signature: its dims were {', '.join(recipe.dims)}")
        arrays = with_todays_arrays(recipe, space).arrays
        if profile.backend == "jax":  # the values are in the literals; the strides mean nothing to it
            arrays = {
                name: attrs.evolve(array, layout=space.slots[name].layouts[0])
                for name, array in arrays.items()
            }
        case = call.case.with_recipe(arrays=arrays)
        if finding.symptom == "baseline":  # that check takes only inputs that it knows to be random
            case = attrs.evolve(case, literals={})
        calls.append(Call(call.target, case))
    return attrs.evolve(finding, calls=tuple(calls))


def fitted_alone(saved: Finding, catalog: Catalog, command: str, flags: str) -> Finding:
    """For a command that takes one id. Its source is not imported on a case's say-so, only suggested."""
    if saved.victim.case.swept:
        raise HarnessError(
            f"{saved.id} fails a sweep, whose criteria hold only on its grid and between its paths: "
            f"`kernfuzz replay` runs it, and `kernfuzz {command}` cannot"
        )
    if catalog.problems:
        raise HarnessError("\n".join(catalog.problems))
    if saved.target not in catalog.profiles and saved.target not in catalog.broken and saved.source:
        retry = f"kernfuzz {command} {saved.id} {shlex.join(saved.sources)}{flags}"
        raise HarnessError(f"{saved.target} is not among the TARGETS; if it has not moved: {retry}")
    return fitted(saved, catalog)
