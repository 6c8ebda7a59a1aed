"""Recipes and cases: the small descriptions that arrays are expanded from."""

import json
from typing import Any

import attrs
import numpy as np

from kernfuzz.data.tuning import FIRST_CONFIGURATION, Tuning

# The version of the code that expands a recipe, which is all in kernfuzz.patterns.
RECIPE_VERSION = 1
DENSE, VAST = "dense", "vast"
GRAD_OUT = "grad_out"


# What crosses to a worker for every case has no slots, which attrs would pickle in Python.
@attrs.frozen(slots=False)
class ArrayRecipe:
    pattern: str
    seed: int = 0
    scale: int = 0  # an exponent of two
    layout: str = DENSE
    special: str = "none"  # non-finite values in a tensor; the share of sentinels among indices


@attrs.frozen(slots=False)
class Recipe:
    dtype: str
    dims: dict[str, int]
    options: dict[str, Any]
    arrays: dict[str, ArrayRecipe]
    poison: str = "nan"  # what fresh memory and output buffers hold
    guard: str = "nan"  # what surrounds every buffer
    reuse: bool = False  # write the inputs into the previous call's buffers, where they fit
    stress: bool = False  # on a GPU, a side stream under load; in the TPU interpreter, the other DMA order
    schedule: int = 0  # seeds the order in which the simulator runs programs
    threads: bool = False  # the simulator also runs Triton's kernels thread by thread, from their PTX
    tuning: Tuning = FIRST_CONFIGURATION
    overlooked: tuple[str, ...] = ()  # the symptoms of known faults, which would hide the failure behind them
    upstream: int | None = None  # the one upstream gradient, by position, that has their layout; None for all

    @property
    def vast(self) -> str | None:
        """The array in the vast layout. A case has at most one, so that a wrap is known to be in it."""
        for name, array in self.arrays.items():
            if array.layout == VAST:
                return name
        return None

    def upstream_layout(self, position: int) -> str:
        """Autograd hands over each output's gradient as that output's own user left it."""
        return self.arrays[GRAD_OUT].layout if self.upstream in (None, position) else DENSE


@attrs.frozen
class Swept:
    """Makes a case a configuration of one of its target's sweeps, judged by that and not by the budget."""

    sweep: str
    scale: float = 1.0  # of the inputs that are not literals
    criterion: str | None = None  # the key of the one to judge; None only measures


@attrs.frozen(eq=False, slots=False)
class Case:
    """A recipe, and the arrays that are given outright instead of being expanded from it."""

    recipe: Recipe
    literals: dict[str, np.ndarray] = attrs.field(factory=dict)
    pinned: bool = False  # chosen by the user, so it may lie outside what the target declares
    raises: str | None = None  # the name of the exception that the kernel must raise
    swept: Swept | None = None

    def with_recipe(self, **changes: Any) -> "Case":
        return attrs.evolve(self, recipe=attrs.evolve(self.recipe, **changes))

    def with_array(self, name: str, **changes: Any) -> "Case":
        """The case with one array's recipe changed. A change to its values drops its literals."""
        arrays = self.recipe.arrays | {name: attrs.evolve(self.recipe.arrays[name], **changes)}
        literals = self.literals
        if changes.keys() - {"layout"}:
            literals = {key: array for key, array in literals.items() if slot_of(key) != name}
        return attrs.evolve(self, recipe=attrs.evolve(self.recipe, arrays=arrays), literals=literals)

    def with_literal(self, name: str, array: np.ndarray) -> "Case":
        return attrs.evolve(self, literals=self.literals | {name: array})

    def dense(self) -> "Case":
        """The same recipe with every layout dense."""
        arrays = {name: attrs.evolve(array, layout=DENSE) for name, array in self.recipe.arrays.items()}
        return self.with_recipe(arrays=arrays)


@attrs.frozen(eq=False, slots=False)
class Call:
    target: str
    case: Case
    can_wait: bool = False  # if its truth proves slow, it is put off and the kernel is not called


def slot_of(array_name: str) -> str:
    """The recipe entry behind an array: `grad_out.lse` and `grad_out.out` both come from `grad_out`."""
    return array_name.partition(".")[0]


def json_text(value: Any) -> str:
    """How options are compared: unlike `==`, this tells 1 from True and not a tuple from a list."""
    return json.dumps(value, sort_keys=True, allow_nan=False)
