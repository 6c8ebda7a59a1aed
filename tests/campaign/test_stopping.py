"""Signals, kills, a full disk and a shared corpus lose nothing."""

import errno
import itertools
import json
import os
import random
import re
import signal
import time

import pytest

from kernfuzz import config
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Examining, Notice
from kernfuzz.state.folder import StateFolder
from kernfuzz.triage.experiments import Experiments, OutOfTime

# Its first failure is saved. While `hold` exists, the calls that would shrink it never return.
STUCK = """
@kf.target(double, backend="numpy", max_elements=2**14)
def stuck(x):
    while os.path.exists("hold") and list(pathlib.Path("corpus").glob("stuck/*")):
        log("held")
        time.sleep(0.1)
    return bad(x)
"""


@pytest.fixture
def shrinking(kernfuzz, declare, start, logged):
    (kernfuzz.path / "hold").touch()
    run = start(f"{declare(STUCK)}::stuck", "--time", "1h", "--timeout", "1h", "--max-findings", 1)
    run.until(lambda: logged("held"))
    return run


def saved(kernfuzz):
    corpus = Corpus(kernfuzz.path / "corpus")
    return [corpus.load(folder) for folder in corpus.folders()]


def test_ctrl_c_ends_with_a_summary(declare, start, logged):
    run = start(f"{declare()}::good", "--time", "1h")
    run.until(lambda: len(logged()) > 200)
    run.process.send_signal(signal.SIGINT)
    code, summary = run.finish()
    assert (code, summary["interrupted"]) == (0, True)
    assert summary["targets"][0]["cases"] > 50
    assert "1 passed" in run.output and "--resume" in run.output
    assert not run.processes()


def test_sigterm_to_every_process_of_a_job_is_no_crash(declare, start, logged):
    run = start(f"{declare()}::good", "--time", "1h")
    run.until(lambda: len(logged()) > 200)
    for process in run.processes():
        process.terminate()
    code, summary = run.finish()
    assert (code, summary["errors"], summary["targets"][0]["findings"]) == (0, [], []), run.output


def test_a_signal_during_an_import_ends_the_run(declare, start, logged):
    run = start(declare("log('importing'); time.sleep(3600)"))
    run.until(lambda: logged("importing"))
    run.process.terminate()
    code, summary = run.finish()
    assert (code, summary["errors"]) == (2, ["stopped before any target ran"])
    assert not run.processes()


def test_a_signal_during_shrinking_reports_the_case_as_it_is(kernfuzz, shrinking):
    shrinking.process.terminate()
    code, summary = shrinking.finish()
    assert code == 1
    assert [f["id"] for f in summary["targets"][0]["findings"]] == [f.id for f in saved(kernfuzz)]


def test_a_kill_during_shrinking_keeps_the_case_and_resuming_shrinks_it(kernfuzz, shrinking, until):
    shrinking.process.kill()
    until(lambda: not shrinking.processes())
    assert [finding.triggers for finding in saved(kernfuzz)] == [[]]
    (kernfuzz.path / "hold").unlink()
    result = kernfuzz("run", "kernels.py::stuck", "--resume", "--cases", 1)
    assert result.finding("stuck")["dims"] == {"n": 1, "d": 65}
    assert [finding.dims for finding in saved(kernfuzz)] == [{"n": 1, "d": 65}]


@pytest.mark.parametrize("seed", range(2))
def test_a_kill_at_any_moment_leaves_what_was_announced(kernfuzz, declare, start, until, seed):
    twins = "".join(
        f"kf.target(double, backend='numpy', name='bad{i}')(lambda x: bad(x))\n" for i in range(9)
    )
    run = start(f"{declare(twins)}::bad*", "--time", "1h", "--max-findings", 1)
    run.until("saved; shrinking")
    time.sleep(random.Random(seed).uniform(0, 1))
    run.process.kill()
    until(lambda: not run.processes())
    findings = saved(kernfuzz)
    assert set(re.findall(r"saved in corpus/\w+/(\w+)", run.output)) <= {finding.id for finding in findings}
    assert set(re.findall(r"(\w+): mismatch at case", run.output)) <= {finding.target for finding in findings}
    state = StateFolder(kernfuzz.path / ".kernfuzz")
    assert [(state.load(each).finished, state.is_running(each)) for each in state.ids()] == [(False, False)]
    replayed = kernfuzz("replay", "kernels.py").json["cases"]
    assert [case["status"] for case in replayed] == ["failed"] * len(findings)


@pytest.mark.parametrize("full_from_the_start", [False, True])
def test_a_full_disk_loses_nothing_that_was_said_to_be_saved(
    kernfuzz, declare, monkeypatch, full_from_the_start
):
    events, sync = [], os.fsync

    def full(descriptor):
        if full_from_the_start or any(isinstance(event, Examining) for event in events):
            os.ftruncate(descriptor, 3)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.chdir(kernfuzz.path)
    monkeypatch.setattr(os, "fsync", full)
    summary = fuzz(config.resolve(targets=f"{declare()}::bad", seed=1, max_findings=1), events.append)
    assert summary.exit_code == 2 and "No space left" in summary.problems[0]
    assert len(summary.targets[0].findings) == 1
    (examining,) = (event for event in events if isinstance(event, Examining))
    assert len(saved(kernfuzz)) == examining.saved == (not full_from_the_start)
    assert any(isinstance(event, Notice) and "cannot keep" in event.message for event in events)
    assert all(path.stat().st_size != 3 for path in kernfuzz.path.rglob("*"))


def test_two_runs_share_a_corpus_and_a_state_folder(kernfuzz, declare, start):
    spec = f"{declare()}::bad"
    runs = [start(spec, "--cases", 100) for _ in range(2)]
    assert [run.finish()[0] for run in runs] == [1, 1]
    assert [finding.dims for finding in saved(kernfuzz)] == [{"n": 1, "d": 65}]
    assert len(StateFolder(kernfuzz.path / ".kernfuzz").ids()) == 2


STUCK_LATE = """
CALLS = []

@kf.target(double, backend="numpy", max_elements=2**10)
def stuck_late(x):
    CALLS.append(None)
    while len(CALLS) >= 100:
        log("held")
        time.sleep(0.1)
    return x * 2
"""


@pytest.mark.parametrize("whole_job", [False, True])
def test_a_run_that_is_stopped_inside_a_call_that_never_returns_is_inconclusive(
    kernfuzz, declare, start, logged, whole_job
):
    run = start(f"{declare(STUCK_LATE)}::stuck_late", "--timeout", "1h")
    run.until(lambda: len(logged("held")) > 40)
    for process in run.processes() if whole_job else [run.process]:
        process.terminate()
    code, summary = run.finish()
    (target,) = summary["targets"]
    assert (code, target["status"], target["findings"]) == (2, "inconclusive", []), run.output
    assert re.match(r"call 100 of its process \(float32, n=\d+, d=\d+\) never returned", target["reason"])
    assert target["cases"] > 50 and any("stopped inside" in gap for gap in target["unexamined"])
    (record,) = kernfuzz.path.glob(".kernfuzz/campaigns/*.json")
    (kept,) = json.loads(record.read_text())["targets"][0]["witnesses"]  # which a resumed run repeats first
    assert "n={n}, d={d})".format(**kept["dims"]) in target["reason"]


def test_ctrl_c_while_the_command_still_imports_is_a_sentence(kernfuzz, background):
    (kernfuzz.path / "slow").mkdir()
    (kernfuzz.path / "slow" / "typer.py").write_text(
        "import os, time\nos.write(1, b'importing\\n')\ntime.sleep(600)"  # one write, which no signal parts
    )
    run = background(["kernfuzz", "list"], kernfuzz.path, {"PYTHONPATH": str(kernfuzz.path / "slow")})
    run.until("importing")
    run.process.send_signal(signal.SIGINT)
    assert (run.process.wait(), run.output) == (2, "importing\nerror: interrupted\n")


def test_shrinking_takes_only_its_share_of_a_timed_run_and_resuming_finishes_it(kernfuzz, declare, logged):
    source = """
    @kf.target(double, backend="numpy", max_elements=2**14, examples=[kf.Example(dims={"n": 99, "d": 99})])
    def a_slow(x):
        if not os.path.exists("quick"):
            log("slow.log")
            time.sleep(0.3)
        return bad(x)
    """
    specs = (f"{declare(source)}::a_slow", "kernels.py::good")
    first = kernfuzz("run", *specs, "--time", "5s")
    # Shrinking it takes hundreds of calls.
    assert len(logged("slow.log")) < 25 and first.target("good")["status"] == "passed"
    assert first.code == 1 and first.finding("a_slow")["cut_short"]
    assert "shrinking was cut short" in first.output and "--resume" in first.output
    (kernfuzz.path / "quick").touch()
    second = kernfuzz("run", *specs, "--resume", "--cases", 1).finding("a_slow")
    assert (second["dims"], second["cut_short"]) == ({"n": 1, "d": 65}, False)
    assert [finding.id for finding in saved(kernfuzz)] == [second["id"]]
    assert "warning" not in kernfuzz("report").output


def test_shrinking_that_is_stopped_again_and_again_ends_at_the_same_case(kernfuzz, declare, monkeypatch):
    monkeypatch.chdir(kernfuzz.path)
    asked, time_left = itertools.count(1), Experiments._time_left

    def scarce(experiments):
        if next(asked) in (1, 12, 25, 40, 70):
            raise OutOfTime
        return time_left(experiments)

    monkeypatch.setattr(Experiments, "_time_left", scarce)
    summary = fuzz(config.resolve(targets=f"{declare()}::bad", seed=1, max_findings=1), lambda event: None)
    (sighting,) = summary.targets[0].findings
    assert next(asked) > 70 and (sighting.finding.dims, sighting.finding.cut_short) == (
        {"n": 1, "d": 65},
        False,
    )
    assert [finding.id for finding in saved(kernfuzz)] == [sighting.finding.id]
