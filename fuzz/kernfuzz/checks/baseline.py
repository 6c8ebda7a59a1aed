"""Checks on a whole tensor's error, which see faults too small for any one element's budget."""

import numpy as np

from kernfuzz.backends.watching import disregarding
from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.values import check_form
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.declare.arguments import Function
from kernfuzz.errors import HarnessError, describe
from kernfuzz.generate.expand import widened
from kernfuzz.patterns.layouts import STRIDE_ZERO
from kernfuzz_oracles import format_of, is_float
from kernfuzz_oracles.graph.rules import rules_for

# With fewer elements, or with patterned values whose roundings correlate, one honest kernel can be many
# times more accurate than another by luck.
MIN_ELEMENTS = 256
_RANDOM_PATTERNS = ("normal", "uniform", "random", "unique", "")
BASELINE_FACTOR = 2.0
# In float32 the order of a sum alone moves the error by tens of roundoffs; this is 64 of them.
ORDER_FLOOR = 2.0**-18


def is_plain(case: Case) -> bool:
    return not case.literals and all(
        array.pattern in _RANDOM_PATTERNS
        and array.scale == 0
        and array.special == "none"
        and array.layout not in STRIDE_ZERO
        for array in case.recipe.arrays.values()
    )


def _measurable(call: KernelCall, name: str) -> np.ndarray | None:
    """The elements of an output that have one right value, if there are enough."""
    expected, got = call.expectation.outputs[name], call.outputs[name]
    if got.size < MIN_ELEMENTS or not is_float(got.dtype) or expected.radius is None:
        return None
    usable = np.isfinite(expected.value) & np.isfinite(expected.radius) & (expected.value != 0)
    return usable if np.count_nonzero(usable) >= MIN_ELEMENTS else None


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values * values)))


def _baseline_call(trial: Trial, function: Function) -> KernelCall:
    try:
        with disregarding():
            baseline = trial.caller.call_aside(trial.call.expectation, trial.case.dense(), function)
    except (KernelRaised, Malformed) as fault:
        cause = fault.error if isinstance(fault, KernelRaised) else fault
        if trial.call.backend.is_out_of_memory(cause):
            raise MemoryError from cause
        raise HarnessError(f"the baseline raised {describe(cause)}") from cause
    if (wrong := check_form(Trial(trial.caller, trial.case, baseline))) and wrong.symptom == "shape":
        raise HarnessError(f"in the baseline, {wrong.message}")
    return baseline


def check_baseline(trial: Trial) -> Failure | None:
    call, function = trial.call, trial.call.expectation.target.baseline
    if function is None or not is_plain(trial.case):
        return None
    baseline = _baseline_call(trial, function)
    for name, expected in call.expectation.outputs.items():
        if (usable := _measurable(call, name)) is None:
            continue
        true = expected.value[usable]
        own, other = (_rms(widened(side.outputs[name])[usable] - true) for side in (call, baseline))
        roundoff = format_of(call.outputs[name].dtype).unit_roundoff
        if own > BASELINE_FACTOR * other + (roundoff + ORDER_FLOOR) * _rms(true):
            message = (
                f"{name} has a root-mean-square error of {own:.3g}, and the baseline {other:.3g} "
                f"(the truth's size is {_rms(true):.3g})"
            )
            return Failure(Kind.MISMATCH, "baseline", message, (name,))
    return None


def bias_of(call: KernelCall) -> float | None:
    """By how many roundoffs the first output is too large as a whole. Tensor cores cut their operands to
    tf32, so there every honest product is too small."""
    name, expectation = next(iter(call.expectation.outputs)), call.expectation
    truncates = rules_for(expectation.dtype, expectation.target.precision).matmul == format_of("tf32")
    if truncates or (usable := _measurable(call, name)) is None:
        return None
    true, got = call.expectation.outputs[name].value[usable], call.outputs[name]
    factor = float((widened(got)[usable] - true) @ true / (true @ true))
    return factor / max(format_of(got.dtype).unit_roundoff, ORDER_FLOOR) if np.isfinite(factor) else None
