"""Whether two shrunk failures with one symptom are one fault."""

from kernfuzz.triage.needs import Trigger

# That a dim must be above this says little: most faults need a second row or column.
TRIVIAL_SIZE = 4
# Scales beyond this exponent on opposite sides fail for opposite reasons.
EXTREME_SCALE = 8


def _leads(trigger: Trigger) -> set[str]:
    """Needs that shift from one shrink of a fault to the next, but seldom all at once."""
    leads = {f"size {n.name}" for n in trigger.of("size") if n.sizes and n.sizes.least > TRIVIAL_SIZE}
    leads |= {
        need.aspect for need in trigger.of("dtype", "duplicates", "layout", "special", "option", "history")
    }
    if trigger.of("values", "scale"):
        leads.add("values")
    return leads | ({trigger.precision} if trigger.precision else set())


def _conflict(first: Trigger, second: Trigger, strict: bool) -> bool:
    """Whether `first` needs something that `second` plainly does without."""
    for need in first.of("layout", "special"):
        if not any(other.name == need.name or not strict for other in second.of(need.aspect)):
            return True
    for need in first.of("option"):
        if not any(
            o.name == need.name and any(v in o.failing for v in need.failing) for o in second.of("option")
        ):
            return True
    if first.of("history") and not second.of("history"):
        return True
    # Where particular values matter, a probe at another size has other values, and its outcome is noise.
    if not first.of("values", "scale", "duplicates"):
        least = {need.name: need.sizes.least for need in second.of("size") if need.sizes}
        for need in first.of("size"):
            if need.sizes and not need.sizes.is_threshold and least.get(need.name, 1) not in need.sizes:
                return True
    huge = any(need.failing[0] > EXTREME_SCALE for need in first.of("scale"))
    return (
        huge
        and all(need.failing[0] < -EXTREME_SCALE for need in second.of("scale"))
        and bool(second.of("scale"))
    )


def same_fault(old: Trigger, new: Trigger, *, strict: bool) -> bool:
    """`strict` is for a known finding, which must not hide another: it also tells inputs and outputs apart."""
    if _conflict(old, new, strict) or _conflict(new, old, strict):
        return False
    if strict and not set(new.outputs) <= set(old.outputs):
        return False
    first, second = _leads(old), _leads(new)
    if first & second or not first:  # a fault that needs nothing shows in every case
        return True
    if not second:
        return not strict
    # One limit on the number of elements shrinks to a long row in one case and a long column in the next.
    only_sizes = all(lead.startswith("size ") for lead in first | second)
    return not strict and only_sizes and old.elements <= 2 * new.elements <= 4 * old.elements
