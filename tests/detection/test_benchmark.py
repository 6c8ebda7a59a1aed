"""The detection benchmark holds what docs/detection.md says, and counts as it says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A correct kernel, a fault that only some sizes show, and one that any size shows.
KERNELS = ["row_sum_two_stage", "row_sum_two_stage.halving*", "pool_unfolded.*"]
CENSUS = """
import json
from benchmarks.detection.planting import TRIGGERS, all_kernels
kernels = [[k.language, k.triggers] for k in all_kernels().values() if k.family not in ("deep", "cuda")]
deep = [[k.target.dtypes, k.target.grads, bool(k.twin)] for k in all_kernels().values() if k.family == "deep"]
cuda = [k.kinds for k in all_kernels("cuda_").values() if k.twin]
assert len(cuda) >= 16 and all(cuda) and len(all_kernels("cuda_")) - len(cuda) >= 10
print(json.dumps([TRIGGERS, kernels, deep]))
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def benchmark(path, *kernels):
    limits = ["--seeds", 1, "--seconds", 0.3, "--correct-cases", 50, "--onward-cases", 10]
    printed = python("-m", "benchmarks.detection", path, *limits, "--kernels", *kernels)
    return printed, [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return tmp_path_factory.mktemp("detection") / "results.jsonl"


@pytest.fixture(scope="module")
def trials(results):
    return {(trial["test"], trial["kernel"]): trial for trial in benchmark(results, *KERNELS)[1]}


def test_the_faults_cover_every_trigger_and_half_run_in_an_interpreter():
    triggers, kernels, deep = json.loads(python("-c", CENSUS))
    faulty = [(language, needs) for language, needs in kernels if needs]
    assert len(faulty) >= 60 and len(kernels) - len(faulty) >= 30
    assert sum(language in ("triton", "pallas") for language, _ in faulty) >= len(faulty) / 2
    assert {trigger for _, needs in faulty for trigger in needs} == set(triggers)
    faults = [(dtypes, grads) for dtypes, grads, faulty in deep if faulty]
    assert len(faults) >= 20 and len(deep) - len(faults) >= 12
    assert sum("float32" not in dtypes for dtypes, _ in faults) >= len(faults) / 2
    assert any(grads for _, grads in faults)


def test_kernfuzz_finds_and_shrinks_the_faults_and_passes_the_twin(trials):
    assert trials["kernfuzz, going on", "row_sum_two_stage.halving_drops_odd_partial"]["sizes"] == [2049]
    assert trials["kernfuzz, going on", "pool_unfolded.maximum_with_zeros"]["sizes"] == [1]
    twin = trials["kernfuzz", "row_sum_two_stage"]
    assert (twin["cases"], twin["found_at"]) == (50, None)


def test_a_usual_test_finds_only_what_its_inputs_reach(trials):
    assert trials["aligned", "pool_unfolded.maximum_with_zeros"]["found_at"]
    missed = trials["aligned", "row_sum_two_stage.halving_drops_odd_partial"]
    assert missed["cases"] and missed["found_at"] is None


def test_a_second_run_repeats_no_trial_and_prints_the_figures_of_all(trials, results):
    printed, again = benchmark(results, *KERNELS)
    assert len(again) == len(trials)
    assert "| faults found by the trial's end | 100.0% (2/2) |" in printed


def test_the_printed_needs_are_held_against_the_planted_trigger(trials):
    trial = trials["kernfuzz, going on", "row_sum_two_stage.halving_drops_odd_partial"]
    assert (trial["needs"], trial["false_needs"]) == (1, [])


CLAIMS = """
import json, types
from benchmarks.detection.claims import false_claims
from benchmarks.detection.planting import all_kernels
from kernfuzz.data.needs import Need, SizeRule, Trigger
from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of

kernel = all_kernels()["row_sum_two_stage.halving_drops_odd_partial"]
victim = Call("", Case(plain_recipe(space_of(kernel.target), "float32", {"rows": 1, "cols": 2049})))
sizes = [Need("size", "cols", "cols", SizeRule(2049, most)) for most in (3072, 2500, None)]
for needs in [[need] for need in sizes] + [[sizes[0], Need("values", "x", "values")]]:
    finding = types.SimpleNamespace(victim=victim, triggers=[Trigger(needs, [], [], confirmed=needs)])
    print(json.dumps([claim.split(" at ")[0] for claim in false_claims(kernel, finding)]))
"""


def test_a_need_that_is_too_narrow_too_wide_or_invented_is_called_false():
    assert list(map(json.loads, python("-c", CLAIMS).splitlines())) == [
        [],
        ["cols: it also fails"],
        ["cols: it cannot fail"],
        ["values: nothing of the sort was planted"],
    ]
