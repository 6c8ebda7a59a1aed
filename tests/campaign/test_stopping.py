"""Signals, kills, a full disk and a shared corpus lose nothing."""

import errno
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
    source = """
    @kf.target(double, backend="numpy")
    def waiting(x):
        if len(open("good.log").readlines()) > 200:
            log("held")
            time.sleep(3600)
        return good(x)
    open("good.log", "a")
    """
    run = start(f"{declare(source)}::waiting", "--time", "1h", "--timeout", "1h")
    run.until(lambda: logged("held"))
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
