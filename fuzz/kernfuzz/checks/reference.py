"""A candidate is not blamed for what its reference does too."""

import attrs
import numpy as np

from kernfuzz.backends.watching import disregarding
from kernfuzz.checks.call import KernelRaised, Malformed
from kernfuzz.checks.caller import Caller
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.truth import Expectation
from kernfuzz.checks.values import check_form, check_values
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import Kind, Outcome, Verdict

_WRONG_VALUES = (Kind.MISMATCH, Kind.NONFINITE)
OUTSIDE, FAILS_TOO = "implied, as the reference gives NaN", "implied, as the reference fails too"


def unless_shared(verdict: Verdict, caller: Caller, expectation: Expectation, case: Case) -> Verdict:
    reference = expectation.target.reference
    if reference is None or (failure := verdict.failure) is None:
        return verdict
    if failure.advice:  # a candidate has no declaration to change
        plain = attrs.evolve(failure, message=failure.message.removesuffix(failure.advice), advice="")
        verdict = attrs.evolve(verdict, failure=plain)
    if failure.kind not in _WRONG_VALUES:
        return verdict
    if any(np.isnan(out.value).any() for out in expectation.outputs.values()):
        return Verdict(Outcome.DISCARDED, OUTSIDE)
    try:
        with disregarding():
            trial = Trial(caller, case, caller.call_aside(expectation, case, reference))
        shared = check_form(trial) or check_values(trial)
    except (KernelRaised, Malformed):
        return Verdict(Outcome.DISCARDED, FAILS_TOO)
    return Verdict(Outcome.DISCARDED, FAILS_TOO) if shared else verdict
