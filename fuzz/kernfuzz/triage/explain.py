"""Explaining a wrong result by testing other truths against it. This runs in the worker that produced it."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.poison import FILLS
from kernfuzz.checks.call import KernelCall
from kernfuzz.checks.runner import Runner
from kernfuzz.checks.truth import Expectation, expect
from kernfuzz.data.finding import Explanation
from kernfuzz.data.recipe import GRAD_OUT, Call, Case
from kernfuzz.declare.inputs import Indices, Tensor
from kernfuzz.declare.sizes import Dim
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.phase import Phase
from kernfuzz.shrink.resize import keeping
from kernfuzz.triage import regions
from kernfuzz.triage.looser import looser_precisions, source_of
from kernfuzz_oracles import Comparison, Discard, Expected, Precision, compare, format_of, is_float
from kernfuzz_oracles.expected import ask

# Each hypothesis costs a truth.
HYPOTHESIS_SECONDS = 3.0
MAX_CULPRITS = 4
HEAT_CEILING = 1e6
OVERFLOWED = (
    "a step of the truth is beyond float16's range here, so a reference in float16 may overflow too: "
    "keep that step in float32, or narrow the inputs with kf.Input(low=..., high=...)"
)


def frozen_case(expectation: Expectation, case: Case) -> Case:
    """The case with every generated array as a literal."""
    derived = expectation.target.op.derived_order
    literals = {n: v for n, v in expectation.inputs.items() if isinstance(v, np.ndarray) and n not in derived}
    literals |= {f"{GRAD_OUT}.{name}": values for name, values in expectation.grad_out.items()}
    return attrs.evolve(case, literals=case.literals | literals)


@attrs.frozen
class _Subject:
    runner: Runner
    call: KernelCall
    case: Case
    output: str

    def against(
        self, case: Case, inputs: dict[str, Any] | None = None, precision: Precision | None = None
    ) -> Comparison | None:
        """The result judged by the truth of another case; None if that has no truth or another shape."""
        target, got = self.call.expectation.target, self.call.outputs[self.output]
        try:
            with self.runner.clock.during(Phase.TRUTH):
                other = expect(target, case, inputs or self.runner.inputs_of(target, case), precision)
        except Exception:  # a mixture of two cases need not be a legal input
            return None
        return (
            other.compare(self.output, got)
            if other.everything[self.output].value.shape == got.shape
            else None
        )


def _stale_candidates(subject: _Subject, history: Sequence[Call]) -> Iterator[tuple[str, dict[str, Any]]]:
    """This call's inputs with one of an earlier call's in its place; then with all of them."""
    own = subject.call.expectation.inputs
    for number, earlier in list(enumerate(history, 1))[: -MAX_CULPRITS - 1 : -1]:
        theirs = subject.runner.inputs_of(subject.runner.targets[earlier.target], earlier.case)
        source = f"call {number} ({earlier.target})"
        swaps = {}
        for name, value in own.items():
            for other in sorted(theirs, key=lambda other: other != name):  # the namesake first
                old = theirs[other]
                if not isinstance(value, np.ndarray):
                    if other == name and not isinstance(old, np.ndarray) and old != value:
                        swaps[name] = old
                        yield f"{name} of {source}", own | {name: old}
                elif (
                    isinstance(old, np.ndarray)
                    and old.ndim == value.ndim
                    and is_float(old.dtype) == is_float(value.dtype)
                ):
                    for view in (old, old.T) if old.ndim == 2 else (old,):
                        if all(have >= need for have, need in zip(view.shape, value.shape, strict=True)):
                            swapped = view[tuple(map(slice, value.shape))].astype(value.dtype)
                            swaps.setdefault(name, swapped)
                            place = "" if other == name else f", in place of {name}"
                            yield f"{other} of {source}{place}", own | {name: swapped}
        yield f"all the inputs of {source}", own | swaps


def _added_to(subject: _Subject, earlier: Call) -> Comparison | None:
    """The result judged as a sum with an earlier call's, which an accumulator that is never cleared gives."""
    own, target = subject.call.expectation.everything[subject.output], subject.runner.targets[earlier.target]
    try:
        with subject.runner.clock.during(Phase.TRUTH):
            inputs = subject.runner.inputs_of(target, earlier.case)
            old = expect(target, earlier.case, inputs).everything.get(subject.output)
    except Discard:
        return None
    got = subject.call.outputs[subject.output]
    if old is None or old.value.shape != got.shape:
        return None
    if got.dtype.kind in "iu":  # counts
        return compare(got, Expected(np.asarray(own.value + old.value), None))
    if not is_float(got.dtype):
        return None
    rounding = format_of(got.dtype).unit_roundoff * (np.abs(own.value) + np.abs(old.value))
    radius = rounding + sum(each.radius for each in (own, old) if each.radius is not None)
    return compare(got, Expected(np.asarray(own.value + old.value, np.float64), np.asarray(radius)))


def _stale_hypotheses(subject: _Subject, history: Sequence[Call]) -> Iterator[tuple[str, Comparison | None]]:
    for text, inputs in _stale_candidates(subject, history):
        yield f"computed from {text}", subject.against(subject.case, inputs)
    for number, earlier in list(enumerate(history, 1))[-1:]:
        yield f"added to the result of call {number} ({earlier.target})", _added_to(subject, earlier)


def _stale(subject: _Subject, history: Sequence[Call], wrong: np.ndarray) -> tuple[np.ndarray, str] | None:
    best: tuple[int, np.ndarray, str] | None = None
    telling = wrong & (subject.call.outputs[subject.output] != 0)  # a zero matches too many truths
    for text, comparison in _stale_hypotheses(subject, history):
        if comparison is not None and comparison.judged:
            explained = int(np.count_nonzero(telling & ~comparison.wrong))
            if explained > (best[0] if best else np.count_nonzero(telling) // 4):
                best = (explained, ~comparison.wrong, text)
    return best[1:] if best else None


def _excludes(comparison: Comparison, true: np.ndarray, wrong: np.ndarray) -> bool:
    allowed, gap = comparison.allowed[wrong], abs(comparison.value[wrong].astype(np.float64) - true[wrong])
    return bool(np.isfinite(allowed).all() and not (gap <= allowed).all())


def _updates(subject: _Subject, wrong: np.ndarray) -> tuple[str, int]:
    """Whether one update of a scatter, left out or applied twice, gives what the kernel gave."""
    target, deadline = subject.call.expectation.target, time.monotonic() + HYPOTHESIS_SECONDS
    case = attrs.evolve(frozen_case(subject.call.expectation, subject.case), pinned=True)
    space, true = space_of(target, NO_MEMORY_LIMIT), subject.call.expectation.everything[subject.output].value
    for name, spec in target.inputs.items():
        if not isinstance(spec, Indices) or len(spec.shape) != 1 or not isinstance(dim := spec.shape[0], Dim):
            continue
        rows, every = case.literals[name], np.arange(case.recipe.dims[dim.name])
        _, slots, counts = np.unique(rows, return_inverse=True, return_counts=True)
        carried = any(isinstance(other, Tensor) and dim in other.shape for other in target.inputs.values())
        if not carried and len(counts) == len(rows):  # a table of pages, say, and no scatter
            continue
        matches: list[tuple[str, int]] = []
        for update in every[np.argsort(-counts[slots], kind="stable")]:
            for fate, kept in (
                ("lost", np.delete(every, update)),
                ("applied twice", np.insert(every, update, update)),
            ):
                comparison = (
                    subject.against(keeping(case, space, dim.name, kept))
                    if time.monotonic() < deadline
                    else None
                )
                # A variation so loosely judged that the right result matches it too explains nothing.
                if comparison and not comparison.wrong[wrong].any() and _excludes(comparison, true, wrong):
                    matches.append((fate, int(update)))
        if matches:
            fate, first = matches[0]
            same = [str(update) for other, update in matches if other == fate]
            which = (
                f"update {first}"
                if len(same) == 1
                else f"one of the updates {', '.join(same[:6])}{', ...' * (len(same) > 6)}"
            )
            return (
                f"{which} ({name}[{first}] = {rows[first]}) was {fate}: that is more than a reordering",
                len(matches),
            )
    return "", 0


def _passes_under(subject: _Subject, precision: Precision) -> bool:
    comparison = subject.against(subject.case, subject.call.expectation.inputs, precision)
    return comparison is not None and not comparison.failed


def _looser_precision(subject: _Subject) -> Precision | None:
    """One under which the result passes."""
    offers = looser_precisions(subject.call.expectation.target, subject.case.recipe)
    return next((precision for precision in offers if _passes_under(subject, precision)), None)


def _overflowed(subject: _Subject, wrong: np.ndarray) -> bool:
    """Whether every wrong element is NaN or infinite behind a step of the truth that float16 cannot hold."""
    if (
        subject.case.recipe.dtype != "float16"
        or np.isfinite(subject.call.outputs[subject.output][wrong]).any()
    ):
        return False
    expectation = subject.call.expectation
    expected = (expectation.afresh() if expectation.afresh else expectation).everything[subject.output]
    return bool(np.broadcast_to(ask(expected, "past float16"), wrong.shape)[wrong].all())


def _heat(got: np.ndarray, true: np.ndarray, comparison: Comparison) -> list[list[float]]:
    ratio = np.abs(got.astype(np.float64) - true) / comparison.allowed
    ratio = np.where(
        comparison.wrong, np.nan_to_num(ratio, nan=HEAT_CEILING), np.minimum(np.nan_to_num(ratio), 1)
    )
    ratio = np.where(comparison.wrong, np.maximum(ratio, 1.1), ratio)  # still above 1 at two digits
    matrix = regions.as_matrix(np.minimum(ratio, HEAT_CEILING))
    height, width = -(-matrix.shape[0] // regions.MAP_ROWS), -(-matrix.shape[1] // regions.MAP_COLUMNS)
    return [
        [float(f"{value:.2g}") for value in row] for row in regions.pooled(np.maximum, matrix, height, width)
    ]


def _first_wrong(runner: Runner, calls: Sequence[Call]) -> tuple[_Subject, Comparison] | None:
    call = runner.latest
    for name, got in call.outputs.items() if call else ():
        assert call is not None
        comparable = got.shape == call.expectation.everything[name].value.shape
        if comparable and (comparison := call.expectation.compare(name, got)).failed:
            return _Subject(runner, call, calls[-1].case, name), comparison
    return None


def traces_to_history(runner: Runner, calls: Sequence[Call]) -> bool:
    """Whether the latest result is computed from an input of one of the earlier calls."""
    with np.errstate(all="ignore"):
        found = _first_wrong(runner, calls)
        return found is not None and _stale(found[0], calls[:-1], np.asarray(found[1].wrong)) is not None


def is_a_running_sum(runner: Runner, calls: Sequence[Call]) -> bool:
    """Whether each wrong element of the latest result is the right one added to the previous call's."""
    with np.errstate(all="ignore"):
        if (found := _first_wrong(runner, calls)) is None:
            return False
        as_a_sum = _added_to(found[0], calls[-2])
        return as_a_sum is not None and not np.any(as_a_sum.wrong & found[1].wrong)


def is_excused(runner: Runner, call: Call, precision: Precision) -> bool:
    """Whether the latest result's first wrong output passes under that precision."""
    with np.errstate(all="ignore"):
        found = _first_wrong(runner, [call])
        return found is not None and _passes_under(found[0], precision)


def wrong_elements(runner: Runner, call: Call) -> tuple[str, np.ndarray] | None:
    """The latest result's first wrong output, and where it is wrong."""
    with np.errstate(all="ignore"):
        found = _first_wrong(runner, [call])
        return found and (found[0].output, np.asarray(found[1].wrong))


def explain(runner: Runner, calls: Sequence[Call], may_be_unwritten: bool) -> Explanation:
    """Of the call that the worker has just run, which is the last of `calls`."""
    with np.errstate(all="ignore"):
        if (found := _first_wrong(runner, calls)) is None:
            return Explanation()
        subject, comparison = found
        call, name = subject.call, subject.output
        got = call.outputs[name]
        wrong = np.asarray(comparison.wrong)
        masks = {regions.CORRECT: ~wrong, regions.ZERO: np.asarray(got == 0)}
        if may_be_unwritten and call.recipe.poison != "zero":
            poison = np.frombuffer(bytes([FILLS[call.recipe.poison]]) * got.itemsize, f"u{got.itemsize}")[0]
            masks[regions.UNWRITTEN] = np.asarray(got.view(poison.dtype) == poison)
        notes, updates, precision = [], 0, ""
        if stale := _stale(subject, calls[:-1], wrong):
            masks[regions.STALE] = stale[0]
            notes.append(f"stale: {stale[1]}")
        elif not comparison.mixed and len(calls) == 1:
            # A loose enough budget admits a NaN too, but rounding is not what produced it.
            if np.isfinite(got[wrong]).all() and (looser := _looser_precision(subject)):
                precision = source_of(looser)
            update, updates = _updates(subject, wrong)
            notes += [update] if update else []
            notes += [OVERFLOWED] if _overflowed(subject, wrong) else []
        lines, picture = regions.describe_regions(name, masks)
        heat = _heat(got, comparison.value, comparison)
    return Explanation(lines + notes, picture, heat, precision, updates)
