"""A finding is the kernel's own: not its compiler's, its truth's, or another target's."""

import pytest

from kernfuzz import config
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.triage.experiments import Experiments, OutOfTime

OP = """
import os, pathlib, time
from kernfuzz import phase

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 4096)))
def double(x):
    return x * 2

def target(op=double, **options):
    return kf.target(op, backend="numpy", **options)

def build(name, seconds=1.5):
    "A compiler that keeps its result on disk, and nothing if it is killed."
    if not os.path.exists(name):
        time.sleep(seconds)
        pathlib.Path(name).touch()
"""
SLOW = """
@target()
def builds_at_first(x):
    build("first")
    return x * 2

@target()
def builds_for_long_rows(x):
    if len(x) > 2000:
        build("long")
    return x * 2

BUILT = []

@target()
def builds_in_each_process(x):
    if len(x) > 2000 and not BUILT:
        time.sleep(1.5)
        BUILT.append(True)
    return x * 2

CALLS = []

@target()
def slow_once_then_wrong(x):
    CALLS.append(x)
    if len(CALLS) == 3 and not os.path.exists("slow"):
        pathlib.Path("slow").touch()
        time.sleep(60)
    return x * (3 if len(x) > 3000 else 2)

@target()
def spins_around_a_compiler(x):
    while len(x) > 4000:
        with phase.building():
            pass
        time.sleep(0.01)
    return x * 2
"""


@pytest.fixture(scope="module")
def slow(shared_kernfuzz):
    source = shared_kernfuzz.write(OP + SLOW)
    return shared_kernfuzz("run", source, "--cases", 60, "--timeout", "0.7s", "--max-findings", 1)


@pytest.mark.parametrize("name", ["builds_at_first", "builds_for_long_rows", "builds_in_each_process"])
def test_a_build_is_no_hang_and_costs_no_case(slow, shared_kernfuzz, name):
    target = slow.target(name)
    assert (target["status"], target["cases"], target["left_out"]) == ("passed", 60, {}), slow.output
    assert f"{name}: hang" not in slow.output and not shared_kernfuzz.files(f"corpus/{name}")


def test_one_slow_call_is_a_warning_and_caps_nothing(slow):
    assert slow.finding("slow_once_then_wrong")["dims"] == {"n": 3001}
    assert "passed --timeout once" in slow.target("slow_once_then_wrong")["warnings"][0]


def test_a_loop_around_a_compiler_is_still_a_hang(slow):
    assert slow.finding("spins_around_a_compiler")["kind"] == "hang"
    assert "timed out; giving it up to" in slow.output.partition("spins_around_a_compiler: hang")[0]


def test_time_in_a_compiler_is_not_the_kernels(kernfuzz):
    source = """
@target(examples=[kf.Example(dims={"n": 1}), kf.Example(dims={"n": 2})])
def compiles(x):
    with phase.building():
        time.sleep(2.5 * (len(x) == 2))
    return x * 2
"""
    target = kernfuzz("run", kernfuzz.write(OP + source), "--cases", 2, "--timeout", "1s").target("compiles")
    assert (target["status"], target["cases"], target["notes"]) == ("passed", 2, [])


def test_a_replay_waits_for_a_build_too(kernfuzz):
    source = OP + "@target()\ndef kernel(x):\n    return x * (2 if len(x) < 9 or len(x) > 99 else 3)\n"
    assert kernfuzz("run", kernfuzz.write(source), "--max-findings", 1).code == 1
    kernfuzz.write(OP + "@target()\ndef kernel(x):\n    build('kernel')\n    return x * 2\n")
    assert kernfuzz("replay", "kernels.py", "--timeout", "0.7s").code == 0


def test_a_tiny_case_that_exhausts_memory_is_a_finding(kernfuzz):
    source = """
@target()
def asks_for_petabytes(x):
    return np.empty(len(x) << 45) if len(x) > 1 else x * 2

@target(dims={"n": kf.Dim("n", 1, 2)}, contiguous=True)
def fills_the_memory(x):
    held = []
    while len(x) > 1:
        held.append(np.ones(2**24, np.uint8))
        time.sleep(0.002)
    return x * 2
"""
    result = kernfuzz("run", kernfuzz.write(OP + source), "--max-findings", 1, "--memory-limit", "700M")
    for name in ("asks_for_petabytes", "fills_the_memory"):
        finding = result.finding(name)
        assert finding["dims"] == {"n": 2} and "out of memory on a tiny case" in finding["message"]
    replayed = kernfuzz("replay", "kernels.py", "--memory-limit", "700M")
    assert [case["status"] for case in replayed.json["cases"]] == ["failed"] * 2
    assert kernfuzz("repro", result.finding("asks_for_petabytes")["id"], "kernels.py").code == 0


TRUTHS = """
import random
X = kf.Tensor(kf.Dim("n", 1, 64))
SEEN, COUNT, RUN = {}, [], []

def claims(name, truth, kernel=lambda x: x * 2):
    target(kf.op(x=X)(truth), name=name)(kernel)

def counting(x):
    COUNT.append(1)
    return x * (2 if len(COUNT) < 30 else len(COUNT))

def streaky(x):
    "As a random truth may by chance: one answer many times in a row, in every new process."
    RUN.append(1)
    return x * (3 if len(RUN) < 30 else 2)

def remembering(x):
    return x * 2 + (SEEN.setdefault("first", len(x)) != len(x))

claims("noisy", lambda x: x * 2 + np.random.rand(len(x)))
claims("seldom", lambda x: x * (2 if random.random() < 0.9 else 3))
claims("counting", counting)
claims("streaky", streaky)
claims("remembering", remembering)
SHARED = np.float32(1 + np.random.rand())
claims("drawn_on_import", lambda x: x * SHARED, lambda x: x * SHARED * (1 + (len(x) > 7)))
"""


def test_a_truth_with_two_answers_is_at_fault_and_nothing_is_saved(kernfuzz):
    result = kernfuzz("run", kernfuzz.write(OP + TRUTHS), "--cases", 300, "--max-findings", 1)
    assert result.code == 2
    for name in ("noisy", "seldom", "counting", "streaky", "remembering"):
        target = result.target(name)
        assert "gives two answers" in target["error"] and not target["findings"], result.output
    assert result.finding("drawn_on_import")["dims"] == {"n": 8}
    assert [case.parent.name for case in kernfuzz.path.glob("corpus/*/*")] == ["drawn_on_import"]


def test_the_truth_is_ruled_out_even_with_no_time_to_reproduce_a_failure(kernfuzz, monkeypatch):
    def no_time(experiments):
        raise OutOfTime

    monkeypatch.chdir(kernfuzz.path)
    monkeypatch.setattr(Experiments, "_time_left", no_time)
    options = config.resolve(targets=f"{kernfuzz.write(OP + TRUTHS)}::remembering", seed=1, time="20s")
    (target,) = fuzz(options, lambda event: None).targets
    assert "gives two answers" in target.error and not kernfuzz.files("corpus")


LATE_DAMAGE = """
DAMAGED = []

@target(max_elements=64)
def culprit(x):
    "As with a heap, the damage shows only when memory of some other size is next needed."
    if DAMAGED and len(x) == 16 and SHOWS_ALONE:
        os.abort()
    DAMAGED.extend([True] * (len(x) == 77))
    return x * 2

@target(examples=[kf.Example(dims={"n": 77}, after=culprit)])
def victim(x):
    if DAMAGED and not os.path.exists("crashed"):
        pathlib.Path("crashed").touch()
        os.abort()
    return x * 2
"""


@pytest.mark.parametrize("shows_alone", [False, True])
def test_a_crash_that_a_shared_process_had_once_is_never_the_victims(kernfuzz, shows_alone):
    kernfuzz.write(OP + LATE_DAMAGE.replace("SHOWS_ALONE", str(shows_alone)))
    result = kernfuzz("run", "kernels.py::victim", "kernels.py::culprit", "--cases", 2)
    assert result.target("victim")["status"] == "passed" and not kernfuzz.files("corpus/victim")
    assert result.target("culprit")["status"] == ("failed" if shows_alone else "passed")
    assert bool(result.target("victim")["warnings"]) != shows_alone


NEIGHBOURS = """
SPOILED = []

@target()
def culprit(x):
    if len(x) == 77:
        SPOILED.append(True)
        OVERRUN
    return x * 2

@target(examples=[kf.Example(dims={"n": 77}, after=culprit)])
def victim(x):
    return os.abort() if SPOILED else x * 2
"""


@pytest.mark.parametrize("overruns", [False, True])
def test_a_crash_after_another_targets_call_is_stale_state_unless_that_call_overran(kernfuzz, overruns):
    overrun = "np.lib.stride_tricks.as_strided(x, (78,), x.strides)[-1] = 1" if overruns else "pass"
    source = kernfuzz.write(OP + NEIGHBOURS.replace("OVERRUN", overrun))
    result = kernfuzz("run", source, "--cases", 3, "--max-findings", 1)
    guilty, innocent = ("culprit", "victim") if overruns else ("victim", "culprit")
    finding = result.finding(guilty)
    assert result.target(innocent)["status"] == "passed", result.output
    assert [folder.parent.name for folder in kernfuzz.path.glob("corpus/*/*")] == [guilty]
    if overruns:
        assert finding["kind"] == "out-of-bounds"
        assert "the doing of culprit" in result.target("victim")["notes"][0]
    else:
        assert (finding["kind"], finding["history"]) == ("stale-state", ["culprit"])
        assert "it passes alone: the culprit is culprit" in finding["explanation"]


def test_an_output_that_the_next_call_overwrites_is_found_beside_a_backward_pass(kernfuzz):
    source = """
SCRATCH = np.zeros(4096, np.float32)

def with_backward(name, kernel, scratches):
    @target(name=name, grads=["x"])(kernel).backward
    def _(grad_out, result):
        if scratches:
            result[:] = 0
        return {"x": grad_out * 2}

with_backward("shares", lambda x: np.multiply(x, 2, out=SCRATCH[: len(x)]), False)
with_backward("scratches", lambda x: x * 2, True)
"""
    result = kernfuzz("run", kernfuzz.write(OP + source), "--cases", 60, "--max-findings", 1)
    assert "overwrote out of the call before" in result.finding("shares")["message"]
    assert result.target("scratches")["status"] == "passed"


def test_whatever_a_kernel_raises_or_returns_gets_a_sentence(kernfuzz):
    source = """
class Odd(BaseException):
    pass

def raising(error):
    def function(x):
        raise error
    return function

for error in (KeyboardInterrupt, GeneratorExit, Odd):
    target(name=error.__name__)(raising(error))
target(kf.op(x=kf.Tensor(4))(raising(KeyboardInterrupt)), name="in_the_truth")(lambda x: x)
target(name="big_endian")(lambda x: (x * 2).astype(">f4"))
target(name="big_endian_and_wrong")(lambda x: (x * 3).astype(">f4"))
"""
    result = kernfuzz("run", kernfuzz.write(OP + source), "--cases", 20, "--max-findings", 1)
    assert "Traceback" not in result.output and "itself failed" not in result.output
    for name in ("KeyboardInterrupt", "GeneratorExit", "Odd"):
        assert (result.finding(name)["kind"], name in result.finding(name)["message"]) == ("exception", True)
    assert "raised KeyboardInterrupt" in result.target("in_the_truth")["error"]
    assert result.target("big_endian")["status"] == "passed"
    assert result.finding("big_endian_and_wrong")["kind"] == "mismatch"


STREAMS = """
import contextlib
from kernfuzz.backends.numpy_backend import NumpyBackend

ON_A_SIDE_STREAM = []

@contextlib.contextmanager
def running(self, dtype, stress):
    ON_A_SIDE_STREAM[:] = [True] * stress
    yield

NumpyBackend.running = running

def on_the_default_stream(x):
    return x * (0 if ON_A_SIDE_STREAM else 2)

target(name="undeclared")(on_the_default_stream)
target(name="declared", default_stream=True)(on_the_default_stream)
"""


def test_a_kernel_that_ignores_the_current_stream_is_told_so_and_can_opt_out(kernfuzz):
    result = kernfuzz("run", kernfuzz.write(OP + STREAMS), "--cases", 100)
    finding = result.finding("undeclared")
    assert (finding["kind"], finding["needs"]) == ("race", ["a side stream"])
    assert any("default_stream=True" in line for line in finding["explanation"])
    assert result.target("declared")["status"] == "passed"
