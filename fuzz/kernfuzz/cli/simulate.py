"""`kernfuzz simulate`."""

import signal
import textwrap
from typing import Annotated

import typer

from kernfuzz.backends.simulated.device import NO_THREADS, WHERE
from kernfuzz.reports.terminal import say
from kernfuzz.simulate import program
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
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit with 2 on a warning, on a skip, or if nothing was launched."),
    ] = False,
) -> None:
    """Run a script or a pytest suite on the simulated GPU.

    Exits with 1 if the program fails, or the simulator sees a fault.
    """
    simulation = program.simulate(arguments or [], seed, any_order=any_order, threads=threads)
    for seen in simulation.about(*_STYLES):
        _show(seen)
    code = simulation.exit_code(strict=strict)
    style = "bold red" if code else "green" if simulation.launches else "yellow"
    say(_summary(simulation, seed), style, error=True)
    raise typer.Exit(code)
