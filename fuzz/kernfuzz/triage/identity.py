"""Whether two shrunk failures with one symptom are one fault."""

from kernfuzz.data.needs import FIRST_CALL, Need, Trigger

# That a dim must be above this says little: most faults need a second row or column.
TRIVIAL_SIZE = 4
# Scales beyond this exponent on opposite sides fail for opposite reasons.
EXTREME_SCALE = 8


def _leads(trigger: Trigger) -> set[tuple[str, str]]:
    """Needs that shift from one shrink of a fault to the next, but seldom all at once."""
    leads = {("size", n.name) for n in trigger.of("size") if n.sizes and n.sizes.least > TRIVIAL_SIZE}
    aspects = (
        "dtype",
        "duplicates",
        "layout",
        "special",
        "option",
        "configuration",
        "trials",
        "stream",
        "history",
    )
    leads |= {(need.aspect, "") for need in trigger.of(*aspects)}
    if trigger.of("values", "scale"):
        leads.add(("values", ""))
    return leads | ({("precision", trigger.precision)} if trigger.precision else set())


def _follows_a_call(trigger: Trigger) -> bool:
    return any(need.name != FIRST_CALL for need in trigger.of("history"))


def _tails(trigger: Trigger) -> set[str]:
    """The dims that must not be a whole tile. A tile of the next power of two differs from size to size."""
    rules = ((need.name, need.sizes) for need in trigger.of("size") if need.sizes)
    return {name for name, rule in rules if rule.remainder is None or rule.powers is False}


def _thresholds(trigger: Trigger) -> set[tuple[str, int]]:
    leasts = ((need.name, need.sizes.least) for need in trigger.of("size") if need.sizes)
    return {(name, least) for name, least in leasts if least > TRIVIAL_SIZE}


def _sizes_fit(needs: list[Need], other: Trigger) -> bool:
    """Whether the other trigger's shrunk case has sizes that these needs admit."""
    least = {need.name: need.sizes.least for need in other.of("size") if need.sizes}
    return all(need.sizes is None or least.get(need.name, 1) in need.sizes for need in needs)


def _conflict(first: Trigger, second: Trigger, strict: bool) -> bool:
    """Whether `first` needs something that `second` plainly does without."""
    for need in first.of("layout", "special", "trials", "history"):
        if not any(other.name == need.name or not strict for other in second.of(need.aspect)):
            return True
    # A relation, such as a pad longer than the length, shows as exact values that differ in each shrunk case.
    exact = [need for need in first.of("size") if need.sizes and need.sizes.most is not None]
    relational = len(exact) + len(first.of("option", "configuration")) > 1
    for need in first.of("option", "configuration"):
        twins = [other for other in second.of(need.aspect) if other.name == need.name]
        if not twins or not (relational or any(value in twins[0].admitted for value in need.admitted)):
            return True
    periodic = [
        need
        for need in first.of("size")
        if need.sizes and (need.sizes.modulus > 1 or need.sizes.powers is not None)
    ]
    periodic = [need for need in periodic if need.name not in _tails(first) & _tails(second)]
    # Beside a threshold that both have, another dim's range is more likely a period too long to be probed.
    shared = _thresholds(first) & _thresholds(second) and not strict
    if not _sizes_fit(periodic if relational or shared else periodic + exact, second):
        return True
    huge = any(need.failing[0] > EXTREME_SCALE for need in first.of("scale"))
    tiny = [need.failing[0] < -EXTREME_SCALE for need in second.of("scale")]
    return huge and bool(tiny) and all(tiny)


def same_fault(old: Trigger, new: Trigger, *, strict: bool) -> bool:
    """`strict` is for a known finding, which must not hide another: it tells inputs and outputs apart too."""
    # What else stale state needs depends on the earlier call, and on where the allocator put its buffers.
    if not strict and all(_follows_a_call(trigger) for trigger in (old, new)):
        return True
    if _conflict(old, new, strict) or _conflict(new, old, strict):
        return False
    if strict and not set(new.outputs) <= set(old.outputs):
        return False
    first, second = _leads(old), _leads(new)
    # A fault that needs next to nothing shows in every case that is large enough.
    if first & second or _tails(old) & _tails(new) or (not first and _sizes_fit(old.needs, new)):
        return True
    if strict:
        return False
    if not second:
        return _sizes_fit(new.needs, old)
    # One limit on the number of elements shrinks to a long row in one case and a long column in the next.
    only_sizes = bool(first) and all(aspect == "size" for aspect, _ in first | second)
    return only_sizes and old.elements <= 2 * new.elements <= 4 * old.elements
