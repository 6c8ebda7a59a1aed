"""The user's own checks and relations, and whether they could have failed."""

import linecache
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.truth import Expectation, in_form
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.options import Skip
from kernfuzz.errors import HarnessError, describe, user_line
from kernfuzz.generate.expand import widened
from kernfuzz.generate.profile import with_inputs
from kernfuzz.phase import Phase
from kernfuzz_oracles import Discard

# Noise of this size is no probability, no index and no usual activation.
NOISE = 1000

# What a check is given as a call's result.
Reading = Callable[[KernelCall], Any]


def _result(call: KernelCall, replaced: dict[str, np.ndarray] | None = None) -> Any:
    names, outputs = list(call.expectation.outputs), call.outputs | (replaced or {})
    return in_form(call.expectation.form, names, {name: widened(outputs[name]) for name in names})


def _with_noise_in(name: str) -> Reading:
    """The same noise in every call: a relation that any constant meets says nothing of the values."""

    def read(call: KernelCall) -> Any:
        got = widened(call.outputs[name])
        noise = np.asarray(np.random.default_rng(0).uniform(-NOISE, NOISE, got.shape))
        return _result(call, {name: noise > 0 if got.dtype.kind == "b" else noise.astype(got.dtype)})

    return read


def _recall(trial: Trial, replaced: dict[str, Any]) -> KernelCall:
    """The kernel called again, with some inputs replaced."""
    expectation, case, target = trial.call.expectation, trial.case, trial.call.expectation.target
    kept = {
        name: value
        for name, value in expectation.inputs.items()
        if name in case.recipe.arrays and name not in target.op.derived_order
    }
    other = with_inputs(target, Case(case.dense().recipe, kept, pinned=True), replaced)
    inputs = trial.caller.inputs_of(target, other)
    return trial.caller.call_aside(attrs.evolve(expectation, inputs=inputs), other, target.kernel)


def _holds(role: str, function: Function, expectation: Expectation, **first: Any) -> Failure | bool:
    """True if it held, and False if it does not apply to this case."""
    name = function.name_as(role)
    arguments = {key: widened(value) for key, value in function.select(expectation.inputs).items()}
    try:
        answer = function.function(**first, **arguments)
        if answer is None or (answers := np.asarray(answer)).all():
            return True
        detail = f"it returned {answers.item() if answers.size == 1 else False}"
    except Discard:
        return False
    except AssertionError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        text = " ".join(str(error).split())[:300] or linecache.getline(frame.f_code.co_filename, line).strip()
        detail = f"{text} (at {user_line(error)})"
    except (KernelRaised, Malformed, MemoryError, Skip):
        raise
    except BaseException as error:
        raise HarnessError(f"the {role} {name!r} raised {describe(error)}") from error
    return Failure(Kind.MISMATCH, f"{role} {name}", f"the {role} {name} fails: {detail}")


def _answers(trial: Trial, read: Reading) -> Iterator[Failure | bool]:
    expectation, target = trial.call.expectation, trial.call.expectation.target
    for function in (*target.op.checks, *target.checks):
        yield _holds("check", function, expectation, result=read(trial.call))
    for function in (*target.op.relations, *target.relations):
        yield _holds("relation", function, expectation, call=lambda **new: read(_recall(trial, new)))


def _notices_noise(trial: Trial, name: str) -> bool:
    """A check that passes noise in an output's place does not look at it: its assert may be missing."""
    try:
        return any(isinstance(answer, Failure) for answer in _answers(trial, _with_noise_in(name)))
    except (HarnessError, KernelRaised, Malformed):  # as when the noise is used as an index
        return True


def check_properties(trial: Trial) -> Failure | None:
    target, held = trial.call.expectation.target, False
    if not (target.checks or target.op.checks or target.relations or target.op.relations):
        return None
    with trial.caller.clock.during(Phase.TRUTH, then=Phase.CHECKING):
        for answer in _answers(trial, _result):
            if isinstance(answer, Failure):
                return answer
            held |= answer
        for name in trial.call.expectation.outputs.keys() - trial.covered if held else ():
            comparison = trial.comparisons[name]
            if comparison.judged < comparison.elements and _notices_noise(trial, name):
                trial.covered.add(name)
    trial.asserted = held and bool(trial.covered)
    return None
