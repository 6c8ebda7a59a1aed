"""The event stream on a terminal, with a live status line; or in a log, as plain lines."""

import time
from collections.abc import Iterable

from rich.console import Console
from rich.status import Status
from rich.text import Text

from kernfuzz.data import events
from kernfuzz.data.finding import Finding
from kernfuzz.errors import short_path
from kernfuzz.reports import text

LOG_INTERVAL_SECONDS = 30.0
STATUS_INTERVAL_SECONDS = 0.1
_STYLES = dict.fromkeys(("passed", "fixed", "right"), "green")
_STYLES |= dict.fromkeys(("failed", "error", "wrong", "broken"), "bold red")


def say(line: str, style: str = "", *, error: bool = False) -> None:
    Console(stderr=error, soft_wrap=True).print(Text(text.printable(line), style))


def complain(message: str) -> None:
    say(f"error: {message}", "red", error=True)


def show_finding(finding: Finding, flags: str = "", more: Iterable[str] = ()) -> None:
    say(text.headline(finding), "bold red" if finding.known is None else "yellow")
    say("\n".join(f"  {line}" for line in (*text.finding_body(finding, flags), *more)))


class Terminal:
    def __init__(self, flags: str = "") -> None:
        self._console, self._flags = Console(soft_wrap=True), flags
        self._status: Status | None = None
        self._start = self._shown = time.monotonic()
        self._cases: dict[str, int] = {}
        self._findings = self._width = 0
        self._shrinking: set[str] = set()  # the targets with a failure that is not yet shown as a finding
        self._limit, self._candidates, self._ended = "", 0, set[str]()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Started():
                self._begin(event)
            case events.Progress():
                self._cases[event.target] = event.cases
                self._progress(event.target)
            case events.Examining():
                self._shrinking.add(event.target)
                saved = "saved" if event.saved else "NOT saved"
                line = f"{event.target}: {event.kind} at case {event.case:,}, {saved}; shrinking it"
                self._status.update(Text(text.printable(line))) if self._status else self._print(line)
            case events.Found() if event.sighting.finding.known is None:
                self._findings += 1
                self._shrinking.discard(event.sighting.finding.target)
                self._found(event.sighting)
            case events.TargetResult() if event.sweep:
                self._sweep(event, event.sweep)
            case events.TargetResult():
                self._ended.add(event.name)
                self._shrinking.discard(event.name)
                status = event.verdict or event.status
                self._row(event.name, status, text.result_line(event), text.result_details(event))
                if event.error:
                    complain(f"{event.name}: {event.error}")
            case events.Replayed():
                self._replayed(event)
            case events.Notice():
                self._print(event.message)
            case events.Problem():
                complain(event.message)
            case events.Summary():
                self._end(event)

    def close(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def _print(self, line: str, style: str = "") -> None:
        self._console.print(Text(text.printable(line), style))

    def _begin(self, event: events.Started) -> None:
        self._width = max(map(len, event.targets), default=0)
        self._limit = "" if event.seconds is None else f" of {text.duration(event.seconds)}"
        if event.candidates:
            self._candidates = len(event.targets)
            self._print(f"checking {text.counted(len(event.targets), 'candidate')} with seed {event.seed}")
        elif event.seed is not None:
            self._print(f"fuzzing {text.counted(len(event.targets), 'target')} with seed {event.seed}")
        if self._console.is_terminal:
            self._status = self._console.status("starting")
            self._status.start()

    def _end(self, summary: events.Summary) -> None:
        self.close()
        cases = summary.replayed or []
        gaps = dict.fromkeys(gap for case in cases for gap in case.unexamined if gap.lasting)
        for line in (*summary.notes, *text.unexamined_lines(list(gaps))):
            self._print(line)
        for line in text.unguarded_lines(cases, self._flags):
            self._print(line, "bold yellow")
        if summary.targets or not summary.problems:
            self._print(text.summary_line(summary), "bold")
        skipped = [target.name for target in summary.targets if target.status == events.SKIPPED]
        if summary.strict and skipped and not summary.problems:
            complain(f"--strict is set, and {', '.join(dict.fromkeys(skipped))} could not run")
        warned = dict.fromkeys(case.target for case in cases if case.warnings)
        if summary.strict and warned:
            complain(f"--strict is set, and there is a warning in {', '.join(warned)}")

    def _sweep(self, result: events.TargetResult, sweep: events.SweepReport) -> None:
        headline = f"{result.name}  {sweep.name}  {result.status}  {sweep.line}"
        self._print(headline.rstrip(), _STYLES.get(result.status, "yellow"))
        known = [f"known {each.finding.id}: {each.finding.known}" for each in result.known]
        for line in (*sweep.table, *known, *text.remarks(result)):
            self._print(f"  {line}")
        if result.error:
            complain(f"{result.name}, sweep {sweep.name}: {result.error}")

    def _progress(self, target: str) -> None:
        now = time.monotonic()
        if now - self._shown < (STATUS_INTERVAL_SECONDS if self._status else LOG_INTERVAL_SECONDS):
            return
        self._shown, total, elapsed = now, sum(self._cases.values()), now - self._start
        rate = total / elapsed
        done = f"{len(self._ended)} of {self._candidates} judged, " if self._candidates else ""
        failing = f", {text.counted(len(self._shrinking), 'failure')} to shrink" if self._shrinking else ""
        line = (
            f"{text.duration(elapsed)}{self._limit}: {done}{text.counted(total, 'case')} "
            f"({rate:{',.0f' if rate >= 1 else '.1g'}} a second), "
            f"{text.counted(self._findings, 'finding')}{failing}; now {target}"
        )
        self._status.update(Text(text.printable(line))) if self._status else self._print(line)

    def _found(self, sighting: events.Sighting) -> None:
        saved = f"saved in {short_path(sighting.folder)}" if sighting.folder else "NOT saved"
        lines = [
            *text.finding_body(sighting.finding, self._flags),
            f"found at case {sighting.found_at:,}, {saved}",
        ]
        self._print(f"\n{text.headline(sighting.finding)}", "bold red")
        self._print("".join(f"  {line}\n" for line in lines))

    def _row(self, name: str, status: str, line: str, details: Iterable[str] = ()) -> None:
        label = Text(f"{status:<7}", _STYLES.get(status, "yellow"))
        self._console.print(
            Text.assemble(
                text.printable(f"{name:<{self._width}}  "), label, text.printable(f"  {line}".rstrip())
            )
        )
        for detail in details:
            self._print(f"    {detail}", "dim")

    def _replayed(self, case: events.Replayed) -> None:
        if case.status == "error":
            self._row(case.target, case.status, case.id)
            complain(case.detail)
        else:
            failing = case.finding if case.status == events.FAILED else None
            first, *details = text.replayed_line(case).splitlines()
            details += [text.inputs_line(failing)] if failing else []
            self._row(case.target, case.status, first, [*details, *text.warning_lines(case.warnings)])
