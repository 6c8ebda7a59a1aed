"""Tasks that are far too large to run become small ones of the same kind, with the model as their truth."""

import pytest

from kernfuzz.backends.tasks.instance import measure
from kernfuzz.backends.tasks.scaling import AFFORDABLE, BASE, STRETCH, Scaler
from kernfuzz.backends.tasks.task import Task
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.declare.target import target
from kernfuzz.errors import HarnessError
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.phase import PhaseClock
from kernfuzz_oracles import Precision

TEMPLATE = """\
import torch
from torch import nn

{sizes}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential({layers})

    def forward(self, x, y=None):
        return {result}


def get_inputs():
    return [{inputs}]
"""
GROUPED = {
    "sizes": "rows, width, hidden, groups = 4096, 1024, 6144, 256",
    "layers": "nn.Linear(width, hidden), nn.GroupNorm(groups, hidden), nn.LeakyReLU()",
    "inputs": "torch.rand(rows, width)",
}


@pytest.fixture(scope="module")
def make_task(tmp_path_factory):
    def make(sizes, inputs, layers="", result="self.layers(x)"):
        path = tmp_path_factory.mktemp("scaling") / "task.py"
        path.write_text(TEMPLATE.format(sizes=sizes, inputs=inputs, layers=layers, result=result))
        return Task(path)

    return make


@pytest.fixture(scope="module")
def grouped(make_task):
    return make_task(**GROUPED)


def verdict_of(task, kernel, **sizes):
    """On normal values at the scaled sizes. No failure is excused as one that the reference shares."""
    declared = target(
        task.op,
        backend="torch",
        name="kernel",
        dtypes=[task.dtype],
        precision=Precision(matmul="tf32"),
        max_elements=task.max_elements,
    )(kernel)
    case = Case(plain_recipe(space_of(declared), task.dtype, task.plan.base | sizes))
    return Runner({"kernel": declared}, "cpu", PhaseClock()).run(Call("kernel", case))


def test_sizes_keep_their_equals_and_their_alignment(make_task):
    task = make_task("m, k, n = 2**15, 9001, 2**15", "torch.rand(m, k), torch.rand(k, n)", result="x @ y")
    m, k, n = task.plan.base.values()
    assert m == n > 1 and m & (m - 1) == 0 and k > 1 and k % 2
    assert 0.25 < BASE.excess(measure(task.reference, task.plan.base)) <= 1
    assert any(sizes["k"] == 9001 for _, sizes in task.plan.stretches)


def test_a_window_and_a_few_groups_are_part_of_the_op(make_task):
    task = make_task(
        "batch, channels, side, window, groups = 512, 96, 1024, 5, 4",
        "torch.rand(batch, channels, side, side)",
        "nn.Conv2d(channels, channels, window, groups=groups)",
    )
    assert task.plan.base.keys() == {"batch", "channels", "side"}
    assert task.plan.ranges["side"][0] == 5 and task.plan.ranges["channels"][2] == 4


def test_many_groups_fall_with_their_channels_and_each_keeps_its_size(grouped):
    plan = grouped.plan
    assert plan.base["hidden"] == 24 * plan.base["groups"] < 512 and plan.base["rows"] >= 16
    (names,) = (names for names, sizes in plan.stretches if sizes["hidden"] == 6144)
    assert names == ["hidden", "groups"] and "groups" not in plan.ranges


def test_the_sizes_that_a_candidate_names_are_kept_or_reported(grouped):
    scaler = Scaler(grouped.reference)
    sizes, lost = scaler.nearest({256})
    assert (sizes["groups"], lost) == (256, []) and scaler.fits(sizes, AFFORDABLE)
    assert scaler.nearest(set())[0]["groups"] < 256
    assert scaler.nearest({4096, 1024, 6144})[1]


def test_a_stretched_convolution_has_no_more_windows_than_can_be_judged(make_task):
    task = make_task("batch, side = 64, 512", "torch.rand(batch, 2, side, side)", "nn.Conv2d(2, 1, 9)")
    windows = [sizes["batch"] * 2 * (sizes["side"] - 8) ** 2 * 81 for _, sizes in task.plan.stretches]
    assert windows and max(windows) < STRETCH.work


def test_an_input_with_a_form_keeps_it_and_is_fuzzed_only_at_sizes_that_can_be_judged(make_task):
    task = make_task("n = 8192", "torch.rand(n, n).triu(), torch.rand(n, n).tril()", result="x @ y")
    assert [each.axes for each in task.plan.arguments] == [None, None]
    assert task.plan.base["n"] < task.plan.ranges["n"][1] <= STRETCH.work ** (1 / 3)


def test_a_case_whose_output_is_too_large_to_judge_is_discarded(make_task):
    task = make_task("n, k = 8192, 64", "torch.rand(n, k)", result="x @ x.T")
    small, large = (verdict_of(task, lambda **i: task.run_reference(**i), n=n, k=2) for n in (100, 2100))
    assert small.outcome is Outcome.PASSED
    assert large.outcome is Outcome.DISCARDED and "too large to judge" in large.reason


def test_a_long_row_is_still_fuzzed_beyond_any_block(grouped):
    assert grouped.plan.ranges["rows"][1] > 4096


def test_the_model_passes_as_its_own_kernel_and_one_that_is_a_tenth_off_fails(grouped):
    verdict = verdict_of(grouped, lambda **inputs: grouped.run_reference(**inputs))
    judged = verdict.judged["out"]
    assert verdict.outcome is Outcome.PASSED and judged.judged > 0.45 * judged.elements
    assert verdict_of(grouped, lambda **inputs: grouped.run_reference(**inputs) * 1.1).failure


def test_dropout_in_training_mode_is_refused_as_random(make_task):
    task = make_task("n = 8192", "torch.rand(n, n)", "nn.Dropout(0.5)")
    verdict = verdict_of(task, lambda **inputs: task.run_reference(**inputs))
    assert verdict.outcome is Outcome.BROKEN and "the reference is random" in verdict.reason


def test_sizes_that_the_model_insists_on_cannot_be_scaled_down(make_task):
    with pytest.raises(HarnessError, match="cannot be scaled down"):
        make_task(
            "n = 2**15", "torch.rand(n, n)", "nn.Linear(2**15, 2**15)", "self.layers(x).view(2**15, -1)"
        )
