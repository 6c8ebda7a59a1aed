"""What a run, or a saved case, has to say about autotune configurations."""

from collections.abc import Collection, Iterator

from kernfuzz.data.events import Unexamined
from kernfuzz.data.tuning import Tuned, Tuning, configurations_of, in_order, not_followed, told_apart


def _ran(tuned: Collection[Tuned], kernel: str) -> set[str]:
    """Not after trials, which may write what it leaves unwritten."""
    return {each.configuration for each in tuned if each.kernel == kernel and not each.tried}


def counts(tuned: Collection[Tuned]) -> Iterator[str]:
    """One sentence for all the kernels, if there are any."""
    every = configurations_of(tuned).items()
    if parts := [f"{len(_ran(tuned, kernel))} of {len(names)} of {kernel}" for kernel, names in every]:
        yield f"autotune configurations that ran: {', '.join(parts)}"


def never_run(tuned: Collection[Tuned]) -> Iterator[Unexamined]:
    """Of a run, which is meant to judge every configuration that Triton could choose."""
    for kernel, every in configurations_of(tuned).items():
        own, ran = [each for each in tuned if each.kernel == kernel], _ran(tuned, kernel)
        offered = {name for each in own for name in each.offered} - ran
        dropped = {name for each in own for name in each.dropped} & offered
        for missed, reason, lasting in (
            (offered - dropped, "no case was judged with", False),
            (dropped, "Triton cannot compile or launch", True),
            (set(every) - offered - ran, "pruning always removed", True),
        ):
            if missed:
                which = told_apart([n for n in every if n in missed], [n for n in every if n not in missed])
                what = f"{len(missed)} of {len(every)} autotune configurations of {kernel}"
                yield Unexamined(f"{what}: {reason} {which}", lasting)
        if any(len(each.offered) > 1 for each in own) and not any(each.tried for each in own):
            yield Unexamined(f"a first call of {kernel}: no case with the autotuner's trials was judged")


def _heirs(saved: Tuning, tuned: Collection[Tuned]) -> list[str]:
    """The kernels that have lost their saved configuration, or may be a saved kernel by another name."""
    every, missed = configurations_of(tuned), not_followed(saved, tuned)
    renamed = bool(missed.keys() - every.keys())
    return [
        kernel
        for kernel, names in every.items()
        if (saved.chosen[kernel] not in names if kernel in saved.chosen else renamed)
    ]


def stand_ins(saved: Tuning, tuned: Collection[Tuned]) -> Iterator[tuple[str, str]]:
    """Where a saved configuration is gone, its fault may live on in any other: each kernel with each."""
    for kernel in _heirs(saved, tuned):
        offered = (name for each in in_order(tuned) if each.kernel == kernel for name in each.offered)
        yield from ((kernel, name) for name in dict.fromkeys(offered))


def changes(saved: Tuning, tuned: Collection[Tuned]) -> Iterator[str]:
    """Of a saved case that passes, with its stand-ins too: why it did not run as it was saved."""
    every, heirs = configurations_of(tuned), _heirs(saved, tuned)
    for kernel, wanted in not_followed(saved, tuned).items():
        if kernel in heirs:
            yield f"the configuration {wanted} of {kernel} is gone"
        elif kernel in every:
            yield f"{kernel} now prunes or drops {wanted}"
        else:
            yield f"the autotuned kernel {kernel} is gone, or is no longer launched"
    if heirs:
        yield f"it passes with every configuration that {' or '.join(heirs)} offers it now"
