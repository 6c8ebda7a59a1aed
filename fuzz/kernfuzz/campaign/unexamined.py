"""What a pass says nothing about. Each function finds one sort of gap."""

import collections
from collections.abc import Iterable, Iterator

from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.campaign.configurations import never_run
from kernfuzz.campaign.reach import LEAST_JUDGED
from kernfuzz.campaign.tally import SEVERAL, Tally
from kernfuzz.data.events import Unexamined
from kernfuzz.data.tuning import Tuned
from kernfuzz.data.verdict import Outcome
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.classes import Coverage
from kernfuzz.generate.sizes import raised
from kernfuzz.generate.vast import declared_elements
from kernfuzz.patterns.layouts import OFFSET_LIMIT
from kernfuzz.wording import counted

LOSSES = (Outcome.OUT_OF_MEMORY, Outcome.TOO_SLOW, Outcome.NOT_RUN)


def of_dtypes(tally: Tally, dtypes: Iterable[str]) -> Iterator[Unexamined]:
    for dtype in dtypes:
        if dtype not in tally.reach.dtypes:
            yield Unexamined(f"{dtype}: it is declared, but no case of it was judged")


def _options(tally: Tally) -> Iterator[Unexamined]:
    for name, values in tally.reach.space.choices.items():
        if missed := [repr(value) for value in values if (name, repr(value)) not in tally.reach.options]:
            yield Unexamined(f"{name} = {' or '.join(missed)}: no case with it was judged")


def _sizes(tally: Tally) -> Iterator[Unexamined]:
    reach, space = tally.reach, tally.reach.space
    later_axes = {axis.name for shape in space.shapes for axis in shape.axes[1:]}
    for name, (least, most) in list(reach.sizes.items()):
        dim, top = space.dims[name], raised(space, space.smallest, name)[name]
        # Below a cap, every long run is sure to meet only the powers of two.
        goal = dim.hi if top == dim.hi else dim.sizes[position_of(dim, 2 ** max(top.bit_length() - 1, 0))]
        sure = name not in later_axes and space.possible(space.smallest | {name: goal})
        if most < max(goal if sure else 0, min(reach.drawn[name], dim.hi)):
            yield Unexamined(
                f"{name} above {most}: it is declared up to {dim.hi}, but no such case was judged"
            )
        elif most < dim.hi and top < dim.hi:
            yield Unexamined(f"{name} above {most}: the cap on a case's elements ends it at {top}", True)
        if least > space.smallest[name] and name not in later_axes:
            what = f"{name} = {dim.lo}" if position_of(dim, least) == 1 else f"{name} below {least}"
            yield Unexamined(f"{what}: it is declared from {dim.lo}, but no such case was judged")


def _offsets(tally: Tally) -> Iterator[Unexamined]:
    """Not every kernel takes the strides that this needs, so no longer run is sure to examine it."""
    space = tally.reach.space
    on_a_gpu = any(place.startswith("cuda") for place in tally.where)
    cause = "only the simulated GPU runs it that large" if on_a_gpu else "no launch with it vast was judged"
    for name in space.slots if on_a_gpu or SIMULATED in tally.where else ():
        if (count := declared_elements(space, name)) > OFFSET_LIMIT and name not in tally.reach.vast:
            reason = f"it is declared with up to {count:,} elements, but {cause}"
            yield Unexamined(f"offsets past 2^31 in {name}: {reason}", True)


def _outputs(tally: Tally) -> Iterator[Unexamined]:
    blind = tally.reach.blind_outputs()
    for name, shares in tally.reach.shares().items():
        if low := {dtype: share for dtype, share in shares.items() if share < LEAST_JUDGED}:
            what = name if name in blind else f"{name} in {' and '.join(low)}"
            share = f"{max(low.values()):.0%} of its elements were" if any(low.values()) else "no element was"
            yield Unexamined(f"{what}: {share} judged on plain inputs")
    for name, (axis, stretch) in tally.reach.blind_stretches().items():
        if name not in blind:
            place = ", ".join([*[":"] * axis, f"{stretch.start}:{stretch.stop}"])
            yield Unexamined(f"{name}[{place}]: no element there was ever judged")


def _left_out(tally: Tally) -> Iterator[Unexamined]:
    if tally.lost:
        reasons = "; ".join(map(str, tally.reasons(*LOSSES)))
        yield Unexamined(f"{counted(tally.lost, 'case')} lost to time or memory: {reasons}")
    if tally.avoided:
        yield Unexamined(f"{counted(tally.avoided, 'case')} not run: they would repeat a crash or hang", True)
    if tally.skipped:
        reasons = "; ".join(each.reason for each in tally.reasons(Outcome.SKIPPED))
        yield Unexamined(f"{counted(tally.skipped, 'skipped case')}: {reasons}")
    if tally.refused:
        layouts = ("several strided inputs at once" if each == SEVERAL else each for each in tally.refused)
        yield Unexamined(f"refused layouts: the kernel raises on {', '.join(layouts)}", True)


def of_the_device(limits: Iterable[str], tuned: Iterable[Tuned]) -> Iterator[Unexamined]:
    yield from (Unexamined(limit, True) for limit in sorted(limits))
    ran = {(each.kernel, each.choices, each.configuration) for each in tuned}
    for (kernel, choices), count in sorted(collections.Counter(each[:2] for each in ran).items()):
        if count < choices:
            what = f"{choices - count} of {choices} autotune configurations of {kernel}"
            yield Unexamined(f"{what}: a sweep or a saved case runs only one", True)


def of_the_calls(tally: Tally) -> list[Unexamined]:
    """The gaps of any list of cases, whoever chose them."""
    return [*_outputs(tally), *_left_out(tally), *of_the_device(tally.reach.limits, ())]


def of_the_space(tally: Tally, coverage: Coverage) -> list[Unexamined]:
    """The gaps of a run, which is meant to reach all that the target declares."""
    gaps = [*of_dtypes(tally, tally.reach.space.dtypes), *_options(tally), *_sizes(tally)]
    gaps += [*_offsets(tally), *never_run(tally.reach.tuned)]
    if (missed := len(coverage.missed())) > len(coverage.met):
        what = f"{missed} of {missed + len(coverage.met)} classes of size, value and layout"
        gaps.append(Unexamined(f"{what}: too few cases ran to meet them"))
    return gaps
