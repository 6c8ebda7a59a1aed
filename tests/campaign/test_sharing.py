"""Time among targets; cores, devices and memory among workers."""

import threading
import types
from pathlib import Path

import pytest

from kernfuzz.backends import SHARERS_VARIABLE
from kernfuzz.campaign import schedule
from kernfuzz.campaign.pace import Pace
from kernfuzz.campaign.pool import LocalPool
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options


class FakeRun:
    """Each turn takes exactly its time, on a clock of the test's."""

    finished = False

    def __init__(self, clock, score):
        self.clock, self.score_after, self.seconds = clock, score, 0.0

    @property
    def score(self):
        return self.score_after(self.seconds)

    @property
    def has_verdict(self):
        return self.seconds > 0

    def work(self, worker, turn):
        self.seconds += turn.seconds
        self.clock.now += turn.seconds
        return turn.seconds


@pytest.fixture
def shares(monkeypatch):
    def run(seconds, *scores):
        clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
        monkeypatch.setattr(schedule, "time", clock)
        runs = [FakeRun(clock, score) for score in scores]
        schedule.Schedule(runs, seconds, threading.Event(), lambda run: None).serve(None)
        assert seconds <= clock.now <= seconds + 1
        return [run.seconds / seconds for run in runs]

    return run


def test_a_target_that_still_yields_gets_most_of_the_time_and_none_starves(shares):
    spent, yielding = shares(3600, lambda t: 100 * min(t, 2), lambda t: 100 * t**0.5)
    assert yielding > 0.8 and spent > 0.1


def test_spent_targets_share_the_time_evenly(shares):
    assert shares(60, *[lambda t: 5] * 60) == pytest.approx([1 / 60] * 60, rel=0.4)


def test_only_a_call_whose_size_explains_its_time_is_given_up():
    slow, fast = Pace(), Pace()
    slow.returned(1000, 0.5)
    fast.returned(1000, 1e-4)
    assert slow.patience(10**5, 1, 60) == 5
    assert slow.patience(1500, 1, 60) is slow.patience(10**5, 100, 60) is None
    assert fast.patience(10**5, 1, 60) is Pace().patience(10**5, 1, 60) is None


def test_one_huge_case_does_not_take_over_a_short_run(kernfuzz, declare):
    source = """
    SIZES = [kf.Example(dims={"n": n, "d": d}) for n, d in [(2, 2), (512, 128)]]

    @kf.target(double, backend="numpy", examples=SIZES)
    def slow(x):
        time.sleep(x.size / 100)
        return x * 2
    """
    result = kernfuzz("run", f"{declare(source)}::slow", "--time", "4s", "--timeout", "1h", timeout=120)
    target = result.target("slow")
    assert target["status"] == "passed"
    # On a very busy machine, the time is up after the first case.
    assert "too large for a run of this --time" in result.output or target["cases"] == 1


def test_workers_take_the_devices_in_turn_and_share_their_memory(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    options = Options(specs=(), corpus=Path(), devices=("cuda:0", "cuda:1"), workers=3)
    settings = [options.worker_settings(index) for index in range(3)]
    assert [each.device for each in settings] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [each.environment[SHARERS_VARIABLE] for each in settings] == ["2", "1", "2"]
    assert {each.environment["OMP_NUM_THREADS"] for each in settings} == {"4"}


def test_more_workers_than_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=2**28))
    with pytest.raises(HarnessError, match="--workers 3 is too many"):
        LocalPool(Options(specs=(), corpus=Path(), workers=3), threading.Event())


def test_two_workers_share_a_target_and_keep_to_its_limits(kernfuzz, declare, logged):
    source = """
    @kf.target(double, backend="numpy", max_elements=2**10)
    def together(x):
        pathlib.Path(f"launcher-{os.getppid()}").touch()
        while len(list(pathlib.Path().glob("launcher-*"))) < 2:
            time.sleep(0.01)
        return x * 2
    """
    specs = (f"{declare(source)}::together", "kernels.py::bad")
    result = kernfuzz("run", specs[0], "--workers", 2, "--cases", 333, "--timeout", "200s")
    assert (result.code, result.target("together")["cases"]) == (0, 333)
    result = kernfuzz("run", specs[1], "--workers", 2, "--max-findings", 1)
    assert result.finding("bad")["dims"] == {"n": 1, "d": 65}


def test_a_worker_is_recycled_before_its_cache_reaches_the_limit(kernfuzz, declare, logged):
    source = """
    import psutil
    CACHE = []

    @kf.target(double, backend="numpy", max_elements=2**10)
    def caching(x):
        CACHE.append(np.ones(2**23, np.uint8))
        log("memory", os.getpid(), psutil.Process().memory_info().rss)
        time.sleep(0.004)
        return x * 2
    """
    result = kernfuzz("run", f"{declare(source)}::caching", "--cases", 100, "--memory-limit", "300M")
    assert (result.code, result.target("caching")["left_out"]) == (0, {})
    processes, sizes = zip(*(map(int, line.split()) for line in logged("memory")), strict=True)
    assert 2 < len(set(processes)) < 20 and max(sizes) < 300 * 2**20


def test_a_worker_that_someone_kills_is_no_finding_but_a_kernel_that_kills_it_is(kernfuzz, declare):
    source = """
    @kf.target(double, backend="numpy", max_elements=2**10)
    def killed_once(x):
        if not os.path.exists("killed"):
            log("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        return x * 2

    @kf.target(double, backend="numpy", max_elements=4)
    def killed_always(x):
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = kernfuzz("run", f"{declare(source)}::killed*", "--cases", 10, "--max-findings", 1)
    assert result.target("killed_once")["status"] == "passed"
    assert "SIGKILL" in result.target("killed_once")["notes"][0]
    assert result.finding("killed_always")["kind"] == "crash"
