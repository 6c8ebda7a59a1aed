"""`kernfuzz simulate`."""

import re
import signal
import textwrap
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from kernfuzz.backends.simulated.device import NO_THREADS, WHERE
from kernfuzz.errors import HarnessError
from kernfuzz.reports.terminal import say
from kernfuzz.simulate import configurations, program
from kernfuzz.simulate.journal import Topic
from kernfuzz.wording import counted

# Everything from the script or the module on is the program's own.
PARSING = {"allow_interspersed_args": False, "ignore_unknown_options": True}
# In the order in which they are shown: the gravest last, next to the summary.
_STYLES = {
    Topic.LIMIT: "",
    Topic.SKIPPED: "yellow",
    Topic.WARNING: "yellow",
    Topic.ENDED: "red",
    Topic.BROKEN: "red",
    Topic.FAULT: "bold red",
}


def _show(seen: program.Seen) -> None:
    entry, lines = seen.first, list[str]()
    if entry.topic is Topic.FAULT:
        say(f"{entry.kind}  {WHERE}, {counted(seen.times, 'time')}", _STYLES[entry.topic], error=True)
        lines.append(entry.text)
    else:
        cure = "; --threads runs it" if entry.text == NO_THREADS else ""
        say(f"{entry.topic}: {entry.text}{cure}", _STYLES[entry.topic], error=True)
    if entry.test and entry.topic is not Topic.LIMIT:
        others = f" and {counted(seen.tests - 1, 'other test')}" if seen.tests > 1 else ""
        lines.append(f"in {entry.test}{others}")
    if lines:
        say(textwrap.indent("\n".join(lines), "  "), error=True)


def _summary(simulation: program.Simulation, seed: int) -> str:
    if simulation.launches:
        launches = f"{simulation.launches:,} {'launch' if simulation.launches == 1 else 'launches'}"
        faults, warnings = (len(simulation.about(topic)) for topic in (Topic.FAULT, Topic.WARNING))
        found = f"{counted(faults, 'fault')}, {counted(warnings, 'warning')}"
        parts = [f"{launches} on the {WHERE}, with seed {seed}: {found}"]
    else:
        parts = ["no launch was simulated, so this is no pass of any kernel"]
    if skipped := sum(seen.tests for seen in simulation.about(Topic.SKIPPED)):
        parts.append(f"{counted(skipped, 'test')} skipped as not modelled")
    if simulation.code < 0:
        parts.append(f"the program was ended by a signal: {signal.strsignal(-simulation.code)}")
    elif simulation.code and simulation.about(Topic.ENDED):
        parts.append("the program could not run to its end here")
    elif simulation.code:
        parts.append(f"the program failed with exit code {simulation.code}")
    return "; ".join(parts)


def _not_examined(runs: Iterable[program.Simulation], why: str) -> None:
    for kernel, (left, choices) in configurations.without_results(runs).items():
        say(f"{Topic.LIMIT}: {left} of the {choices} autotune configurations of {kernel}{why}", error=True)


def _report(simulation: program.Simulation, seed: int, code: int, told: set[str]) -> int:
    for seen in simulation.about(*_STYLES):
        if seen.first.topic is not Topic.LIMIT or seen.first.text not in told:
            _show(seen)
        told.add(seen.first.text)
    style = "bold red" if code else "green" if simulation.launches else "yellow"
    say(_summary(simulation, seed), style, error=True)
    return code


def _name_configurations(number: int, simulation: program.Simulation) -> None:
    for entry in sorted(simulation.tuned, key=lambda entry: entry.identity):
        why = (
            f"it has only {entry.choices}"
            if entry.choices < number
            else "that one is pruned or cannot launch"
        )
        instead = f" instead, as {why}" if entry.stands_in else ""
        say(f"configuration {number}: {entry.kind} ran with {entry.text}{instead}", error=True)


def _with_one(run: Callable[[int], program.Simulation], number: int | None, seed: int, strict: bool) -> int:
    """With no number, the user has not chosen to leave the other configurations out."""
    simulation = run(number or 1)
    if number:
        _name_configurations(number, simulation)
    _not_examined([simulation], "; --configuration all runs each")
    incomplete = strict and not number and bool(configurations.without_results([simulation]))
    code = _report(simulation, seed, simulation.exit_code(strict=strict) or 2 * incomplete, set())
    if number and number > max(longest := configurations.longest_list([simulation]), 1) and not code:
        most = f"the most is {longest}" if longest else "none is autotuned"
        raise HarnessError(f"no kernel that was launched has {number} autotune configurations: {most}")
    return code


def _with_each(run: Callable[[int], program.Simulation], seed: int, strict: bool) -> int:
    def announced(number: int) -> program.Simulation:
        say(f"== --configuration {number}", "bold", error=True)
        return run(number)

    runs, codes, told = [], dict[int, int](), set[str]()
    for number, simulation in configurations.one_for_each(announced):
        _name_configurations(number, simulation)
        runs.append(simulation)
        codes[number] = _report(simulation, seed, simulation.exit_code(strict=strict), told)
        if simulation.interrupted and not simulation.about(Topic.FAULT):
            codes[number] = 2
    if not (planned := configurations.longest_list(runs)):
        say("no autotuned kernel was launched, so the program ran once", error=True)
        return codes[1]
    cut_short = runs[-1].interrupted
    _not_examined(runs, "" if cut_short else ", which were pruned or cannot launch")
    parts = [f"interrupted in run {len(runs)} of {planned}" if cut_short else counted(planned, "run")]
    for code, words in ((1, "failed"), (2, "incomplete")):
        if numbers := [str(number) for number in codes if codes[number] == code]:
            parts.append(f"{words} with --configuration {', '.join(numbers)}")
    code = 1 if 1 in codes.values() else max(codes.values())
    if not code:
        parts.append("none failed")
    say("; ".join(parts), "bold red" if code else "", error=True)
    return code


def simulate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="(SCRIPT | -m MODULE) [ARGUMENTS]...", help="As `python` takes them.", show_default=False
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the order in which a launch's programs run.")] = 0,
    any_order: Annotated[
        bool,
        typer.Option("--any-order", help="Plain stores to one element are no race: any of them may win."),
    ] = False,
    threads: Annotated[
        bool,
        typer.Option("--threads", help="Also run each Triton kernel thread by thread, from its PTX. Slower."),
    ] = False,
    configuration: Annotated[
        str | None,
        typer.Option(
            metavar="N|all",
            help="Which autotune configuration gives a kernel's results. all: a run for each. Default: 1.",
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Exit with 2 on a warning, a skip, an unexamined configuration, or no launch."
        ),
    ] = False,
) -> None:
    """Run a script or a pytest suite on the simulated GPU.

    Exits with 1 if the program fails, or the simulator sees a fault.
    """
    if configuration is not None and not re.fullmatch("all|[1-9][0-9]{0,8}", configuration):
        raise HarnessError(f"--configuration must be a number from 1, or all, and not {configuration!r}")

    def run(number: int) -> program.Simulation:
        return program.simulate(
            arguments or [], seed, any_order=any_order, threads=threads, configuration=number
        )

    if configuration == "all":
        raise typer.Exit(_with_each(run, seed, strict))
    raise typer.Exit(_with_one(run, int(configuration) if configuration else None, seed, strict))
