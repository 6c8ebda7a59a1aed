"""The flags that several commands share, and what every command does around its work."""

import contextlib
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import attrs
import typer

from kernfuzz.corpus.store import write_whole
from kernfuzz.data.events import Summary
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options
from kernfuzz.reports.terminal import Terminal

# In `--json kernels.py`, the flag was taken for a switch.
SOURCES = (".py", ".cu", ".cuh", ".cpp", ".h", ".toml")

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        help="Files, folders, modules, file.py::name, or patterns over installed targets. "
        "Default: targets in [tool.kernfuzz].",
        show_default=False,
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="D",
        help="cpu, cuda, cuda:1, npu, mps, xpu, tpu, or sim for a simulated CUDA device. "
        "Default: an accelerator if there is one.",
    ),
]
CorpusFolder = Annotated[Path | None, typer.Option("--corpus", metavar="DIR", help="Default: corpus.")]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write a summary as JSON.")]
Timeout = Annotated[str | None, typer.Option(metavar="TIME", help="For each kernel call. Default: 60s.")]
MemoryLimit = Annotated[str | None, typer.Option(metavar="SIZE", help="For each worker. Default: 8G.")]
Strict = Annotated[
    bool | None,
    typer.Option(
        "--strict/--no-strict",
        help="Exit with 2 if anything is unexamined, skipped or only a warning.",
        show_default=False,
    ),
]
JunitFile = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Default: a new one, which is printed.")]
Workers = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Here, or on each Dask worker. Default: one for each device in --device cuda:0,cuda:1.",
    ),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]
CaseId = Annotated[str, typer.Argument(metavar="ID", help="A saved case's id, or its start.")]


def needing_targets(options: Options) -> Options:
    if not options.specs:
        raise HarnessError(
            "no TARGETS: name a file, folder, module or pattern (`kernfuzz list` shows the installed ones), "
            "or set targets in [tool.kernfuzz]"
        )
    return options


def with_installed(options: Options) -> Options:
    return options if options.specs else attrs.evolve(options, specs=("*",))


def repeated_flags(corpus: Path | None, device: str | None) -> str:
    """What a printed command must repeat to mean the same."""
    flags = {"--corpus": corpus, "--device": device and device.split(",")[0]}
    return "".join(f" {flag} {shlex.quote(str(value))}" for flag, value in flags.items() if value)


def require_writable(*paths: Path | None, script: bool = False) -> None:
    """Before the work, so that hours of it do not end in a typo."""
    for path in filter(None, paths):
        if path.suffix in SOURCES and path.is_file() and not script:
            raise HarnessError(
                f"{path} is a source file, and is left as it is: the flag before it takes a file to write"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise HarnessError(f"cannot write {path}: {error.strerror}") from error
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise HarnessError(
                f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not writable'}"
            )


def write_report(path: Path, content: str) -> None:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_text(content, encoding="utf-8", errors="replace")
        else:
            write_whole(path.resolve(), content.encode(errors="replace"))
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from error


def conclude(work: Callable[[], Summary], *reports: tuple[Path | None, Callable[[Summary], str]]) -> NoReturn:
    """Do a command's work and write its reports. If it cannot start they say so: old ones may be green."""

    def write(summary: Summary) -> None:
        for path, render in reports:
            if path:
                write_report(path, render(summary))

    require_writable(*(path for path, _ in reports))
    try:
        summary = work()
    except HarnessError as error:
        write(Summary(targets=[], problems=[str(error)]))
        raise
    write(summary)
    raise typer.Exit(summary.exit_code)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets the event; a second one ends the process at once."""
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        if stopping.is_set():
            os._exit(128 + number)
        stopping.set()

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stopping
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def at_the_terminal(corpus: Path | None, device: str | None) -> Iterator[tuple[Terminal, threading.Event]]:
    """Where a command's events go, and what stops it. The flags are for the commands that it prints."""
    with (
        stopping_on_signals() as stopping,
        contextlib.closing(Terminal(repeated_flags(corpus, device))) as terminal,
    ):
        yield terminal, stopping
