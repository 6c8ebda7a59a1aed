"""Shrinking everything in a recipe but its sizes."""

import attrs

from kernfuzz.data.recipe import json_text
from kernfuzz.data.tuning import Trials, Tuning, in_order
from kernfuzz.shrink.search import Search

SMALL_SCHEDULES = 8


def poison_with_nan(search: Search, index: int) -> None:
    """It survives a multiplication by zero, so a stray read shows even in the smallest case."""
    search.offer({index: search.case(index).with_recipe(poison="nan", guard="nan")})


def shrink_schedule(search: Search, index: int) -> None:
    search.offer({index: search.case(index).with_recipe(threads=False)})
    for schedule in range(min(search.case(index).recipe.schedule, SMALL_SCHEDULES)):
        if search.offer({index: search.case(index).with_recipe(schedule=schedule)}):
            return


def shrink_tuning(search: Search, index: int) -> None:
    """Towards no trials, and each kernel's first configuration."""

    def offer(tuning: Tuning) -> bool:
        return search.offer({index: search.case(index).with_recipe(tuning=tuning)})

    tuning, tuned = search.case(index).recipe.tuning, in_order(search.verdict.tuned if search.verdict else ())
    if tuning.trials is Trials.FIRST_CALL and not offer(alone := Tuning(tuning.chosen)):
        # The fault may be that of one configuration, which was only being tried.
        any(offer(alone.choosing(each.kernel, name)) for each in tuned for name in each.tried)
    for each in tuned:
        if each.kernel in (tuning := search.case(index).recipe.tuning).chosen:
            offer(tuning.choosing(each.kernel, each.offered[0]))


def shrink_options(search: Search, index: int) -> None:
    space = search.space(index)
    search.offer({index: search.case(index).with_recipe(reuse=False)})
    search.offer({index: search.case(index).with_recipe(stress=False)})
    if space.dtypes[0] != search.case(index).recipe.dtype:
        everywhere = [i for i in range(len(search.calls)) if space.dtypes[0] in search.space(i).dtypes]
        search.offer({i: search.case(i).with_recipe(dtype=space.dtypes[0]) for i in everywhere})
    for name, values in (space.choices | dict.fromkeys(space.seeds, (0, 1))).items():
        for value in values:
            case = search.case(index)
            if json_text(value) == json_text(case.recipe.options[name]):
                break
            if search.offer({index: case.with_recipe(options=case.recipe.options | {name: value})}):
                break


def shrink_layouts(search: Search, index: int) -> None:
    search.offer({index: search.case(index).with_recipe(upstream=None)})
    search.offer({index: search.case(index).dense()})
    for name, slot in search.space(index).slots.items():
        search.offer({index: search.case(index).with_array(name, layout=slot.layouts[0])})
    if vast := search.case(index).recipe.vast:  # any gap between the rows may do
        any(
            search.offer({index: search.case(index).with_array(vast, layout=n)})
            for n in ("stepped_rows", "sliced")
        )


def _shrink_scale(search: Search, index: int, name: str) -> None:
    passing, failing = 0, search.case(index).recipe.arrays[name].scale
    if failing == 0 or search.offer({index: search.case(index).with_array(name, scale=0)}):
        return
    while abs(failing - passing) > 1:
        middle = (passing + failing) // 2
        if search.offer({index: search.case(index).with_array(name, scale=middle)}):
            failing = middle
        else:
            passing = middle


def shrink_patterns(search: Search, index: int, *, distinct: bool) -> None:
    """`distinct` keeps values that tell one call's data from another's, as explaining stale state needs."""
    case, slots = search.case(index), search.space(index).slots
    if any(array.scale for array in case.recipe.arrays.values()) and not case.literals:
        arrays = {name: attrs.evolve(array, scale=0) for name, array in case.recipe.arrays.items()}
        search.offer(
            {index: case.with_recipe(arrays=arrays)}
        )  # scales often matter only relative to each other
    for position, (name, slot) in enumerate(slots.items()):
        if not slot.patterns:
            continue
        if search.case(index).recipe.arrays[name].special != "none":
            search.offer({index: search.case(index).with_array(name, special="none")})
        _shrink_scale(search, index, name)
        patterns = list(slot.patterns)
        simple = patterns[: patterns.index(slot.plain_pattern) + 1]
        for pattern in simple[-1:] if distinct else simple:
            array = search.case(index).recipe.arrays[name]
            seed = index * len(slots) + position
            if (pattern, seed) != (array.pattern, array.seed):
                candidate = search.case(index).with_array(name, pattern=pattern, seed=seed)
                if search.offer({index: candidate}):
                    break
            if pattern == array.pattern:
                break
