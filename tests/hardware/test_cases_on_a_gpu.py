"""Whole cases on a backend that behaves as a GPU was seen to."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.backends.interface import Backend
from kernfuzz.backends.launch_errors import LaunchError
from kernfuzz.campaign.unexamined import _offsets
from kernfuzz.checks.call import IN_A_GRAPH
from kernfuzz.checks.caller import UNWATCHED
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Kind, Outcome
from kernfuzz.errors import headline
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.phase import PhaseClock
from kernfuzz.triage.defaults import cured_by_flags


@kf.op(x=kf.Tensor(4))
def double(x):
    return 2 * x


def prepared(kernel, backend="numpy"):
    target = kf.target(double, backend=backend, name="kernel")(kernel)
    calls = [Call("kernel", Case(plain_recipe(space_of(target), "float32", {}, seed))) for seed in (1, 2)]
    return Runner({"kernel": target}, "cpu", PhaseClock()), calls


def test_a_refused_launch_is_read_before_a_busy_stream_clears_it(monkeypatch):
    errors = []

    def check(self):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(Backend, "check_launches", check)
    monkeypatch.setattr(Backend, "is_busy", lambda self, outputs: errors.clear())
    runner, calls = prepared(lambda x: errors.append(LaunchError("too many threads")) or 0 * x)
    assert runner.run(calls[0], following=calls[1]).failure.kind is Kind.EXCEPTION


@pytest.mark.parametrize("in_a_graph", [True, False])
def test_only_a_graph_may_overwrite_its_last_result_and_the_pass_says_so(monkeypatch, in_a_graph):
    monkeypatch.setattr(Backend, "is_replayed_into", lambda self, value: in_a_graph)
    kept = np.zeros(4, np.float32)
    runner, calls = prepared(lambda x: np.add(x, x, out=kept))
    _, second = map(runner.run, calls)
    assert (second.outcome is Outcome.PASSED) is (IN_A_GRAPH in second.limits) is in_a_graph


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_pass_on_a_gpu_names_what_only_the_simulator_sees(monkeypatch, device):
    monkeypatch.setattr(Backend, "device", device)
    runner, calls = prepared(lambda x: x + x)
    assert (UNWATCHED in runner.run(calls[0]).limits) is (device != "cpu")


@pytest.mark.parametrize(("where", "rows", "gaps"), [("cuda", 2**20, 1), ("cuda", 4, 0), ("cpu", 2**20, 0)])
def test_a_gpu_leaves_offsets_past_32_bits_unexamined(where, rows, gaps):
    op = kf.op(x=kf.Tensor(kf.Dim("rows", 1, rows), kf.Dim("columns", 1, 2**16)))(lambda x: x)
    space = space_of(kf.target(op, backend="numpy", name="kernel")(lambda x: x))
    tally = SimpleNamespace(where={where: 1}, reach=SimpleNamespace(space=space, vast=set()))
    assert len(list(_offsets(tally))) == gaps


@pytest.mark.parametrize("by_the_flag", [True, False])
def test_a_default_of_torch_is_named_if_it_is_the_cause_and_is_left_as_it_was(monkeypatch, by_the_flag):
    cudnn = pytest.importorskip("torch").backends.cudnn
    monkeypatch.setattr(Backend, "has_device", lambda self, kind: True)
    runner, calls = prepared(lambda x: x * (2.001 if cudnn.allow_tf32 or not by_the_flag else 2), "torch")
    lines = cured_by_flags(runner, calls[0])
    assert ["cudnn.allow_tf32 = False" in line for line in lines] == [True] * by_the_flag
    assert cudnn.allow_tf32


def test_a_reference_s_table_is_brought_from_the_gpu_once():
    torch = pytest.importorskip("torch")
    from kernfuzz.backends.references.torch_framework import HOST, Confined

    class OnAGpu(torch.Tensor):
        is_cpu, device = False, SimpleNamespace(type="cuda")
        to = mock.Mock(return_value=torch.full((2,), 3.0))

    table = torch.zeros(2).as_subclass(OnAGpu)
    with Confined(HOST):
        assert (torch.ones(2) * table + torch.cat([table[:1], table[1:]])).tolist() == [6, 6]
    OnAGpu.to.assert_called_once_with(HOST)


def test_an_error_of_cuda_is_shown_without_torch_s_standing_advice():
    advice = "\nCUDA kernel errors might be asynchronously reported at some other API call\nFor debugging ..."
    assert headline(RuntimeError(f"CUDA error: trap{advice}")) == "RuntimeError: CUDA error: trap"
