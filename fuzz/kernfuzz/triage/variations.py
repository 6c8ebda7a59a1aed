"""A case with one of a failure's needs taken away."""

from kernfuzz.data.needs import Need
from kernfuzz.data.recipe import Case
from kernfuzz.data.tuning import Tuning
from kernfuzz.declare.inputs import Indices, Offsets
from kernfuzz.declare.sizes import Dim, Size, position_of, shape_of, size_of
from kernfuzz.generate.space import Space
from kernfuzz.patterns.layouts import STRIDE_ZERO
from kernfuzz.shrink.resize import resized

# A passing size is looked for this far below a failing one, before the dim's lower bound is taken.
NEARBY = 4


def without_need(need: Need, case: Case, space: Space) -> Case | None:
    """The case without the need, and otherwise as like it as can be."""
    recipe = case.recipe
    if need.sizes is not None and need.name in space.dims:
        dim = space.dims[need.name]
        here, edge = position_of(dim, recipe.dims[need.name]), position_of(dim, need.sizes.least - 1)
        own = recipe.dims[need.name]
        tile = 2 ** max(own.bit_length() - 1, 0) if need.sizes.powers is False else need.sizes.modulus
        whole = position_of(dim, own // tile * tile)
        positions = [
            *range(here - 1, max(here - NEARBY, -1), -1),
            whole,
            position_of(dim, own - (own - need.sizes.least) % need.sizes.modulus - 1),  # just below its band
            edge,
            min(here + 1, len(dim.sizes) - 1),
        ]
        size = next((dim.sizes[p] for p in positions if dim.sizes[p] not in need.sizes), None)
        return None if size is None else resized(case, space, need.name, size)
    if need.aspect == "dtype":
        return next((case.with_recipe(dtype=d) for d in space.dtypes if d not in need.admitted), None)
    if need.aspect == "option":
        options = (recipe.options | {need.name: value} for value in space.choices.get(need.name, ()))
        cases = (case.with_recipe(options=changed) for changed in options)
        return next((other for other in cases if not need.met_by(other.recipe)), None)
    if need.aspect == "stream":
        return case.with_recipe(stress=False)
    if need.aspect == "upstream":
        return case.with_recipe(upstream=None)
    if need.aspect == "trials":
        return case.with_recipe(tuning=Tuning(recipe.tuning.chosen))
    # Which other configurations there are is not known here.
    if need.aspect in ("history", "configuration") or need.name not in space.slots:
        return None
    if need.aspect == "layout":
        return case.with_array(need.name, layout=space.slots[need.name].layouts[0])
    if need.aspect == "special":
        return case.with_array(need.name, special="none")
    if need.aspect == "duplicates":
        return without_duplicates(case, space, need.name)
    return with_plain_values(case, space, need.name)


def with_plain_values(case: Case, space: Space, name: str) -> Case:
    return case.with_array(name, pattern=space.slots[name].plain_pattern, scale=0)


def without_duplicates(case: Case, space: Space, name: str) -> Case | None:
    """With distinct indices or no empty segment, and a table made as long as that takes."""
    spec = space.slots[name].indexing
    if spec is None or (spec.min_length if isinstance(spec, Offsets) else spec.unique):
        return None
    count, room = _count_and_room(spec, case)
    if isinstance(room, Dim) and case.recipe.dims[room.name] < count:
        dim = space.dims[room.name]
        case = resized(
            case, space, dim.name, dim.sizes[min(position_of(dim, count - 1) + 1, len(dim.sizes) - 1)]
        )
    layout = case.recipe.arrays[name].layout
    return case.with_array(
        name,
        pattern="even" if isinstance(spec, Offsets) else "identity",
        layout=space.slots[name].layouts[0] if layout in STRIDE_ZERO else layout,
    )


def can_be_distinct(case: Case, space: Space, name: str) -> bool:
    """Whether the table is long enough for the indices along their last axis, or the offsets, to differ."""
    if (spec := space.slots[name].indexing) is None:
        return True
    count, room = _count_and_room(spec, case)
    return count <= size_of(room, case.recipe.dims)


def _count_and_room(spec: Indices | Offsets, case: Case) -> tuple[int, Size | int]:
    if isinstance(spec, Offsets):
        return size_of(spec.segments, case.recipe.dims), spec.total
    return (shape_of(spec.shape, case.recipe.dims) or (1,))[-1], spec.below
