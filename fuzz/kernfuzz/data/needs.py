"""What a failure needs, as data: enough to say whether another case could be the same fault."""

from collections.abc import Sequence
from typing import Any

import attrs

from kernfuzz.data.recipe import DENSE, VAST, Recipe, json_text
from kernfuzz.data.tuning import Trials, told_apart

# The aspects that only expanding a recipe can show.
BY_VALUE = ("values", "scale", "duplicates")
# The name of the need for no history at all.
FIRST_CALL = "first call"


@attrs.frozen
class SizeRule:
    """The sizes that fail: from `least` to `most`, and perhaps only with, or without, some remainder."""

    least: int
    most: int | None = None
    modulus: int = 1
    remainder: int | None = 0  # None: any but zero
    width: int = 1  # how many remainders fail, from that one on
    powers: bool | None = None  # True: only powers of two fail; False: none does

    def __contains__(self, size: int) -> bool:
        left = size % self.modulus
        in_range = self.least <= size <= (size if self.most is None else self.most)
        if self.powers not in (None, size.bit_count() == 1):
            return False
        return in_range and (
            left != 0 if self.remainder is None else (left - self.remainder) % self.modulus < self.width
        )

    @property
    def is_threshold(self) -> bool:
        return self.most is None and self.modulus == 1 and self.powers is None

    def describe(self, name: str) -> str:
        if self.most is not None:
            return (
                f"{name} = {self.least}"
                if self.most == self.least
                else f"{name} from {self.least} to {self.most}"
            )
        if self.powers:
            return f"{name} a power of two (from {self.least})"
        if self.powers is False:
            return f"{name} not a power of two" + (f" (from {self.least})" if self.least > 3 else "")
        if self.modulus == 1:
            return f"{name} at least {self.least}"
        relation = {None: "not ", 0: "", 1: "just past "}.get(self.remainder, f"{self.remainder} past ")
        if self.width > 1 and self.remainder is not None:
            relation = f"{self.remainder} to {self.remainder + self.width - 1} past "
        first = 0 if self.remainder is None else self.remainder or 1  # the first that goes without saying
        unsaid = first if self.width > 1 else self.modulus + first
        start = f" (from {self.least})" if self.least > unsaid else ""
        return f"{name} {relation}a multiple of {self.modulus}{start}"


@attrs.frozen
class Need:
    # One of size, dtype, option, configuration, trials, layout, upstream, scale, values, special,
    # duplicates, stream and history.
    aspect: str
    name: str  # the dim, the input or the autotuned kernel
    text: str
    sizes: SizeRule | None = None
    failing: list[Any] = attrs.field(factory=list)  # the dtypes, option values, layouts or scale that fail
    untested: list[Any] = attrs.field(factory=list)  # those that could not be tried, and are not ruled out

    @property
    def admitted(self) -> list[Any]:
        return [*self.failing, *self.untested]

    @property
    def visible_in_recipe(self) -> bool:
        return self.aspect not in (*BY_VALUE, "history")

    def met_by(self, recipe: Recipe) -> bool:
        """False only where the recipe plainly lacks it."""
        if self.sizes is not None:
            return recipe.dims.get(self.name, 0) in self.sizes
        if self.aspect == "dtype":
            return recipe.dtype in self.admitted
        if self.aspect == "option":
            return json_text(recipe.options.get(self.name)) in map(json_text, self.admitted)
        if self.aspect == "configuration":
            return recipe.tuning.chosen.get(self.name) in self.admitted
        if self.aspect == "trials":
            return recipe.tuning.trials is not Trials.NEVER
        if self.aspect == "layout":
            return self.name in recipe.arrays and recipe.arrays[self.name].layout != DENSE
        if self.aspect == "upstream":
            return recipe.upstream is not None
        if self.aspect == "special":
            return self.name in recipe.arrays and recipe.arrays[self.name].special != "none"
        return recipe.stress or self.aspect != "stream"


@attrs.frozen
class Trigger:
    """One way to set a fault off.

    `needs` are fitted to one shrunk case, and tell findings apart. They err on the narrow side, so that one
    finding hides no other. What is shown to people is `confirmed`.
    """

    needs: list[Need]
    needless: list[str]
    outputs: list[str]  # those that were wrong while the needs were probed
    elements: int = 0  # the product of the shrunk case's dims
    precision: str = ""  # the looser precision under which it passes
    # Fresh cases that break one of these passed. None in a case that was saved without that experiment.
    confirmed: list[Need] | None = None
    sufficient: bool = True  # fresh cases that meet them all failed

    @property
    def _shown(self) -> list[str]:
        return [need.text for need in (self.needs if self.confirmed is None else self.confirmed)]

    @property
    def stated(self) -> list[str]:
        """Conditions under which it fails, and without which it passes."""
        return self._shown if self.sufficient else []

    @property
    def only_with(self) -> list[str]:
        """Conditions without which it passes, where those are not all that it takes."""
        return [] if self.sufficient else self._shown

    def refuted_by(self, recipe: Recipe) -> "Trigger":
        """Without the confirmed needs that another failing case of the same fault does not meet."""
        if self.confirmed is None or all(need.met_by(recipe) for need in self.confirmed):
            return self
        kept = [need for need in self.confirmed if need.met_by(recipe)]
        return attrs.evolve(self, confirmed=kept, sufficient=False)

    def met_by(self, recipe: Recipe) -> bool:
        return all(need.met_by(recipe) for need in self.needs)

    def admitting(self, recipe: Recipe) -> "Trigger":
        """With the dtype and choices of a case that shrank to this one, which only its small sizes need."""
        own = {("dtype", ""): recipe.dtype} | {("option", name): v for name, v in recipe.options.items()}
        own |= {("configuration", kernel): name for kernel, name in recipe.tuning.chosen.items()}
        needs = [
            attrs.evolve(need, failing=[*need.failing, own[need.aspect, need.name]])
            if (need.aspect, need.name) in own and not need.met_by(recipe)
            else need
            for need in self.needs
        ]
        return attrs.evolve(self, needs=needs)

    def of(self, *aspects: str) -> list[Need]:
        return [need for need in self.needs if need.aspect in aspects]


def one_of_configurations(
    kernel: str, failing: list[str], passing: Sequence[str], untested: Sequence[str] = ()
) -> Need:
    text = f"{kernel} tuned to {told_apart(failing, passing)}"
    return Need("configuration", kernel, text, failing=failing, untested=list(untested))


def one_of_values(aspect: str, name: str, values: list[Any], untested: Sequence[Any] = ()) -> Need:
    """The need for a dtype, a value of an option, or a layout."""
    values_shown = ["spanning over 2^31 elements" if aspect == "layout" and v == VAST else v for v in values]
    shown = " or ".join(map(repr if aspect == "option" else str, values_shown))
    text = {"option": f"{name} = {shown}", "layout": f"{name} {shown}"}.get(aspect, shown)
    return Need(aspect, name, text, failing=values, untested=list(untested))
