"""Running a truth on a case's inputs, for its outputs and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from .budget import Budget, Results
from .errors import DeclarationError, Unfollowable
from .excuses import Excuses
from .expected import Expected
from .following.complex_array import Complex
from .following.folding import lost_in
from .following.operands import cells_in, lift
from .following.redirect import call_redirected
from .following.refusal import refused_by_library
from .following.tracked import Tracked
from .formats import FLOAT32, is_float
from .graph.node import Graph, Node, current, recording
from .graph.rules import rules_for
from .options import Pairs, moved_options, with_rounded_options
from .precision import Precision
from .primitives import leaves
from .readings.bound import varied
from .readings.gradients import gradients


@attrs.frozen(eq=False)
class Setting:
    """What the engine knows of a case besides its inputs."""

    # The names of the inputs whose values the fuzzer drew.
    drawn: Collection[str] = ()
    # The dtype that an output is stored in, by its name.
    dtype_of: Callable[[str], str] | None = None
    most_bytes: float = math.inf
    most_steps: float = math.inf


@attrs.frozen(eq=False)
class _Recording:
    graph: Graph
    outputs: Results
    # The float arrays among the inputs, those that the fuzzer drew, and those whose gradients are wanted.
    inputs: dict[str, Node]
    drawn: list[Node]
    wrt: tuple[str, ...]
    setting: Setting

    def excuses(self, results: Results, wrt: Iterable[str] = ()) -> Excuses:
        sources = {name: self.inputs[name] for name in wrt}
        return Excuses(results, self.outputs, sources, self.drawn, self.setting.dtype_of)


@attrs.frozen(eq=False)
class Evaluation:
    """The truth of one case. `outputs` has an `Expected` by the name of each."""

    form: str
    outputs: dict[str, Expected]
    _call: Callable[[], _Recording]
    _recordings: dict[Any, Any] = attrs.Factory(dict)  # unused, but the released constructor takes it
    # Where the truth acted on a value within its radius of a threshold, which leaves nothing judged.
    doubt: str = attrs.field(default="", kw_only=True)
    # Whether it allows stores to one element to land in any order.
    any_order: bool = attrs.field(default=False, kw_only=True)
    # The inputs as they are if a kernel rounds an option, and the truth of such inputs.
    _rounded: tuple[Pairs, Callable[..., Evaluation]] | None = attrs.field(default=None, kw_only=True)

    def gradients(self, grad_out: Mapping[str, np.ndarray]) -> dict[str, Expected]:
        """The gradient of each input in `wrt`, given those of the outputs by name."""
        for name, grad in grad_out.items():
            if name not in self.outputs or np.shape(grad) != self.outputs[name].value.shape:
                shapes = {name: output.value.shape for name, output in self.outputs.items()}
                raise ValueError(
                    f"grad_out[{name!r}] has shape {np.shape(grad)}, but the outputs are {shapes}"
                )
        call = self._call()
        # A graph of its own counts the bytes anew for each upstream gradient.
        graph = attrs.evolve(call.graph, known=None)
        with recording(graph):
            given = [(call.outputs.targets[name], np.asarray(grad)) for name, grad in grad_out.items()]
            nodes = gradients(given, [call.inputs[name] for name in call.wrt])
        targets, rules = dict(zip(call.wrt, nodes, strict=True)), varied(graph.rules, kinks=True)
        results = Results(targets, rules, decided_by_estimate=graph.estimates > 0)
        if graph.doubt or graph.gradient_doubt:
            return {name: _unjudged(node) for name, node in results.targets.items()}
        excuses = call.excuses(results, call.wrt)
        expected = {name: _expected(excuses, name) for name in call.wrt}
        if self._rounded is None:
            return expected
        pairs, again = self._rounded
        return with_rounded_options(expected, pairs, lambda moved: again(moved).gradients(grad_out))


def _unjudged(node: Node) -> Expected:
    radius = np.full(node.value.shape, np.inf)
    return Expected(np.asarray(node.value), radius, leeway=lambda: radius)


def _expected(excuses: Excuses, name: str, free: Any = None) -> Expected:
    results, node = excuses.results, excuses.results.targets[name]
    budget, answer = Budget(results, node), functools.partial(excuses.answer, name)

    def may_overflow() -> np.ndarray:
        # A result with no radius is only moved, or exact, so nothing on its way can overflow.
        with np.errstate(all="ignore"):
            narrow = answer("narrow operand") | answer("narrow gradient")
            legal = budget.bound is not None and (narrow | answer("extreme"))
            return np.broadcast_to(legal, node.value.shape)

    def regrouped() -> Any:
        return (wider := answer("regrouped")) and wider.confirmed

    leeway = functools.partial(answer, "kinks") if excuses.sources else None
    value = np.asarray(node.value)
    return Expected(value, budget, free, node.alternatives, leeway, may_overflow, regrouped, answer=answer)


def _given(thing: Any, graph: Graph) -> Any:
    """An input as the truth sees it: its own copy."""
    if isinstance(thing, np.ndarray):
        if not is_float(thing.dtype):
            return thing.copy()
        return thing.astype(np.float64) if graph.plain else Tracked(leaves.from_input(thing))
    if isinstance(thing, dict):
        return {key: _given(value, graph) for key, value in thing.items()}
    if type(thing) in (tuple, list):
        return type(thing)(_given(item, graph) for item in thing)
    return thing


def _flat(thing: Any) -> Any:
    return [*thing.values()] if isinstance(thing, dict) else thing


def _named(returned: Any) -> tuple[str, dict[str, Node]]:
    if isinstance(returned, dict):
        form, named = "dict", returned
    elif isinstance(returned, tuple | list):
        form, named = "tuple", {f"out{index}": item for index, item in enumerate(returned)}
    else:
        form, named = "array", {"out": returned}
    nodes = {name: _output(name, item) for name, item in named.items() if item is not None}
    if not nodes:
        raise DeclarationError(f"the truth returned {returned!r}; it must return at least one array")
    return form, nodes


def _output(name: Any, item: Any) -> Node:
    if not isinstance(name, str):
        raise DeclarationError(f"the truth returned a dict with the key {name!r}; its keys must be strings")
    node = item.read() if isinstance(item, Tracked) else None
    if isinstance(item, np.ndarray | np.generic | int | float):
        array = np.asarray(item)
        if is_float(array.dtype) and current().plain:
            return leaves.fixed(array.astype(np.float64), None)
        objects = array.dtype.kind == "O" and array.size and isinstance(array.flat[0], float | Tracked)
        node = lift(array) if is_float(array.dtype) or array.dtype.kind in "biu" or objects else None
    if node is None:
        arrays = np.ndarray | Complex
        what = f"an array of {item.dtype}" if isinstance(item, arrays) else f"a {type(item).__name__}"
        advice = ". Have it and the kernel return the real and imaginary parts" if "complex" in what else ""
        raise DeclarationError(
            f"the truth returned {what} for {name!r}; it must return a real array or number, "
            f"or a flat tuple or dict of them{advice}"
        )
    if node.constant and node.value.dtype.kind == "f" and not current().plain:
        # Floats made of integers alone, as a mean of counts is, may be round numbers by accident.
        error = leaves.constant_error(node.value, current().rules, table=True) * (abs(node.value) != 1)
        return leaves.fixed(node.value, np.asarray(np.maximum(error, lost_in(node)) + current().spilled))
    return node


def _record(
    truth: Callable[..., Any], inputs: Mapping[str, Any], graph: Graph, wrt: tuple[str, ...], setting: Setting
) -> tuple[str, _Recording]:
    try:
        with recording(graph):
            given = {name: _given(thing, graph) for name, thing in inputs.items()}
            nodes = {name: thing.read() for name, thing in given.items() if isinstance(thing, Tracked)}
            drawn = [cell.read() for name in setting.drawn for cell in cells_in(_flat(given.get(name)))]
            for name in nodes.keys() & wrt:
                nodes[name].active = True
            form, outputs = _named(truth(**given) if graph.plain else call_redirected(truth, given))
    except ValueError as error:
        # numpy hides what stopped it from storing an element.
        if isinstance(error.__cause__, Unfollowable):
            raise error.__cause__ from None
        raise
    except TypeError as error:
        if Tracked.__name__ not in str(error):
            raise
        raise refused_by_library(error) from error
    # What only the recording needed would keep every dead end of the truth alive.
    graph.known, graph.balls, graph.caches = None, ({}, {}), {}
    results = Results(outputs, graph.rules, decided_by_estimate=graph.estimates > 0)
    return form, _Recording(graph, results, nodes, drawn, wrt, setting)


def evaluate_in(
    setting: Setting,
    truth: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    dtype: str,
    precision: Precision | None = None,
    wrt: Iterable[str] = (),
    plain: bool = False,
) -> Evaluation:
    wrt, rules = tuple(wrt), rules_for(dtype, precision)
    for name in wrt:
        if not isinstance(inputs.get(name), np.ndarray) or not is_float(inputs[name].dtype):
            raise DeclarationError(
                f"there is no gradient for {name!r}, which is not a float array among the inputs"
            )
    own_rules = rules_for("float64", None) if plain else rules
    graph = Graph(own_rules, plain, setting.most_bytes, dtype, setting.most_steps)
    form, call = _record(truth, inputs, graph, wrt, setting)
    results = call.outputs
    excuses, outputs = call.excuses(results), {}
    unspecified = _unspecified(results) if graph.has_unspecified else {}
    for name, node in results.targets.items():
        free = unspecified.get(node)
        outputs[name] = (
            attrs.evolve(_unjudged(node), unspecified=free) if graph.doubt else _expected(excuses, name, free)
        )

    def followed() -> _Recording:
        """Plain arrays leave no graph, so their gradients take another run."""
        return _record(truth, inputs, Graph(rules, dtype=dtype), wrt, setting)[1] if plain else call

    rounded = None
    if (
        not plain
        and graph.rules.fine >= FLOAT32.unit_roundoff
        and (pairs := list(moved_options(dict(inputs))))
    ):
        again = functools.partial(evaluate_in, setting, truth, dtype=dtype, precision=precision, wrt=wrt)
        outputs = with_rounded_options(outputs, pairs, lambda moved: again(moved).outputs)
        rounded = (pairs, again)
    return Evaluation(form, outputs, followed, doubt=graph.doubt, any_order=graph.any_order, rounded=rounded)


def _unspecified(results: Results) -> dict[Node, np.ndarray]:
    """The elements that come from those left to the kernel. They have no bound even in float64, unlike the
    ones that only lose theirs to the case's roundings."""
    radii = Results(results.targets, rules_for("float64", None)).radii
    return {node: np.isinf(radius) for node, radius in radii.items() if radius is not None}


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
    return evaluate_in(Setting(), truth, inputs, dtype=dtype, precision=precision, wrt=wrt, plain=plain)
