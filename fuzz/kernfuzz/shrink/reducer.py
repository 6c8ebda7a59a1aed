"""The one reducer that every finding goes through, whichever driver met it."""

from collections.abc import Callable

from kernfuzz.data.recipe import Call, Case
from kernfuzz.shrink.fields import (
    poison_with_nan,
    shrink_layouts,
    shrink_options,
    shrink_patterns,
    shrink_schedule,
    shrink_tuning,
)
from kernfuzz.shrink.literals import crop, simplify
from kernfuzz.shrink.redrawing import shrink_by_redrawing
from kernfuzz.shrink.search import Search
from kernfuzz.shrink.sharpening import sharpen
from kernfuzz.shrink.sizes import shrink_sizes

# Each round can unlock the next, but seldom more than twice.
MAX_ROUNDS = 4


def reduce(search: Search, freeze: Callable[[Call], Case] | None) -> None:
    """Sizes, options, layouts and patterns; then, given a way to `freeze` the arrays, single values.

    Without one, the values stay distinct and random.
    """
    if freeze is not None:
        sharpen(search, len(search.calls) - 1)
    for _ in range(MAX_ROUNDS):
        before = search.calls
        if len(search.calls) == 1:  # poison would cover what an earlier call left
            poison_with_nan(search, 0)
        for index in reversed(range(len(search.calls))):  # first, as they decide which sizes fail
            shrink_tuning(search, index)
            shrink_schedule(search, index)
        shrink_sizes(search)
        for index in reversed(range(len(search.calls))):
            shrink_options(search, index)
            shrink_layouts(search, index)
            shrink_patterns(search, index, distinct=freeze is None)
        if freeze is not None:
            shrink_by_redrawing(search, len(search.calls) - 1)
        if search.calls is before:
            break
    if freeze is None or search.cut_short:
        return
    victim, unfrozen = len(search.calls) - 1, search.calls
    search.offer({victim: freeze(search.calls[victim])})
    frozen = search.calls
    if search.case(victim).literals:
        shrink_layouts(search, victim)  # the values that stride 0 gave now stay without it
        crop(search, victim)
        if search.calls is not frozen:
            shrink_sizes(search)
            shrink_layouts(search, victim)
            shrink_patterns(search, victim, distinct=False)
        simplify(search, victim)
    if search.calls is frozen:  # freezing gained nothing, and a recipe can be resized more faithfully
        search.accepted.append(unfrozen)
