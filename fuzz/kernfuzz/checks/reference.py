"""Running the user's reference as a kernel. A candidate is not blamed for what its reference does too."""

import contextlib

import attrs
import numpy as np

from kernfuzz.backends.references import Native, native_of, open_framework
from kernfuzz.backends.watching import disregarding
from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.caller import Caller
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.truth import Expectation
from kernfuzz.checks.values import check_form, check_values
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import Kind, Outcome, Verdict
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import headline

_WRONG_VALUES = (Kind.MISMATCH, Kind.NONFINITE)
OUTSIDE, FAILS_TOO = "implied, as the reference gives NaN", "implied, as the reference fails too"
BUFFERS = "a module's buffers keep their dtype: if they are the cause, convert the module first"


def _native(target: Target) -> Native | None:
    """A declared numpy truth is written for float64. A paired one is somebody's reference."""
    truth = target.op.truth.function
    return native_of(truth) or (Native("numpy", truth) if target.paired else None)


def call_of_reference(
    caller: Caller, expectation: Expectation, case: Case, *, backward: bool
) -> KernelCall | None:
    """On the case's inputs in their own dtypes. None if there is no such reference. Raises as a call does."""
    target = expectation.target
    if (native := _native(target)) is None:
        return None
    twin = attrs.evolve(
        target,
        backend=native.backend,
        kernel=attrs.evolve(target.op.truth, function=native.function),
        declared_backward=None,
        setup=None,
        buffers={},
        requires=(),
    )
    by_autodiff = backward and native.backend != "numpy" and not target.op.declared_vjp
    with (
        disregarding(),
        caller.backend_of(twin).running(case.recipe.dtype, False),
        open_framework(native.backend).vocabulary(),
    ):
        call = caller.placed(attrs.evolve(expectation, target=twin), case.dense())
        call.run(twin.kernel, backward=by_autodiff)
    return call


def _skip_if_raised_too(message: str, caller: Caller, expectation: Expectation, case: Case) -> None:
    """`kf.pair` has screened the inputs, but only forward and in the example's dtypes."""
    paired = expectation.target.paired
    assert paired is not None
    try:
        with contextlib.suppress(Malformed, Skip):
            call_of_reference(caller, expectation, case, backward=True)
    except KernelRaised as raised:
        if (theirs := headline(raised.error)) in (message, message.rpartition(" (at ")[0]):
            advice = f"; {BUFFERS}" if paired.wiring.parameters else ""
            skip(f"in {case.recipe.dtype} the reference too raises {theirs}{advice}")


def _differs_only_where_undefined(call: KernelCall) -> bool:
    """Where the truth makes NaN of finite inputs, as a softmax over no key or a division of 0 by 0 does."""
    expectation = call.expectation
    if not all(
        np.isfinite(each).all() for each in expectation.inputs.values() if isinstance(each, np.ndarray)
    ):
        return False
    wrong = {name: expectation.compare(name, call.outputs[name]).wrong for name in expectation.outputs}
    return all(np.isnan(out.value[wrong[name]]).all() for name, out in expectation.outputs.items())


def unless_shared(
    verdict: Verdict, call: KernelCall | None, caller: Caller, expectation: Expectation, case: Case
) -> Verdict:
    """`call` is the one that was judged, if it returned."""
    if expectation.target.paired and verdict.failure:
        if verdict.failure.kind is Kind.EXCEPTION:
            _skip_if_raised_too(verdict.failure.message, caller, expectation, case)
        # Nobody declared such inputs legal: they were inferred.
        elif verdict.failure.kind is Kind.NONFINITE and call and _differs_only_where_undefined(call):
            return Verdict(Outcome.DISCARDED, OUTSIDE)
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
