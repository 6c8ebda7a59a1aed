"""`kernfuzz lower`."""

import collections
import json as json_format
import re
from collections.abc import Sequence
from typing import Annotated

import attrs
import typer

from kernfuzz import config
from kernfuzz.backends.offline.result import PLATFORMS, Lowered, growth
from kernfuzz.cli import flags
from kernfuzz.declare.arguments import unknown
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.lowering.attempt import default_platform, lower_target
from kernfuzz.lowering.report import Entry, Slope, as_json, body, headline
from kernfuzz.reports.terminal import complain, say
from kernfuzz.workers.worker import Worker
from kernfuzz_oracles import FLOAT_DTYPES

# A kernel that Triton has wrapped for its interpreter cannot be compiled.
ENVIRONMENT = {"TRITON_INTERPRET": "0"}
_STYLES = {"passed": "green", "failed": "bold red", "inconclusive": "yellow", "skipped": "dim"}


def _dims(texts: Sequence[str]) -> dict[str, int]:
    pairs = [
        re.fullmatch(r"([^=]+)=([0-9]{1,18})", pair.strip()) for text in texts for pair in text.split(",")
    ]
    if not all(pairs):
        raise HarnessError(f"--dims takes sizes such as rows=64,cols=128, not {','.join(texts)!r}")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def _slope(text: str, per: int) -> Slope:
    parts = re.fullmatch(r"([^=]+)=([0-9]{1,18}),([0-9]{1,18})", text)
    if parts is None or int(parts[2]) == int(parts[3]):
        raise HarnessError(f"--slope takes a dim and two different sizes, such as rows=64,128, not {text!r}")
    return Slope(parts[1], (int(parts[2]), int(parts[3])), per)


def _entry(
    worker: Worker,
    profile: Profile,
    platform: str,
    dims: dict[str, int],
    dtype: str | None,
    slope: Slope | None,
) -> Entry:
    def lowered_at(sizes: dict[str, int]) -> Lowered:
        try:
            return worker.request(lower_target, profile, platform, sizes, dtype)
        except HarnessError as error:  # a compiler may crash or hang
            return Lowered(problem=str(error))

    dims = {name: size for name, size in dims.items() if name in profile.space.dims}
    if slope is None or slope.dim not in profile.space.dims:
        return Entry(profile.name, platform, lowered_at(dims))
    first = lowered_at(dims | {slope.dim: slope.sizes[0]})
    if not first.lowers:
        return Entry(profile.name, platform, first)
    second = lowered_at(first.dims | {slope.dim: slope.sizes[1]})
    if not second.lowers:
        return Entry(profile.name, platform, second)
    if first.note:  # nothing was counted
        return Entry(profile.name, platform, first)
    return Entry(
        profile.name,
        platform,
        first,
        slope,
        growth(first, second, slope.sizes[1] - slope.sizes[0], slope.per),
    )


def lower(
    targets: flags.Targets = None,
    platforms: Annotated[
        list[str] | None,
        typer.Option(
            "--for",
            metavar="PLATFORM",
            help="tpu, or a GPU such as sm_90. Default: whichever of these suits.",
        ),
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N,...", help="Default: those of the target's first example."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the target's first.")] = None,
    listing: Annotated[bool, typer.Option("--listing", help="Print the Mosaic or the SASS.")] = False,
    slope: Annotated[
        str | None, typer.Option(metavar="NAME=A,B", help="How the counts grow between two sizes of a dim.")
    ] = None,
    per: Annotated[
        int, typer.Option(metavar="N", min=1, help="The slope's step: 8 rows are one TPU tile.")
    ] = 1,
    timeout: flags.Timeout = None,
    json: flags.JsonFile = None,
) -> None:
    """Lower kernels for a TPU, or compile them for a GPU, with no accelerator."""
    for platform in set(platforms or ()) - set(PLATFORMS):
        raise HarnessError(f"--for has an {unknown('platform', platform, PLATFORMS)}")
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise HarnessError(f"--dtype has an {unknown('dtype', dtype, FLOAT_DTYPES)}")
    sizes, along = _dims(dims or ()), None if slope is None else _slope(slope, per)
    settings = flags.needing_targets(config.resolve(targets=targets, timeout=timeout)).worker_settings()
    settings = attrs.evolve(settings, device="cpu", environment=settings.environment | ENVIRONMENT)
    flags.require_writable(json)
    entries = []
    with flags.stopping_on_signals() as stopping, Worker(settings, stopping) as worker:
        catalog = worker.catalog()
        profiles = [catalog.profiles[name] for name in catalog.selected if name in catalog.profiles]
        problems = catalog.problems + [
            f"{n}: {catalog.broken[n]}" for n in catalog.selected if n in catalog.broken
        ]
        known = list(dict.fromkeys(name for profile in profiles for name in profile.space.dims))
        for name in (*sizes, *([along.dim] if along else [])):
            if profiles and name not in known:
                raise HarnessError(unknown("dim", name, known))
        for profile in profiles:
            for platform in dict.fromkeys(platforms or [default_platform(profile.backend)]):
                entries.append(entry := _entry(worker, profile, platform, sizes, dtype, along))
                say(headline(entry), _STYLES[entry.lowered.status])
                if details := body(entry, listing=listing):
                    say(details)
    statuses = collections.Counter(entry.lowered.status for entry in entries)
    if entries:
        say(", ".join(f"{statuses[status]} {status}" for status in _STYLES if statuses[status]), "bold")
    if not problems and statuses.keys() <= {"skipped"}:
        problems.append("no target was lowered")
    for problem in problems:
        complain(problem)
    if json:
        document = {"format": 1, "targets": [as_json(entry) for entry in entries], "problems": problems}
        flags.write_report(json, json_format.dumps(document, indent=2) + "\n")
    raise typer.Exit(2 if problems or statuses["inconclusive"] else 1 if statuses["failed"] else 0)
