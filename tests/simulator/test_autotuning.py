"""The autotune configuration and a first call are choices of a case."""

import json

import pytest

from kernfuzz.backends import interpreters
from kernfuzz.campaign.replay import replay_case
from kernfuzz.campaign.selection import Selection
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.tuning import Trials, Tuned, Tuning, told_apart
from kernfuzz.triage.investigate import describe_tuning
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def add_step(total, STEP: tl.constexpr, FACTOR: tl.constexpr = 1):
    tl.static_assert(STEP > 0)
    tl.store(total, tl.load(total) + STEP * FACTOR)


def stepping(*steps, kernel=add_step, hook=None, **options):
    configurations = [triton.Config({"STEP": step}, pre_hook=hook) for step in steps]
    return triton.autotune(configurations, key=[], **options)(kernel)


def named(step):
    return f"STEP={step}, num_warps=4, num_stages=3"


@pytest.fixture
def total_of(simulated_triton):
    """What a kernel makes of 100, in a case that chooses a step."""

    def run(kernel, step, trials=Trials.NEVER):
        total = torch.tensor([100.0])
        with interpreters.Watch("cpu", False, tuning=Tuning({"add_step": named(step)}, trials)) as watch:
            kernel[(1,)](total)
        (run.tuned,) = watch.tuned
        return total.item()

    return run


def test_the_chosen_configuration_runs_whatever_ran_before(total_of):
    kernel = stepping(1, 2, 4)
    assert [total_of(kernel, step) for step in (4, 1, 2)] == [104, 101, 102]
    assert total_of.tuned.configuration == named(2) and kernel.best_config.kwargs == {"STEP": 2}


def test_a_pruned_configuration_is_never_launched(total_of):
    kernel = stepping(1, 2, 4, prune_configs_by={"early_config_prune": lambda every, _, **__: every[1:]})
    assert (total_of(kernel, 4), total_of(kernel, 1)) == (104, 102)
    assert total_of(kernel, 4, Trials.FIRST_CALL) == 100 + (4 + 2) + 4
    assert total_of.tuned.pruned == (named(1),)
    modelled = stepping(1, 2, 4, prune_configs_by={"perf_model": lambda STEP, **_: -STEP, "top_k": 1})
    assert total_of(modelled, 1) == 104


@pytest.mark.parametrize("trials", [Trials.NEVER, Trials.FIRST_CALL])
def test_a_configuration_that_does_not_compile_is_dropped(total_of, trials):
    assert total_of(stepping(0, 2, restore_value=["total"]), 0, trials) == 102
    assert total_of.tuned.dropped == (named(0),)
    with pytest.raises(triton.CompilationError):
        total_of(stepping(0, -1), 0, trials)


def test_heuristics_and_hooks_see_the_chosen_configuration(total_of):
    squaring = triton.heuristics({"FACTOR": lambda arguments: arguments["STEP"]})(add_step)
    assert total_of(stepping(1, 4, kernel=squaring), 4) == 116
    assert total_of(stepping(1, 4, hook=lambda given: given["total"].fill_(given["STEP"])), 4) == 8


def test_every_first_call_has_trials_which_the_tuners_own_hooks_undo(total_of):
    plain = stepping(1, 2)
    assert [total_of(plain, 2, Trials.FIRST_CALL) for _ in range(2)] == [100 + (2 + 1) + 2] * 2
    assert total_of(stepping(1, 2, restore_value=["total"]), 2, Trials.FIRST_CALL) == 102
    assert total_of(stepping(1, 2, reset_to_zero=["total"]), 2, Trials.FIRST_CALL) == 2
    assert total_of(stepping(1, 2, reset_to_zero=["total"]), 2) == 102  # Triton resets only around trials
    ended = []
    total_of(
        stepping(1, 2, post_hook=lambda given, exception: ended.append(given["STEP"])), 2, Trials.FIRST_CALL
    )
    assert ended == [2, 1]


def test_configurations_are_told_apart_by_the_fewest_settings():
    every = [f"M={m}, N={n}, num_warps=4" for m in (1, 2) for n in (1, 2)]
    assert told_apart(every[2:], every[:2]) == "M=2"
    assert told_apart(every[3:], every[:3]) == "(M=2, N=2)"


KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def add_twice(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + i, 2 * tl.load(x + i, mask=i < 4, other=0.0), mask=i < 4)

double = kf.op(x=kf.Tensor(4, values="counts"))(lambda x: 2 * x)

def declare(name, blocks, programs=None, reset=("out",)):
    configurations = [triton.Config({"BLOCK": block}) for block in blocks]
    tuned = triton.autotune(configurations, key=[], reset_to_zero=reset)(add_twice)

    @kf.target(double, name=name, backend="torch", dtypes=["float32"], contiguous=True)
    def kernel(x):
        tuned[lambda meta: (programs or triton.cdiv(4, meta["BLOCK"]),)](x, out := torch.zeros_like(x))
        return out

"""
AT_FIRST = """
declare("correct", (4, 2, 8))
declare("one_program", (4, 2, 8), programs=1)
declare("unreset", (4, 2), reset=())
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    file = shared_kernfuzz.write(KERNELS + AT_FIRST)
    flags = ("--max-findings", 1, "--workers", 1, "--device", "cpu", "--engine", "sampler")
    return shared_kernfuzz("run", file, "--cases", 20, *flags)


def saved_recipe(project, name):
    (file,) = (project.path / "corpus" / name).glob("*/case-*.json")
    return json.loads(file.read_text())["calls"][-1]["recipe"]


def test_a_correct_kernel_passes_with_every_configuration_and_a_first_call(run):
    assert run.target("correct")["status"] == "passed"
    assert "autotune configurations that ran: 3 of 3 of add_twice" in run.output
    assert "a first call of" not in str(run.target("correct")["unexamined"])


def test_a_fault_of_a_later_configuration_is_saved_with_it(run, shared_kernfuzz):
    assert run.finding("one_program")["needs"] == ["add_twice tuned to BLOCK=2"]
    chosen = {"add_twice": "BLOCK=2, num_warps=4, num_stages=3"}
    assert saved_recipe(shared_kernfuzz, "one_program")["tuning"] == {"chosen": chosen, "trials": "never"}


def test_a_missing_reset_needs_the_trials(run, shared_kernfuzz):
    finding = run.finding("unreset")
    assert (finding["kind"], finding["needs"]) == ("stale-state", ["the autotuner's trials"])
    assert saved_recipe(shared_kernfuzz, "unreset")["tuning"]["trials"] == "first call"


LATER = """
declare("reordered", (8, 4, 2), programs=1)
declare("replaced", (4, 1), programs=1)
declare("removed", (4, 8), programs=1)
declare("cut_to_one", (4,), programs=1)
declare("too_small", (2, 4), programs=1)
"""


@pytest.fixture(scope="module")
def replayed(run, shared_kernfuzz):
    """The case that needs BLOCK=2, on kernels whose lists have changed."""
    file = shared_kernfuzz.path / shared_kernfuzz.write(KERNELS + LATER, "later.py")
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    folder = corpus.find(run.finding("one_program")["id"])
    with Worker(WorkerSettings((str(file),), device="cpu")) as worker:
        yield lambda name: replay_case(worker, worker.catalog(), corpus, folder, Selection(against=name))


def test_a_saved_configuration_is_found_wherever_it_stands(replayed):
    assert replayed("reordered").status == "failed"


def test_where_a_saved_configuration_is_gone_every_other_is_tried(replayed):
    case = replayed("replaced")
    assert case.status == "failed" and "its configuration is gone, but with BLOCK=1" in case.detail
    for name in ("removed", "cut_to_one"):
        case = replayed(name)
        assert (
            case.status == "passed"
            and "BLOCK=2, num_warps=4, num_stages=3 of add_twice is gone" in case.detail
        )


def test_a_case_that_names_no_configuration_takes_the_first(replayed, shared_kernfuzz):
    (file,) = (shared_kernfuzz.path / "corpus" / "one_program").glob("*/case-*.json")
    document = json.loads(saved := file.read_text())
    del document["calls"][0]["recipe"]["tuning"], document["calls"][0]["recipe"]["schedule"]
    file.write_text(json.dumps(document))
    try:
        assert (replayed("too_small").status, replayed("reordered").status) == ("failed", "passed")
    finally:
        file.write_text(saved)


def test_a_finding_names_many_configurations_only_where_it_needs_them():
    tuned = [Tuned(kernel, "BLOCK=8", 2) for kernel in "abcde"]
    assert describe_tuning(tuned[:3], ()) == [f"autotuning ran {kernel} with BLOCK=8" for kernel in "abc"]
    assert describe_tuning(tuned, ()) == ["autotuning chose 5 configurations: see the saved case"]
    assert describe_tuning(tuned, {"d"}) == [
        "autotuning ran d with BLOCK=8",
        "autotuning chose 4 more: see the saved case",
    ]
