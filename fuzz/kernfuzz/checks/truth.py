"""What a case should give: its inputs, and the truth's outputs and gradients with their budgets."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from kernfuzz.data.recipe import GRAD_OUT, Case
from kernfuzz.declare.arguments import Function, one_of
from kernfuzz.declare.inputs import Tensor
from kernfuzz.declare.options import Output
from kernfuzz.declare.target import Target
from kernfuzz.generate.expand import expand_grad_out
from kernfuzz.patterns.layouts import STRIDE_ZERO
from kernfuzz_oracles import (
    Comparison,
    DeclarationError,
    Evaluation,
    Expected,
    Precision,
    Unfollowable,
    compare,
    is_float,
    numpy_dtype,
)
from kernfuzz_oracles.comparison import is_close
from kernfuzz_oracles.evaluation import Setting, evaluate_in
from kernfuzz_oracles.expected import also_answering, ask, budget_of
from kernfuzz_oracles.following.refusal import WAYS_OUT

_DEFAULT_RULE = Output()
NO_GRADIENTS = (
    "A tolerance judges the outputs without following it, but their gradients need it: "
    "set grads=[], or declare the op with a vjp."
)

# A truth's graph may take this share of a worker's memory. The rest is for reading it, and for the kernel.
GRAPH_SHARE = 0.5
_most_bytes = math.inf
# A truth with more bytes or steps than these, its gradients' included, takes a second or more to judge.
QUICK_BYTES, QUICK_STEPS = 2**27, 2**13
# A step costs as much as this many elements, however small it is.
STEP_ELEMENTS = 512


def limit_memory(limit: int) -> None:
    """For every truth that this process runs."""
    global _most_bytes
    _most_bytes = GRAPH_SHARE * limit


def gradient_name(input_name: str) -> str:
    return f"grad_{input_name}"


def rule_for(target: Target, output: str) -> Output:
    return target.output_rules.get(output, _DEFAULT_RULE)


def has_tolerance(target: Target, output: str) -> bool:
    """Whether a plain tolerance takes the budget's place."""
    rule = rule_for(target, output)
    return rule.rtol is not None or rule.atol is not None


def in_form(form: str, names: list[str], values: dict[str, Any]) -> Any:
    """Named values as the array, tuple or dict that the truth returned, with None for any left out."""
    if form == "dict":
        return {name: values.get(name) for name in names}
    if form == "array":
        return values.get(names[0])
    return tuple(values.get(f"out{index}") for index in range(int(names[-1].removeprefix("out")) + 1))


@attrs.frozen(eq=False)
class Expectation:
    target: Target
    dtype: str
    inputs: dict[str, Any]
    form: str
    outputs: dict[str, Expected]
    grad_out: dict[str, np.ndarray] = attrs.field(factory=dict)
    gradients: dict[str, Expected] = attrs.field(factory=dict)  # by gradient_name
    undecided_at: str = ""  # the place in the truth where rounding could take either branch
    any_order: bool = False  # stores to one element may land in any order
    gaps: frozenset[str] = frozenset()  # what the op's screen says that it leaves unexamined
    # If it was read from the cache, which has the radii but not what excuses a failure: the whole of it.
    afresh: Callable[[], "Expectation"] | None = None
    overlooked: frozenset[str] = frozenset()  # outputs and gradients that are known to be wrong

    @functools.cached_property
    def everything(self) -> dict[str, Expected]:
        return self.outputs | self.gradients

    @property
    def effort(self) -> int:
        """The elements in all the steps of its truth."""
        graphs = {budget.results for budget in map(budget_of, self.everything.values()) if budget}
        return sum(node.value.size + STEP_ELEMENTS for graph in graphs for node in graph.nodes)

    @property
    def widths(self) -> set[int]:
        """The likely sizes of an element, in bytes, in the arrays that a kernel allocates."""
        return {
            numpy_dtype(self.dtype).itemsize,
            4,
            8,
            *(out.value.itemsize for out in self.outputs.values()),
        }

    def declared_dtype(self, output: str) -> str:
        """A mutated input, a gradient and a buffer have their array's dtype, and the rest the case's."""
        source = self.inputs.get(output.removeprefix("grad_")) if output in self.gradients else None
        source = self.inputs[output] if output in self.target.mutates else source
        buffer = self.target.buffers.get(output)
        if buffer is not None and buffer.dtype is None:
            source = self.inputs.get(buffer.like or "")
        own = source.dtype.name if isinstance(source, np.ndarray) else buffer.dtype if buffer else None
        return rule_for(self.target, output).dtype or own or self.dtype

    def compare(self, output: str, got: np.ndarray) -> Comparison:
        rule, expected = rule_for(self.target, output), self.everything[output]
        if output in self.overlooked:
            return compare(got, Expected(expected.value, np.full(got.shape, np.inf)))
        comparison = compare(got, expected, rtol=rule.rtol, atol=rule.atol)
        if self.afresh and (comparison.failed or (np.isfinite(expected.value) & ~np.isfinite(got)).any()):
            return self.afresh().compare(output, got)  # only the graph knows what allows such a result
        return comparison

    def is_close(self, output: str, got: np.ndarray) -> bool:
        return not has_tolerance(self.target, output) and is_close(got, self.everything[output])


def values_key(target: Target, case: Case) -> tuple[Any, ...]:
    """Equal for cases with the same inputs, whatever their layouts and poison."""
    recipe = case.recipe
    arrays = [
        (array.pattern, array.seed, array.scale, array.special, array.layout in STRIDE_ZERO and array.layout)
        for array in recipe.arrays.values()
    ]
    literals = {name: (array.shape, array.dtype, array.tobytes()) for name, array in case.literals.items()}
    return (
        target,
        recipe.dtype,
        recipe.dims,
        repr(recipe.options),
        arrays,
        literals,
        case.raises,
        recipe.upstream,
    )


def _evaluate(
    target: Target,
    function: Function,
    inputs: dict[str, Any],
    options: dict[str, Any],
    rename: Callable[[str], str] = str,
) -> Evaluation:
    """With the budget; or without, where it cannot follow the truth and every output has a tolerance."""
    try:
        return evaluate_in(truth=function.function, inputs=inputs, **options)
    except Unfollowable as refusal:
        tolerant = {name for name in target.output_rules if has_tolerance(target, name)}
        if not tolerant:
            raise
        if options.get("wrt"):
            raise Unfollowable(str(refusal).replace(WAYS_OUT, NO_GRADIENTS)) from None
        plain = evaluate_in(truth=function.function, inputs=inputs, plain=True, **options)
        if any(
            is_float(out.value.dtype) and rename(name) not in tolerant for name, out in plain.outputs.items()
        ):
            raise
        return plain


def expect(
    target: Target,
    case: Case,
    inputs: dict[str, Any],
    precision: Precision | None = None,
    *,
    quick: bool = False,
) -> Expectation:
    """If it must be `quick`, GraphTooLarge is raised as soon as it proves not to be."""
    limits = (min(_most_bytes, QUICK_BYTES), QUICK_STEPS) if quick else (_most_bytes,)
    op, dtype = target.op, case.recipe.dtype
    # The user's own values, such as a mask of the least float, excuse nothing.
    drawn = [name for name, spec in target.inputs.items() if isinstance(spec, Tensor) and not case.pinned]
    setting = Setting(drawn, Expectation(target, dtype, inputs, "", {}).declared_dtype, *limits)
    options: dict[str, Any] = {"setting": setting, "dtype": dtype, "precision": precision or target.precision}
    wrt = () if op.declared_vjp else target.grads
    for name in wrt:
        if not op.truth.takes(name):
            raise DeclarationError(f"grads names {name!r}, which the truth does not take")
    evaluation = _evaluate(target, op.truth, op.truth.select(inputs), options | {"wrt": wrt})
    if not evaluation.outputs:
        raise DeclarationError("the truth returned nothing")
    for name in target.output_rules:
        one_of(name, [*evaluation.outputs, *map(gradient_name, target.grads)], "name in outputs=:")
    forward = Expectation(
        target,
        dtype,
        inputs,
        evaluation.form,
        evaluation.outputs,
        undecided_at=evaluation.doubt,
        any_order=evaluation.any_order,
    )
    if not target.grads:
        return forward
    differentiable = {
        name: (out.value.shape, forward.declared_dtype(name))
        for name, out in evaluation.outputs.items()
        if is_float(out.value.dtype)
        and is_float(forward.declared_dtype(name))
        and rule_for(target, name).grad
    }
    if not differentiable:
        raise DeclarationError("grads= is given, but no output is a float with a gradient")
    grad_out = expand_grad_out(target, case, differentiable)
    for position, (name, upstream) in enumerate(grad_out.items()):
        if (unspecified := evaluation.outputs[name].unspecified) is not None:
            grad_out[name] = _without(upstream, unspecified, case.recipe.upstream_layout(position))
    if op.declared_vjp:
        shaped = in_form(evaluation.form, list(evaluation.outputs), grad_out)
        arguments = op.declared_vjp.select(inputs, grad_out=shaped)
        apart = {"setting": Setting([*drawn, GRAD_OUT] if drawn else (), None, *limits)}
        gradients = _evaluate(target, op.declared_vjp, arguments, options | apart, gradient_name).outputs
    else:
        gradients = evaluation.gradients(grad_out)
    for name in target.grads:
        if name not in gradients or gradients[name].value.shape != np.shape(inputs[name]):
            raise DeclarationError(
                f"the vjp must return a dict with {name!r} of shape {np.shape(inputs[name])}"
            )
        if op.declared_vjp:
            derived = functools.partial(_derived, target, inputs, options, grad_out, name)
            gradients[name] = _excused_as(gradients[name], functools.cache(derived), target)
    named = {gradient_name(name): gradients[name] for name in target.grads}
    if clash := named.keys() & evaluation.outputs.keys():
        raise DeclarationError(
            f"the output {min(clash)!r} has the name of a gradient: call it something else"
        )
    return attrs.evolve(forward, grad_out=grad_out, gradients=named)


def _derived(
    target: Target, inputs: dict[str, Any], options: dict[str, Any], grad_out: dict[str, Any], name: str
) -> Expected | None:
    """The gradient of the truth itself, where there is a declared vjp too."""
    truth = target.op.truth
    if truth.takes(name):
        with contextlib.suppress(Unfollowable, DeclarationError):
            evaluation = evaluate_in(truth=truth.function, inputs=truth.select(inputs), wrt=[name], **options)
            return evaluation.gradients(grad_out)[name]
    return None


def _excused_as(declared: Expected, derived: Callable[[], Expected | None], target: Target) -> Expected:
    """A closed-form vjp does not show where a kernel reads an output back, or where autodiff overflows."""

    def may_overflow() -> np.ndarray:
        sources = [declared, derived() if target.declared_backward is None else None]
        masks = [each.may_overflow() for each in sources if each and each.may_overflow]
        return functools.reduce(np.logical_or, masks, np.zeros(declared.value.shape, bool))

    excused = also_answering(declared, "stored", lambda: (own := derived()) and ask(own, "stored"))
    return attrs.evolve(excused, may_overflow=may_overflow)


def _without(upstream: np.ndarray, unspecified: np.ndarray, layout: str) -> np.ndarray:
    """No loss depends on an element that may hold anything, so its upstream gradient is zero."""
    mask = unspecified.any() if layout in STRIDE_ZERO else unspecified
    return np.where(mask, np.zeros((), upstream.dtype), upstream)
