"""Whether the user's own reference, run as a kernel, goes wrong as the kernel did. For the worker."""

import numpy as np

from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.reference import call_of_reference
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.declare.options import Skip
from kernfuzz.triage.explain import wrong_elements
from kernfuzz_oracles import is_float
from kernfuzz_oracles.graph.rules import rules_for

# Two results are wrong alike if they differ by at most this share of the error.
ALIKE = 0.25


def _reference_gives(runner: Runner, latest: KernelCall, case: Case, output: str) -> np.ndarray | None:
    expectation = latest.expectation
    try:
        with runner.watching(expectation.target, case):
            call = call_of_reference(runner, expectation, case, backward=output in expectation.gradients)
    except (KernelRaised, Malformed, Skip):
        return None
    return None if call is None else call.outputs.get(output)


def _alike(own: np.ndarray, other: np.ndarray, true: np.ndarray) -> np.ndarray:
    if not is_float(true.dtype):  # float64 cannot tell large integers apart
        return np.asarray(own == other)
    with np.errstate(all="ignore"):
        own, other, true = (each.astype(np.float64) for each in (own, other, true))
        near = (own == other) | (abs(own - other) <= ALIKE * abs(own - true)) & np.isfinite(true)
    return np.where(np.isfinite(own), near, ~np.isfinite(other))


def shared_with_reference(runner: Runner, call: Call) -> list[str]:
    """A line for the finding if so. Of the call that the worker has just run."""
    if (found := wrong_elements(runner, call)) is None or (latest := runner.latest) is None:
        return []
    output, wrong = found
    theirs = _reference_gives(runner, latest, call.case, output)
    if theirs is None or theirs.shape != wrong.shape:
        return []
    if not _alike(latest.outputs[output], theirs, latest.expectation.everything[output].value)[wrong].all():
        return []
    dtype, precision = call.case.recipe.dtype, latest.expectation.target.precision
    wider = rules_for(dtype, precision).unit < rules_for(dtype, None).unit
    return [
        f"the reference itself, run in {dtype}, goes wrong in the same way: look for the cause in its formula"
        + f", or in a step that it rounds to {dtype}, which compute= rules out" * wider
    ]
