"""Shared memory outlasts a launch, so every read of it before a store depends on earlier calls."""

import attrs
import numpy as np
import pytest

from kernfuzz.backends.cuda.compiler import has_nvrtc
from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.triage.investigate import Investigation
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")

KERNELS = '''
import torch

double = kf.op(x=kf.Tensor(4))(lambda x: 2 * x)
double_counts = kf.op(x=kf.Indices(4, below=100, dtype="int32"))(lambda x: 2 * x)

def declare(name, result, kept, op=double, T="float"):
    source = f"""__global__ void k(const {T}* x, {T}* out) {{ __shared__ volatile {T} s[4];
        int t = threadIdx.x; out[t] = {result}; s[t] = {kept}; }}"""

    @kf.target(op, backend="torch", dtypes=["float32"], contiguous=True, name=name)
    def kernel(x):
        kf.CudaKernel(source, "k").launch(1, 4, x, out := torch.empty_like(x))
        return out

declare("late_operand", "2 * s[t]", "x[t]")
declare("uncleared_scratch", "2 * x[t] + s[t]", "x[t] * x[t] + 7")
declare("uncleared_sum", "2 * x[t] + s[t]", "out[t]")
declare("late_counts", "2 * s[t]", "x[t]", double_counts, "int")
declare("uncleared_counts", "2 * x[t] + (t < 2) * s[t]", "out[t]", double_counts, "int")
declare("wrong_anyway", "3 * x[t] + (s[t] == 1234.5f)", "0")
'''


@pytest.fixture(scope="module")
def worker(shared_kernfuzz):
    file = shared_kernfuzz.path / shared_kernfuzz.write(KERNELS)
    with Worker(WorkerSettings((str(file),), device="cpu")) as worker:
        yield worker


@pytest.mark.parametrize(
    ("name", "poison", "history"),
    [("late_operand", "nan", 1), ("uncleared_sum", "nan", 0), ("uncleared_scratch", "zero", 0)],
)
def test_an_earlier_call_is_a_culprit_only_if_the_result_is_traced_to_it(worker, name, poison, history):
    profiles = worker.catalog().profiles
    cases = (Case(plain_recipe(profiles[name].space, "float32", {}, seed)) for seed in (1, 2))
    earlier, victim = (Call(name, case.with_recipe(poison=poison)) for case in cases)
    worker.restart()
    failure = worker.run([earlier, victim])[-1].failure
    investigation = Investigation(profiles=profiles, log=[earlier], victim=victim, failure=failure, seconds=0)
    finding = investigation.run(worker)
    assert (finding.kind, len(finding.calls)) == ("stale-state" if history else "uninitialized", history + 1)
    assert finding.persistent  # or each later failure on poisoned memory would be shrunk anew
    assert "thread 0 of block 0 loads shared s[0] at kernel.cu:2" in finding.message


@pytest.mark.parametrize(
    ("name", "own", "kind"),
    [("uncleared_counts", [0, 0, 1, 1], "uninitialized"), ("late_counts", [9, 9, 1, 1], "stale-state")],
)
def test_uncleared_counts_are_told_from_a_stale_operand_where_a_call_adds_nothing(worker, name, own, kind):
    profiles = worker.catalog().profiles
    recipe = attrs.evolve(plain_recipe(profiles[name].space, "float32", {}), poison="zero")
    earlier, victim = (Call(name, Case(recipe, {"x": np.array(x, np.int32)})) for x in ([3, 4, 0, 0], own))
    worker.restart()
    failure = worker.run([earlier, victim])[-1].failure
    investigation = Investigation(profiles=profiles, log=[earlier], victim=victim, failure=failure, seconds=0)
    assert investigation.run(worker).kind == kind


def test_an_unwritten_read_that_changes_nothing_is_not_given_as_the_cause(worker):
    profiles = worker.catalog().profiles
    victim = Call("wrong_anyway", Case(plain_recipe(profiles["wrong_anyway"].space, "float32", {})))
    failure = worker.run([victim])[0].failure
    finding = Investigation(profiles=profiles, log=[], victim=victim, failure=failure, seconds=9).run(worker)
    assert "loads shared" in failure.message
    assert finding.kind == "mismatch" and "loads shared" not in finding.message
