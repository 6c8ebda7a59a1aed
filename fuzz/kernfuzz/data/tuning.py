"""Autotuning as data: what a case asks of Triton's autotuner, and what then ran."""

import enum
import itertools
import re
from collections.abc import Collection, Iterable

import attrs

# Of a first call. Each costs a compilation, and what trials do to the buffers shows after one.
MAX_TRIALS = 4
# A longer list of configurations ends in a count.
SHOWN_CONFIGURATIONS = 4
# Configurations are told apart by up to this many of their settings, or else by all that vary.
MAX_TELLING_SETTINGS = 3


class Trials(enum.StrEnum):
    """When other configurations are launched first, on the same buffers."""

    NEVER = "never"  # as in a program that has met these sizes before
    FIRST_CALL = "first call"  # as in one that has not, whatever this process has met
    NEW_KEYS = "new keys"  # where the tuner's own cache lacks the key, so the process's history decides


@attrs.frozen(slots=False)
class Tuning:
    # By kernel. One that is not named here, or cannot run as named, takes the first that can launch.
    chosen: dict[str, str] = attrs.field(factory=dict)
    trials: Trials = Trials.NEVER

    def choosing(self, kernel: str, configuration: str) -> "Tuning":
        return Tuning(self.chosen | {kernel: configuration}, self.trials)


FIRST_CONFIGURATION, AS_A_PROGRAM = Tuning(), Tuning(trials=Trials.NEW_KEYS)


@attrs.frozen
class Tuned:
    """The configuration whose result a launch of an autotuned kernel gave. Each is named by its settings."""

    kernel: str
    configuration: str
    choices: int  # how many it has
    offered: tuple[str, ...] = ()  # what pruning left
    pruned: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # these did not compile or launch
    tried: tuple[str, ...] = ()  # in trials, just before


def in_order(tuned: Iterable[Tuned]) -> list[Tuned]:
    """A set's order differs between processes, and must not reach a draw or a message."""
    return sorted(tuned, key=attrs.astuple)


def configurations_of(tuned: Iterable[Tuned]) -> dict[str, list[str]]:
    """By kernel, all that it has."""
    every: dict[str, dict[str, None]] = {}
    for each in in_order(tuned):
        every.setdefault(each.kernel, {}).update(dict.fromkeys((*each.offered, *each.pruned)))
    return {kernel: list(configurations) for kernel, configurations in every.items()}


def as_it_ran(tuning: Tuning, tuned: Collection[Tuned]) -> Tuning:
    """The same choice, with every kernel named, so that it outlives a change to their lists."""
    if not tuned or tuning.trials is Trials.NEW_KEYS:  # a process that died says nothing of what it ran
        return tuning
    chosen = {}
    for kernel in configurations_of(tuned):
        ran = {each.configuration for each in tuned if each.kernel == kernel}
        if tuning.chosen.get(kernel) in ran:
            chosen[kernel] = tuning.chosen[kernel]
        elif len(ran) == 1:  # where pruning gave its launches different ones, naming one would change another
            chosen[kernel] = ran.pop()
    return Tuning(chosen, tuning.trials)


def not_followed(tuning: Tuning, tuned: Collection[Tuned]) -> dict[str, str]:
    """The part of a choice that did not run."""
    ran = {(each.kernel, each.configuration) for each in tuned}
    return {kernel: wanted for kernel, wanted in tuning.chosen.items() if (kernel, wanted) not in ran}


def _settings(configuration: str) -> dict[str, str]:
    return {setting.partition("=")[0]: setting for setting in re.split(r", (?=\w+=)", configuration)}


def told_apart(these: Collection[str], others: Collection[str]) -> str:
    """Some configurations in words, by the fewest settings that tell them from the others."""
    ours, theirs = [_settings(each) for each in these], [_settings(each) for each in others]
    names = dict.fromkeys(name for each in (*ours, *theirs) for name in each)
    varied = tuple(name for name in names if len({each.get(name) for each in (*ours, *theirs)}) > 1)

    def reduced(group: list[dict[str, str]], kept: Iterable[str]) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(each.get(name, f"no {name}") for name in kept) for each in group))

    counts = range(1, MAX_TELLING_SETTINGS + 1 if theirs else 0)
    subsets = (kept for count in counts for kept in itertools.combinations(varied, count))
    telling = (kept for kept in subsets if set(reduced(ours, kept)).isdisjoint(reduced(theirs, kept)))
    shown = [
        f"({', '.join(settings)})" if len(settings) > 1 else settings[0]
        for settings in reduced(ours, next(telling, varied or tuple(names)))
    ]
    if len(shown) > SHOWN_CONFIGURATIONS:
        shown[SHOWN_CONFIGURATIONS - 1 :] = [f"{len(shown) - SHOWN_CONFIGURATIONS + 1} more"]
    return " or ".join(shown)
