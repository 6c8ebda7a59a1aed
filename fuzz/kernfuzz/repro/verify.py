"""Finding a script that fails when it is run as its reader will: where kernfuzz cannot be imported."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from kernfuzz.backends.interpreters import triton_interpreter
from kernfuzz.campaign.configurations import stand_ins
from kernfuzz.data.finding import Finding
from kernfuzz.data.rates import CONFIDENCE
from kernfuzz.data.recipe import DENSE, Call, Case
from kernfuzz.data.tuning import as_it_ran
from kernfuzz.data.verdict import (
    CRASH,
    EXHAUSTS_MEMORY,
    GRADIENTS,
    HANG,
    VALUES,
    Failure,
    Kind,
    Outcome,
    Verdict,
)
from kernfuzz.errors import HarnessError
from kernfuzz.repro.modules import PACKAGES
from kernfuzz.repro.script import Draft, Order, draft, observed_outputs, simulator_terms
from kernfuzz.simulator.strays import OVERRUN, STRAY_LOAD, WRAP
from kernfuzz.triage.rerun import rerun
from kernfuzz.wording import counted
from kernfuzz.workers.worker import POLL_SECONDS, Interrupted, Worker

# Beyond the kernel's own timeout, for imports, compilation and repeats.
SPARE_SECONDS = 300.0
SHOWN_LINES = 3
# It runs one program at a time, so one that waits for another never ends. A first call gets ten times this.
INTERPRETER_TIMEOUT = 3.0
# That a flaky failure shows, in the worker and in the script. A reader who sees it pass once gives up.
SCRIPT_CONFIDENCE = 1 - 1e-6


def run_to_end(
    command: Sequence[str], environment: Mapping[str, str], seconds: float, stopping: threading.Event
) -> tuple[int | None, str]:
    """The exit code, or None after `seconds`; and the output. Nothing that the command started is left."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            env=os.environ | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while (code := process.poll()) is None and time.monotonic() < deadline:
                if stopping.wait(POLL_SECONDS / 4):
                    raise Interrupted
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return code, output.read().decode(errors="replace")


def _run_alone(candidate: Draft, order: Order, stopping: threading.Event) -> tuple[int | None, str]:
    with tempfile.TemporaryDirectory() as scratch:
        for package in () if candidate.command else PACKAGES:
            Path(scratch, f"{package}.py").write_text(
                f"raise ModuleNotFoundError('{package} is not installed')"
            )
        script = Path(scratch, "kernfuzz_repro.py")
        script.write_text(candidate.text, encoding="utf-8")
        path = os.pathsep.join(filter(None, [scratch, str(order.folder), os.environ.get("PYTHONPATH")]))
        python = [sys.executable, "-B", *(("-m", *candidate.command) if candidate.command else ())]
        command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *python, str(script)]
        return run_to_end(command, {"PYTHONPATH": path}, order.timeout + SPARE_SECONDS, stopping)


def _fails_alike(candidate: Draft, symptom: str, code: int | None, output: str) -> bool:
    if not code:
        return False
    if symptom == WRAP and not candidate.command:
        return code == -signal.SIGSEGV
    if symptom == HANG:
        return "Timeout (" in output
    if symptom == CRASH:  # by a signal, by a call of exit, or by spoiling the device's context
        return "FAILED (" not in output and (
            "Traceback (" not in output or code < 0 or "CUDA error" in output
        )
    # A script's tensors have no gaps that the simulator knows of, so an access there shows in the values.
    wrong = f"FAILED ({VALUES})" in output or f"FAILED ({GRADIENTS})" in output
    if candidate.command and symptom in (OVERRUN, STRAY_LOAD) and wrong:
        return True
    if candidate.sign:
        # A slice may lack something that the kernel needs, and then be wrong for that reason.
        return (
            candidate.sign if candidate.whole_modules else candidate.exact_sign or candidate.sign
        ) in output
    words = " ".join(re.findall(r"\b[A-Za-z_]\w*\b", output.rpartition("Traceback (")[2]))
    if symptom == EXHAUSTS_MEMORY:  # each framework has words of its own for that
        return "memory" in words.lower()
    return re.search(r"\b.*?\b".join(symptom.split()), words) is not None


def _repeats(finding: Finding) -> int:
    """As many as reach SCRIPT_CONFIDENCE, where the finding's own reach that of replay."""
    factor = math.log1p(-SCRIPT_CONFIDENCE) / math.log1p(-CONFIDENCE)
    return round(factor * finding.repeats) if finding.repeats > 1 else 1


def _with_victim(finding: Finding, case: Case) -> Finding:
    return attrs.evolve(finding, calls=(*finding.calls[:-1], Call(finding.victim.target, case)))


def _as_it_failed(finding: Finding, verdict: Verdict) -> Finding:
    """A case of an early release names no configuration. A vast case may have failed as its dense twin."""
    case = finding.victim.case
    case = case.with_recipe(tuning=as_it_ran(case.recipe.tuning, verdict.tuned))
    if case.recipe.vast and not (verdict.vast or verdict.shows(CRASH)):
        case = case.with_array(case.recipe.vast, layout=DENSE)
    return _with_victim(finding, case)


def _rerun(worker: Worker, finding: Finding) -> tuple[Finding, list[Verdict]]:
    """Where its configuration is gone, with the first of the others that fails, as in a replay."""
    verdicts, case = rerun(worker, finding), finding.victim.case
    if verdicts[-1].outcome is Outcome.PASSED:
        for kernel, name in stand_ins(case.recipe.tuning, verdicts[0].tuned):
            other = _with_victim(finding, case.with_recipe(tuning=case.recipe.tuning.choosing(kernel, name)))
            if (theirs := rerun(worker, other))[-1].failure:
                lines = [*other.explanation.lines, f"that configuration is gone; it now fails with {name}"]
                return attrs.evolve(other, explanation=attrs.evolve(other.explanation, lines=lines)), theirs
    return finding, verdicts


def _order(worker: Worker, finding: Finding, folder: Path) -> Order:
    finding, verdicts = _rerun(worker, finding)
    verdict, failure = verdicts[-1], verdicts[-1].failure
    if verdict.outcome is Outcome.PASSED:
        raise HarnessError(
            f"it passes here, in {counted(len(verdicts), 'run')}; it was found on {finding.where}"
        )
    if failure is None:
        raise HarnessError(f"it cannot run here: {verdict.reason or verdict.outcome}")
    if failure.symptom != finding.symptom:
        raise HarnessError(f"it now fails differently, as {failure.kind}: {failure.message}")
    seen = worker.request(observed_outputs, finding.victim)
    sees_gpu, any_order = worker.request(simulator_terms, finding.victim)
    where, timeout = verdict.where or finding.where, worker.settings.timeout
    return Order(_as_it_failed(finding, verdict), failure, seen, where, timeout, folder, sees_gpu, any_order)


def _interpreted(worker: Worker, order: Order, stopping: threading.Event) -> Draft:
    """A worker knows the interpreter's own defects, for which a script would fail even after the fix."""
    settings = attrs.evolve(
        worker.settings,
        device="cpu",
        timeout=min(worker.settings.timeout, INTERPRETER_TIMEOUT),
        environment=worker.settings.environment | {triton_interpreter.VARIABLE: "1"},
    )
    with Worker(settings, stopping) as other:
        if not {call.target for call in order.finding.calls} <= other.catalog().profiles.keys():
            raise HarnessError("it loads only where there is a CUDA device")
        if order.failure.symptom == WRAP:  # it runs only the dense twin
            if (twin := rerun(other, order.finding)[-1]).outcome is not Outcome.PASSED:
                raise HarnessError("the interpreter cannot run it")
            again = attrs.evolve(order, where=twin.where, sees_gpu=False)
        else:
            again = _order(other, order.finding, order.folder)
        if order.failure.kind is Kind.EXCEPTION and again.failure.message != order.failure.message:
            raise HarnessError("the interpreter raises something else")
        return _failing(other, again, stopping)


def _interpreter_may_show(failure: Failure) -> bool:
    """Of the simulator's own reports, only two. It is so much slower that its timeout would mean nothing."""
    return failure.symptom in (OVERRUN, WRAP) if failure.place else failure.symptom != HANG


def failing_script(worker: Worker, finding: Finding, folder: Path, stopping: threading.Event) -> Draft:
    """The plainest script that fails as the finding does. Raises HarnessError if none does."""
    order = _order(worker, attrs.evolve(finding, repeats=_repeats(finding)), folder)
    if order.command and _interpreter_may_show(order.failure):  # then it needs neither a GPU nor kernfuzz
        with contextlib.suppress(HarnessError):
            return _interpreted(worker, order, stopping)
    return _failing(worker, order, stopping)


def _failing(worker: Worker, order: Order, stopping: threading.Event) -> Draft:
    ends: list[tuple[int | None, str]] = []
    for whole_modules, careful in itertools.product((False, True), repeat=2):
        worker.restart()  # a kernel's state is copied as it is before any call
        candidate = worker.request(draft, order, whole_modules, careful)
        worker.restart()  # the script needs the device's memory
        if candidate is not None:
            ends.append(_run_alone(candidate, order, stopping))
            if _fails_alike(candidate, order.finding.symptom, *ends[-1]):
                return candidate
    if any(code == 0 for code, _ in ends):
        if order.failure.place and order.failure.symptom in (OVERRUN, STRAY_LOAD):
            raise HarnessError("the access stays in the tensor's storage, and changes no result in a script")
        raise HarnessError(
            "the same calls pass in a plain process, so the failure needs something of kernfuzz's workers, "
            "such as their allocator settings or a side stream"
        )
    code, output = ends[-1]
    tail = "".join(f"\n  | {line[:300]}" for line in output.strip().splitlines()[-SHOWN_LINES:])
    how = "as a script" if order.command else "without kernfuzz"
    raise HarnessError(f"{how} it {'does not end' if code is None else 'fails in another way'}{tail}")
