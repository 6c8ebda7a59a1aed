"""Triton's real compiler and autotuner, over a stand-in driver that notes each step and its phase."""

import pytest

pytest.importorskip("triton")

SCENARIO = """
import glob, types
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

steps = []

class Driver:
    timings = iter(range(100, 0, -1))  # so that the last configuration is the fastest

    def __init__(self):
        self.utils = self

    def get_current_device(self): return 0
    def get_current_stream(self, device): return 0
    def get_current_target(self): return GPUTarget("cuda", 90, 32)
    def get_device_properties(self, device): return {"max_shared_mem": 2**16}
    def get_device_interface(self): return self
    def synchronize(self): steps.append(f"wait {phase()}")
    def load_binary(self, *details): return 1, 1, 32, 0, 1024
    def unload_module(self, module): pass

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            steps.append(f"launch {arguments[-1]} {phase()}")
            elapsed.append(clock.read()[1])
        return launch

    def get_benchmarker(self):
        return lambda launch, quantiles: (launch(), [next(self.timings)] * 3)[1]

def compiled(**details):
    steps.append(f"compile {phase()}")

triton.runtime.driver.set_active(Driver())
triton.knobs.compilation.listener = compiled

@triton.jit(do_not_specialize=["size"])
def nothing(size, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 8)

def record(name, kernel, *arguments):
    global elapsed
    steps.clear()
    elapsed = []
    with kernel_call("cuda") as watch:
        clock.set(Phase.KERNEL, elapsed=1e6)
        kernel[(1,)](*arguments)
    seen[name] = {
        "steps": steps[:],
        "own_timeout": [seconds < 1e6 for seconds in elapsed],
        "tuned": [[t.kernel, t.configuration.split(",")[0], t.choices] for t in watch.tuned],
        "limits": [watch.interpreter, *watch.limits],
    }

configurations = [triton.Config({"BLOCK": block}) for block in (8, 16, 32)]
tuned = triton.autotune(configurations, key=["size"], cache_results=True)(nothing)
record("first", tuned, 5)
record("again", tuned, 5)
record("smaller", tuned, 3)
record("plain", nothing, 5, 64)
record("single", triton.autotune(configurations[1:2], key=[])(nothing), 5)
seen["saved"] = glob.glob("triton/*/*.autotune.json")
Keeping = type("Keeping", (Autotuner,), {})
record("subclass", Keeping(nothing, nothing.arg_names, configurations, ["size"], None, None), 5)
"""


@pytest.fixture(scope="module")
def seen(observe):
    return observe(SCENARIO, device="cuda")


def test_compiling_is_not_the_kernels_time_and_launching_is(seen):
    assert seen["plain"]["steps"] == ["compile BUILD", "launch 64 KERNEL"]
    assert seen["plain"]["own_timeout"] == [False]


def test_each_trial_is_launched_once_and_awaited_under_a_timeout_of_its_own(seen):
    assert ", ".join(seen["first"]["steps"]) == (
        "compile BUILD, launch 16 KERNEL, wait KERNEL, compile BUILD, launch 32 KERNEL, wait KERNEL, "
        "launch 16 KERNEL"
    )
    assert seen["first"]["own_timeout"] == [True, True, False]
    assert seen["again"]["steps"] == ["launch 16 KERNEL"]


@pytest.mark.parametrize("call", ["first", "again", "smaller"])
def test_the_first_configuration_that_compiles_is_chosen_whatever_the_timings(seen, call):
    assert seen[call]["tuned"] == [["nothing", "BLOCK=16", 3]]


def test_no_choice_is_recorded_where_there_is_none(seen):
    assert seen["plain"]["tuned"] == seen["single"]["tuned"] == []


def test_the_users_cache_gets_no_invented_timings_and_a_subclass_gets_real_ones(seen):
    assert seen["saved"] == []
    assert seen["subclass"]["tuned"] == [["nothing", "BLOCK=32", 3]]
    assert seen["subclass"]["own_timeout"] == [True, True, False]


def test_a_gpu_has_none_of_the_interpreters_limits(seen):
    assert seen["first"]["limits"] == [None]
