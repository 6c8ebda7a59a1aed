"""Each example's correct kernel passes, and its planted fault is found for what it is."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
# By file: the correct target, the faulty one, its kind of finding, and words of what it needs or says.
EXPECTED = {
    "attention": ("flash_attention", "faulty_flash_attention", "mismatch", "tokens at least 33"),
    "delta_rule": ("chunked_delta_rule", "faulty_chunked_delta_rule", "mismatch", "tokens at least 17"),
    "cross_entropy": ("fused_cross_entropy", "faulty_cross_entropy", "mismatch", "sentinels in labels"),
    "paged_cache": ("paged_append", "faulty_paged_append", "mismatch", "sentinels in slots"),
    "top_k": ("top_k_router", "faulty_top_k_router", "mismatch", "one expert twice"),
    "fp8_matmul": ("fp8_matmul", "faulty_fp8_matmul", "mismatch", "truth"),
    "module": ("folded_module", "faulty_folded_module", "stale-state", "an earlier call"),
    "out_buffer": ("gated_into_out", "faulty_gated_into_out", "uninitialized", "out["),
}


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    files = [EXAMPLES / f"{name}.py" for name in EXPECTED]
    return shared_kernfuzz("run", *files, "--cases", 100, "--max-findings", 1, "--device", "cpu")


@pytest.mark.parametrize("example", EXPECTED)
def test_the_correct_kernel_passes(run, example):
    target = run.target(EXPECTED[example][0])
    assert (target["status"], target["cases"]) == ("passed", 100), run.output
    assert target["unjudged"] < 35


@pytest.mark.parametrize("example", EXPECTED)
def test_the_planted_fault_is_found(run, example):
    _, name, kind, words = EXPECTED[example]
    finding = run.finding(name)
    assert run.code == 1 and finding["kind"] == kind, run.output
    assert words in " ".join([finding["message"], *finding["needs"], *finding["only_with"]]), run.output


def test_what_a_kernel_does_not_support_is_shown_as_skipped(run):
    assert run.target("flash_attention")["left_out"].keys() == {"skipped: requires even_head_size"}
