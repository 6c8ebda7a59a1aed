"""Checks on outputs and gradients: shape, dtype, and each element against its budget."""

import hashlib
from typing import Any

import numpy as np

from kernfuzz.checks.call import KernelCall, holds
from kernfuzz.checks.trial import Trial, specified
from kernfuzz.checks.truth import rule_for
from kernfuzz.data.verdict import GRADIENTS, VALUES, VARIES, Failure, Kind
from kernfuzz_oracles import Comparison, is_float
from kernfuzz_oracles.budget import CONFIRMING

# Wrong values are compared to five bits: stale data changes more than that, and a reordered sum less.
DAMAGE_LEVELS = 32


def check_form(trial: Trial) -> Failure | None:
    call = trial.call
    expectation = call.expectation
    for name, got in call.outputs.items():
        kind = Kind.GRADIENT if name in expectation.gradients else Kind.MISMATCH
        true, declared = expectation.everything[name].value, expectation.declared_dtype(name)
        if got.shape != true.shape:
            message = f"{name} has the shape {list(got.shape)}, and the truth {list(true.shape)}"
            return Failure(kind, "shape", message, (name,))
        if is_float(true.dtype) and is_float(declared):
            narrow = not holds(got.dtype, declared) if is_float(got.dtype) else name in expectation.grad_out
        else:
            narrow = not is_float(declared) and rule_for(expectation.target, name).dtype not in (
                None,
                got.dtype.name,
            )
        if narrow:
            advice = f'; if that is intended, add outputs={{"{name}": kf.Output(dtype="{got.dtype.name}")}}'
            relation = "narrower than" if is_float(declared) else "not"
            message = f"{name} is {got.dtype.name}, {relation} the declared {declared}{advice}"
            return Failure(kind, "dtype", message, (name,), advice=advice)
    return None


def _number(value: Any, digits: int) -> str:
    return f"{float(value):.{digits}g}" if is_float(value.dtype) else str(value)


def _worst_element(name: str, got: np.ndarray, true: np.ndarray, comparison: Comparison) -> str:
    index = comparison.worst or ()
    place = f"{name}{[int(axis) for axis in index]}" if index else name
    # Enough for two digits of the error.
    error, size = abs(float(got[index]) - float(true[index])), abs(float(true[index]))
    digits = next((n for n in (6, 9) if not error < size * 10.0 ** (1.5 - n)), 17)
    allowed = float(np.broadcast_to(comparison.allowed, got.shape)[index])
    margin = f" ± {allowed:.2g}" if 0 < allowed < np.inf else ""
    count = f"{np.count_nonzero(comparison.wrong):,} of {got.size:,} wrong"
    return f"{place} = {_number(got[index], digits)}, truth {_number(true[index], digits)}{margin} ({count})"


def check_values(trial: Trial) -> Failure | None:
    if trial.is_close:
        return None
    call, comparisons, expectation = trial.call, trial.comparisons, trial.call.expectation
    wrong = [name for name, comparison in comparisons.items() if comparison.failed]
    wrong = [
        name for name in wrong if name in expectation.outputs
    ] or wrong  # a wrong forward spoils gradients
    if not wrong:
        return None
    name, comparison = wrong[0], comparisons[wrong[0]]
    message = _worst_element(name, call.outputs[name], expectation.everything[name].value, comparison)
    if comparison.unshared:
        message += "; the gradients of the elements that tie for this maximum do not add up to the whole"
    elif comparison.estimated and comparison.nonfinite:
        message += f"; the truth stays finite there in {CONFIRMING} noisy reruns"
    elif comparison.estimated:
        message += f"; the ± is an estimate, confirmed by {CONFIRMING} noisy reruns"
    if name in expectation.gradients:
        note = "; the backward pass gave no gradient for it" if name in call.unlinked else ""
        return Failure(Kind.GRADIENT, GRADIENTS, message + note, tuple(wrong))
    if comparison.mixed:
        return Failure(Kind.RACE, VALUES, f"{message}; a row mixes several updates", tuple(wrong))
    return Failure(Kind.NONFINITE if comparison.nonfinite else Kind.MISMATCH, VALUES, message, tuple(wrong))


def check_determinism(trial: Trial) -> Failure | None:
    if not trial.varied:
        return None
    target = trial.call.expectation.target
    rules = {name: rule_for(target, name).deterministic for name in trial.varied}
    strict = tuple(name for name, rule in rules.items() if (target.deterministic if rule is None else rule))
    if not strict:
        return None
    message = f"{', '.join(strict)} differs between identical calls, though each result is within the budget"
    return Failure(Kind.NONDETERMINISTIC, VARIES, message, strict)


def digest_of(call: KernelCall) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for name, got in call.outputs.items():
        digest.update(specified(call.expectation, name, got).tobytes())
    return digest.hexdigest()


def damage_of(call: KernelCall, comparisons: dict[str, Comparison]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for name, comparison in comparisons.items():
        if comparison.failed:
            mantissa, exponent = np.frexp(call.outputs[name][comparison.wrong].astype(np.float64))
            coarse = np.nan_to_num(np.ldexp(np.round(mantissa * DAMAGE_LEVELS), exponent) + 0.0, nan=0.5)
            digest.update(np.ascontiguousarray(comparison.wrong).tobytes() + coarse.tobytes())
    return digest.hexdigest()
