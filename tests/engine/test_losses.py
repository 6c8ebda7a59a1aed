"""What is made of a worker that was stopped for its memory."""

import pytest

from kernfuzz.data.verdict import Outcome
from kernfuzz.phase import Phase
from kernfuzz.workers.losses import outgrown


@pytest.mark.parametrize(
    ("phase", "tiny", "given_up"),
    [
        (Phase.TRUTH, True, True),
        (Phase.CHECKING, False, True),
        (Phase.CHECKING, True, False),
        (Phase.KERNEL, False, False),
    ],
)
def test_a_size_is_given_up_only_if_the_truth_or_the_judge_does_not_fit(phase, tiny, given_up):
    verdict = outgrown(phase, tiny, 0)
    assert (verdict.outcome, verdict.too_large) == (Outcome.OUT_OF_MEMORY, given_up)
