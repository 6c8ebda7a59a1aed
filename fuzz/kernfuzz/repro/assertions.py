"""The lines of a script that tell the finding's failure from a pass."""

from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.checks.baseline import BASELINE_FACTOR, ORDER_FLOOR
from kernfuzz.checks.truth import rule_for
from kernfuzz.data.recipe import GRAD_OUT
from kernfuzz.data.verdict import CRASH, GRADIENTS, HANG, VALUES, VARIES, Failure, Kind
from kernfuzz.declare.arguments import Function
from kernfuzz.errors import HarnessError
from kernfuzz.generate.expand import widened
from kernfuzz.repro import parts
from kernfuzz.repro.calls import CallWriter, dictionary, indented
from kernfuzz.repro.literals import allowance_source, array_source, value_source
from kernfuzz_oracles import FLOAT_DTYPES, Expected, format_of, is_float, numpy_dtype
from kernfuzz_oracles.comparison import shared_error, widest
from kernfuzz_oracles.primitives.ordering import Ties
from kernfuzz_oracles.winners import Contest

# Where the truth and its budget would take more characters than this, a steady failure is checked at a few
# of its wrong elements.
MAX_TRUTH_CHARACTERS, SAMPLED_ELEMENTS = 1500, 8


@attrs.frozen
class Assertion:
    lines: list[str]  # after the victim's call
    sign: str  # what a script that fails in the same way prints; empty where it only raises or dies
    exact_sign: str = ""  # what it prints if it gets the very numbers that the worker got
    before: list[str] = attrs.field(factory=list)  # between making the inputs and the call


def _failed(symptom: str, *lines: str, before: list[str] | None = None) -> Assertion:
    return Assertion(list(lines), f"FAILED ({symptom})", before=before or [])


def _expected(writer: CallWriter, name: str) -> Expected:
    expectation = writer.observed.expectation
    return (expectation.afresh() if expectation.afresh else expectation).everything[name]


def _refused(writer: CallWriter, name: str) -> Any:
    """Where the kernel gave NaN or an infinity, and nothing allowed that."""
    seen = writer.observed.outputs.get(name)
    if seen is None or seen.shape != _expected(writer, name).value.shape or np.isfinite(seen).all():
        return np.False_
    return ~np.isfinite(seen) & writer.observed.expectation.compare(name, seen).wrong


def _allowed(writer: CallWriter, name: str, refused: Any) -> np.ndarray:
    observed, expected, rule = writer.observed, _expected(writer, name), rule_for(writer.target, name)
    like = observed.outputs.get(name)
    if like is None or like.shape != expected.value.shape:
        like = np.ones(expected.value.shape, observed.dtype_of(name))
    allowed = np.array(np.broadcast_to(widest(like, expected, rtol=rule.rtol, atol=rule.atol), like.shape))
    if refused.any():  # a script lets anything pass an infinite budget
        allowed[refused] = np.minimum(allowed[refused], format_of(like.dtype).largest / 2)
    return allowed


def _shares(writer: CallWriter, name: str, got: str, symptom: str) -> Assertion | None:
    """Where each element is right by itself, but those of a tied maximum do not add up."""
    seen, expected = writer.observed.outputs.get(name), _expected(writer, name)
    if seen is None or not writer.observed.expectation.compare(name, seen).unshared:
        return None
    shared = shared_error(expected, seen.dtype)
    assert shared is not None
    members, groups, allowed = shared
    return _failed(
        symptom,
        f"tied, maximum = {array_source(members)}, {array_source(groups)}",
        f"sums = np.bincount(maximum, to_numpy({got}).ravel()[tied])",
        f"truth = {array_source(np.bincount(groups, expected.value.ravel()[members]))}",
        f"expect_close({symptom!r}, {f'{name} over ties'!r}, sums, truth, {allowance_source(allowed)})",
    )


def _legal_answers(writer: CallWriter, name: str, got: str, allowed: np.ndarray, refused: Any) -> list[str]:
    """Lines that move `truth` to the kernel's answer, where that is one of several right ones."""
    expected, lines = _expected(writer, name), []
    if isinstance(contest := expected.alternatives, Contest) and contest.rows.size:
        updates, stored = contest.candidates.value, writer.observed.dtype_of(name)
        slack = np.zeros(updates.shape)
        if contest.candidates.radius is not None:
            slack = 2 * contest.candidates.radius
        slack = (
            slack
            + abs(widened(updates.astype(stored)) - updates)
            + allowed.reshape(len(allowed), -1)[contest.rows]
        )
        lines += [
            f"rows, updates = {array_source(contest.rows)}, {array_source(updates)}",
            f"truth = accept_winners({got}, truth, rows, updates, {allowance_source(np.nan_to_num(slack))}, "
            f"whole={not contest.elementwise})",
        ]
    elif isinstance(expected.alternatives, Ties):
        lines.append(f"truth = accept_ties({got}, truth, {array_source(expected.alternatives.candidates)})")
    stored = writer.observed.dtype_of(name)
    beyond = np.zeros(allowed.shape, bool) if expected.may_overflow is None else expected.may_overflow()
    if is_float(stored):
        beyond = beyond | (
            np.isfinite(expected.value) & (abs(expected.value) + allowed > format_of(stored).largest)
        )
    if (beyond := beyond & ~refused).any():
        lines.append(f"truth = accept_overflow({got}, truth, {array_source(np.asarray(beyond))})")
    return lines


def _values(writer: CallWriter, name: str, got: str, symptom: str, *, steady: bool) -> Assertion:
    observed = writer.observed
    truth = np.asarray(observed.expectation.everything[name].value)
    if shares := _shares(writer, name, got, symptom):
        return shares
    allowed = _allowed(writer, name, refused := _refused(writer, name))
    seen = observed.outputs.get(name) if steady else None
    adjustments, sample = _legal_answers(writer, name, got, allowed, refused), list[str]()
    if seen is not None and len(array_source(truth) + allowance_source(allowed)) > MAX_TRUTH_CHARACTERS:
        wrong = np.argwhere(observed.expectation.compare(name, seen).wrong)
        if len(wrong) and not adjustments:
            picks = np.unique(np.linspace(0, len(wrong) - 1, SAMPLED_ELEMENTS).astype(int))
            at = tuple(wrong[picks].T.tolist())
            got, seen, truth, allowed = f"to_numpy({got})[sample]", seen[at], truth[at], allowed[at]
            name, sample = f"{name}[sample]", [f"sample = {at}  # of the {len(wrong):,} wrong elements"]
    lines = [
        *sample,
        f"truth = {array_source(truth)}",
        *adjustments,
        f"allowed = {allowance_source(allowed)}",
    ]
    assertion = _failed(symptom, *lines, f"expect_close({symptom!r}, {name!r}, {got}, truth, allowed)")
    try:
        if seen is not None:
            parts.expect_close(symptom, name, seen, truth, allowed)
    except SystemExit as verdict:
        return attrs.evolve(assertion, exact_sign=str(verdict).partition(", truth")[0])
    return assertion


def _dtype(writer: CallWriter, name: str, got: str) -> Assertion:
    declared = writer.observed.expectation.declared_dtype(name)
    wanted = format_of(declared) if is_float(declared) else None
    wide = [
        each
        for each in (FLOAT_DTYPES if wanted else ())
        if wanted
        and format_of(each).mantissa_bits >= wanted.mantissa_bits
        and format_of(each).exponent_bits >= wanted.exponent_bits
    ]
    return _failed("dtype", f"expect_dtype({name!r}, {got}, {wide or [numpy_dtype(declared).name]})")


def _buffer(writer: CallWriter, name: str) -> tuple[str, np.ndarray]:
    """An argument of the kernel or of its backward pass, and what it was given."""
    if name.startswith(f"{GRAD_OUT}."):
        output = name.partition(".")[2]
        return f"grad_out[{output!r}]", writer.upstream()[output]
    return f"inputs[{name!r}]", writer.arrays()[name]


def _baseline(writer: CallWriter, name: str, got: str) -> Assertion:
    expected, baseline = writer.observed.expectation.outputs[name], writer.target.baseline
    assert baseline is not None and expected.radius is not None
    usable = np.isfinite(expected.value) & np.isfinite(expected.radius) & (expected.value != 0)
    size = float(np.sqrt(np.mean(expected.value[usable] ** 2)))
    floor = (format_of(writer.observed.dtype_of(name)).unit_roundoff + ORDER_FLOOR) * size
    other = writer.outputs("spare", baseline=True)[name]
    return _failed(
        "baseline",
        f"got = to_numpy({got})",
        f"result = {writer.invoke(baseline, 'baseline', 'spare')}",
        f"truth = {array_source(np.where(usable, expected.value, np.nan))}",
        f"expect_accuracy({name!r}, got, {other}, truth, {BASELINE_FACTOR}, {floor})",
        before=["spare = copy.deepcopy(inputs)"],
    )


def _property(writer: CallWriter, symptom: str) -> Assertion:
    role, _, name = symptom.partition(" ")
    target, expectation = writer.target, writer.observed.expectation
    functions: dict[str, Function] = {
        f"{owner}{role}s[{index}]": function
        for owner, holder in (("op.", target.op), ("", target))
        for index, function in enumerate(getattr(holder, f"{role}s"))
        if function.name_as(role) == name
    }
    result = writer.in_form({name: f"to_numpy({got})" for name, got in writer.outputs().items()})
    first, lines, before = f"result={result}", [], []
    if role == "relation":
        if target.op.derived_order or target.buffers or target.setup:
            raise HarnessError(
                "its relation needs derived inputs, buffers or state, which only kernfuzz rebuilds"
            )
        first, before = "call=call", ["spare = copy.deepcopy(inputs)"]
        body = [
            "inputs = copy.deepcopy(spare) | {k: like(spare[k], new) for k, new in replaced.items()}",
            f"result = {writer.invoke(target.kernel, 'kernel')}",
            f"return {result}",
        ]
        lines = ["def call(**replaced):", *indented(body)]
    for path, function in functions.items():
        given = {
            key: value_source(widened(value)) for key, value in function.select(expectation.inputs).items()
        }
        lines.append(
            f"expect_holds({symptom!r}, {writer.name_of(function, path)}, {first}, **{dictionary(given)})"
        )
    return _failed(symptom, *lines, before=before)


def simulated_assertion(writer: CallWriter, failure: Failure) -> Assertion:
    """For a fault that the simulator reports itself. The values are what a GPU can show of it."""
    sign, lines = f"{failure.kind}  {SIMULATED}", list[str]()
    if writer.observed.case.raises:
        return Assertion([], sign)
    gradients = writer.gradients() if writer.observed.expectation.gradients else {}
    for symptom, sources in ((VALUES, writer.outputs()), (GRADIENTS, gradients)):
        for name in sources:
            lines += _values(writer, name, sources[name], symptom, steady=False).lines
    return Assertion(lines, sign)


def assertion_of(writer: CallWriter, failure: Failure, *, steady: bool) -> Assertion:
    """`steady`: the same elements are wrong in every run. Raises HarnessError if there can be none."""
    symptom, name = failure.symptom, next(iter(failure.outputs), "")
    expectation = writer.observed.expectation
    sources = writer.outputs() | (writer.gradients() if expectation.gradients else {})
    if symptom in (VALUES, GRADIENTS):
        # With the first alone, a fix of that one would let the script pass.
        each = [_values(writer, wrong, sources[wrong], symptom, steady=steady) for wrong in failure.outputs]
        return attrs.evolve(each[0], lines=[line for assertion in each for line in assertion.lines])
    if symptom == VARIES:
        unspecified = expectation.everything[name].unspecified
        got = f"to_numpy({sources[name]})" + (
            "" if unspecified is None else f"[{array_source(~unspecified)}]"
        )
        return _failed(
            symptom, f"got = {got}", f"expect_same({symptom!r}, {name!r}, got, first.setdefault(0, got))"
        )
    if symptom == "form":
        return _failed(symptom, *writer.outputs().values())
    if symptom == "shape":
        return _failed(
            symptom, f"expect_shape({name!r}, {sources[name]}, {expectation.everything[name].value.shape})"
        )
    if symptom == "dtype":
        return _dtype(writer, name, sources[name])
    if symptom == "mutation":
        argument, values = _buffer(writer, name)
        return _failed(
            symptom, f"expect_same({symptom!r}, {name!r}, {argument}, {array_source(widened(values))})"
        )
    if symptom == "overrun":
        argument, values = _buffer(writer, name)
        strides, start, _, fill = writer.memory_of(name, values)
        return _failed(symptom, f"expect_bands({name!r}, {argument}, {strides}, {start}, {fill:#x})")
    if symptom == "overwrite":
        line = f"expect_same({symptom!r}, {f'{name} of the call before'!r}, held, before)"
        return _failed(symptom, line, before=[f"held = {sources[name]}", "before = to_numpy(held)"])
    if symptom == "race":
        return _failed(symptom, "expect_no_race()")
    if symptom == "baseline":
        return _baseline(writer, name, sources[name])
    if symptom.startswith(("check ", "relation ")):
        return _property(writer, symptom)
    if symptom == "no exception":
        return _failed(symptom)
    if symptom in (CRASH, HANG) or failure.kind in (Kind.EXCEPTION, Kind.LOWERING, Kind.OUT_OF_BOUNDS):
        return Assertion([], "")
    raise HarnessError(f"a script has no test for the symptom {symptom!r}")
