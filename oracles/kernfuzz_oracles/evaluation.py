"""Running a truth on a case's inputs, for its outputs and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from .budget import tape
from .budget.ball import Ball, Node, constant_error, finite_peak, from_input, is_exact, radius_of
from .budget.regrouping import is_ordinary
from .budget.rules import CURRENT, Rules, Run, rules_for
from .errors import DeclarationError, Unfollowable
from .following.operands import lift
from .following.redirect import call_redirected
from .following.refusal import refused_by_library
from .following.tracked import Tracked
from .formats import is_float
from .precision import Precision

Result = TypeVar("Result")


@attrs.frozen(eq=False)
class Expected:
    """What one output, or one gradient, should be."""

    # float64, or the integers or booleans that the truth returned.
    value: np.ndarray
    # None when exact, and infinite where an element is not judged.
    radius: np.ndarray | None = None
    unspecified: np.ndarray | None = None
    # Other right answers: tied indices, or the updates that may win a row.
    alternatives: Any = None
    # The part of the radius that is choice and not rounding, which a plain tolerance must still allow.
    leeway: Callable[[], np.ndarray | None] | None = None
    # Where NaN and infinity are legal too, though a finite result must still be right.
    may_overflow: Callable[[], np.ndarray] | None = None
    # The radius if products are regrouped, or None where that cannot matter.
    regrouped: Callable[[], np.ndarray | None] | None = None


@attrs.frozen(eq=False)
class _Call:
    truth: Callable[..., Any]
    inputs: Mapping[str, Any]
    dtype: str
    precision: Precision | None
    wrt: tuple[str, ...]
    _regrouped: dict[str, Ball] = attrs.Factory(dict)

    def rules(self, *, regrouped: bool = False) -> Rules:
        return rules_for(self.dtype, self.precision, regrouped)

    def outputs(self, run: Run) -> tuple[str, dict[str, Ball]]:
        def forward() -> tuple[str, dict[str, Ball]]:
            given = {name: _given(thing, run) for name, thing in self.inputs.items()}
            return _named(self.truth(**given) if run.plain else call_redirected(self.truth, given), run)

        return _within(run, forward)

    def regrouped_radius(self, name: str) -> np.ndarray | None:
        if not self._regrouped and not is_ordinary(self.inputs.values()):
            self._regrouped.update(self.outputs(Run(self.rules(regrouped=True)))[1])
        ball = self._regrouped.get(name)
        return None if ball is None or is_exact(ball) else ball.radius


@attrs.frozen(eq=False)
class _Recording:
    """A call of the truth with a tape."""

    run: Run
    steps: list[Node]
    outputs: dict[str, Ball]
    leaves: list[Node]


@attrs.frozen(eq=False)
class Evaluation:
    """The truth of one case."""

    form: str
    outputs: dict[str, Expected]
    _call: _Call
    _recordings: dict[Rules, _Recording] = attrs.Factory(dict)
    # Where the truth acted on a value within its radius of a threshold, which leaves nothing judged.
    doubt: str = attrs.field(default="", kw_only=True)

    def gradients(self, grad_out: Mapping[str, np.ndarray]) -> dict[str, Expected]:
        """The gradient of each input in `wrt`, given those of the outputs by name."""
        for name, grad in grad_out.items():
            if name not in self.outputs or np.shape(grad) != self.outputs[name].value.shape:
                shapes = {name: output.value.shape for name, output in self.outputs.items()}
                raise ValueError(
                    f"grad_out[{name!r}] has shape {np.shape(grad)}, but the outputs are {shapes}"
                )
        rules, exactly = self._call.rules(), rules_for("float64", None)
        # In float64 next to nothing is rounding, so what radius is left belongs to kinks and ties.
        kinks = functools.cache(lambda: self._pull_back(grad_out, exactly, exactly.limit))
        # Autograd keeps every gradient on the way in the case's dtype, and float16's range is short.
        narrow = functools.cache(lambda: self._pull_back(grad_out, rules, rules.saved_largest))

        regrouped = functools.cache(
            lambda: self._pull_back(grad_out, self._call.rules(regrouped=True), rules.limit)
        )
        given = [*self._call.inputs.values(), *grad_out.values()]

        def expected(name: str, ball: Ball) -> Expected:
            return Expected(
                ball.value,
                ball.radius,
                leeway=lambda: kinks()[name].radius,
                may_overflow=lambda: np.isinf(radius_of(narrow()[name])) | self._is_extreme(grad_out),
                regrouped=lambda: None if is_ordinary(given) else regrouped()[name].radius,
            )

        return {
            name: expected(name, ball) for name, ball in self._pull_back(grad_out, rules, rules.limit).items()
        }

    def _is_extreme(self, grad_out: Mapping[str, np.ndarray]) -> bool:
        """A fused backward pass may sum products of the gradient and the raw inputs before it normalises.

        It may also multiply before it divides, as in grad · eˣ / (eˣ + 1), and gets half the range for that.
        """
        rules = self._call.rules()
        arrays = [
            array
            for array in (*self._call.inputs.values(), *grad_out.values())
            if isinstance(array, np.ndarray) and is_float(array.dtype)
        ]
        product = math.prod(max(float(finite_peak(array.astype(np.float64))), 1.0) for array in arrays)
        longest = max(max(array.shape, default=1) for array in arrays)
        upstream = max((finite_peak(np.asarray(grad, np.float64)) for grad in grad_out.values()), default=0.0)
        beyond = product * longest > rules.limit or upstream > math.sqrt(rules.limit)
        return self._recordings[rules].run.reads_output and beyond

    def _pull_back(self, grad_out: Mapping[str, np.ndarray], rules: Rules, limit: float) -> dict[str, Ball]:
        if rules not in self._recordings:
            self._recordings[rules] = _record(self._call, rules)
        recording = self._recordings[rules]
        recording.run.gradient_limit = limit

        def backward() -> dict[str, Ball]:
            given = [(recording.outputs[name], np.asarray(grad)) for name, grad in grad_out.items()]
            balls = tape.gradients(recording.steps, given, recording.leaves)
            return {
                name: _settled(ball, recording.run) for name, ball in zip(self._call.wrt, balls, strict=True)
            }

        return _within(recording.run, backward)


def _within(run: Run, action: Callable[[], Result]) -> Result:
    outer, CURRENT.run = CURRENT.run, run
    try:
        with np.errstate(all="ignore"):
            return action()
    except ValueError as error:
        # numpy hides what stopped it from storing an element.
        if isinstance(error.__cause__, Unfollowable):
            raise error.__cause__ from None
        raise
    except TypeError as error:
        if Tracked.__name__ not in str(error):
            raise
        raise refused_by_library(error) from error
    finally:
        CURRENT.run = outer


def _given(thing: Any, run: Run) -> Any:
    """An input as the truth sees it: its own copy."""
    if isinstance(thing, np.ndarray):
        if not is_float(thing.dtype):
            return thing.copy()
        return thing.astype(np.float64) if run.plain else Tracked(from_input(thing, run.rules))
    if isinstance(thing, dict):
        return {key: _given(value, run) for key, value in thing.items()}
    if type(thing) in (tuple, list):
        return type(thing)(_given(item, run) for item in thing)
    return thing


def _named(returned: Any, run: Run) -> tuple[str, dict[str, Ball]]:
    if isinstance(returned, dict):
        form, named = "dict", returned
    elif isinstance(returned, tuple | list):
        form, named = "tuple", {f"out{index}": item for index, item in enumerate(returned)}
    else:
        form, named = "array", {"out": returned}
    balls = {name: _output(name, item, run) for name, item in named.items() if item is not None}
    if not balls:
        raise DeclarationError(f"the truth returned {returned!r}; it must return at least one array")
    return form, balls


def _output(name: Any, item: Any, run: Run) -> Ball:
    if not isinstance(name, str):
        raise DeclarationError(f"the truth returned a dict with the key {name!r}; its keys must be strings")
    if isinstance(item, Tracked):
        return item.read()
    if isinstance(item, np.ndarray | np.generic | int | float):
        array = np.asarray(item)
        if is_float(array.dtype):
            return Ball(array.astype(np.float64), constant=not run.plain)
        if array.dtype.kind in "biu":
            return Ball(array)
        if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], float | Tracked):
            return lift(array)
    what = f"an array of {item.dtype}" if isinstance(item, np.ndarray) else f"a {type(item).__name__}"
    raise DeclarationError(
        f"the truth returned {what} for {name!r}; it must return a real array or number, "
        "or a flat tuple or dict of them"
    )


def _settled(ball: Ball, run: Run) -> Ball:
    """An output's value and radius as arrays, with nothing that was only for later steps."""
    value = np.asarray(ball.value)
    if run.doubt:
        return Ball(value, np.full(value.shape, np.inf))
    if ball.constant and value.dtype.kind == "f" and not run.plain:
        # Floats made of integers alone, as a mean of counts is, may be round numbers by accident.
        return Ball(value, np.asarray(constant_error(value, run.rules) * (abs(value) != 1) + run.spilled))
    return Ball(value, None if is_exact(ball) else np.asarray(ball.radius), alternatives=ball.alternatives)


def _record(call: _Call, rules: Rules) -> _Recording:
    """The truth is run again for its gradients, because on a tape a comparison on its boundary is a kink."""
    steps: list[Node] = []
    run = Run(rules, tape=steps)

    def forward() -> _Recording:
        inputs = _given(dict(call.inputs), run)
        leaves = [Node(inputs[name].shape, []) for name in call.wrt]
        for name, leaf in zip(call.wrt, leaves, strict=True):
            inputs[name].read().node = leaf
        _, outputs = _named(call_redirected(call.truth, inputs), run)
        run.tape = None
        return _Recording(run, steps, outputs, leaves)

    return _within(run, forward)


def evaluate(
    truth: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    dtype: str,
    precision: Precision | None = None,
    wrt: Iterable[str] = (),
    plain: bool = False,
) -> Evaluation:
    """Call `truth(**inputs)` in float64, following how far an honest kernel of that precision may be off.

    With `plain` the truth gets ordinary arrays, and its outputs have no radii.
    """
    call = _Call(truth, inputs, dtype, precision, tuple(wrt))
    for name in call.wrt:
        if not isinstance(inputs.get(name), np.ndarray) or not is_float(inputs[name].dtype):
            raise DeclarationError(
                f"there is no gradient for {name!r}, which is not a float array among the inputs"
            )
    run = Run(rules_for("float64", None) if plain else call.rules(), plain=plain)
    form, balls = call.outputs(run)
    outputs = {}
    for name, ball in balls.items():
        free = np.isinf(ball.radius) if run.has_unspecified and ball.radius is not None else None
        ball = _settled(ball, run)
        regrouped = None if plain else functools.partial(call.regrouped_radius, name)
        outputs[name] = Expected(ball.value, ball.radius, free, ball.alternatives, regrouped=regrouped)
    return Evaluation(form, outputs, call, doubt=run.doubt)
