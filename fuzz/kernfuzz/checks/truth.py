"""What a case should give: its inputs, and the truth's outputs and gradients with their budgets."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from kernfuzz.checks import overflow
from kernfuzz.data.recipe import Case
from kernfuzz.declare.arguments import Function, one_of
from kernfuzz.declare.inputs import Tensor
from kernfuzz.declare.op import GRAD_OUT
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
    evaluate,
    is_float,
)

_DEFAULT_RULE = Output()


def gradient_name(input_name: str) -> str:
    return f"grad_{input_name}"


def rule_for(target: Target, output: str) -> Output:
    return target.output_rules.get(output, _DEFAULT_RULE)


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

    @property
    def everything(self) -> dict[str, Expected]:
        return self.outputs | self.gradients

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
        rule = rule_for(self.target, output)
        return compare(got, self.everything[output], rtol=rule.rtol, atol=rule.atol)


def values_key(target: Target, case: Case) -> tuple[Any, ...]:
    """Equal for cases with the same inputs, whatever their layouts and poison."""
    recipe = case.recipe
    arrays = [
        (array.pattern, array.seed, array.scale, array.special, array.layout in STRIDE_ZERO and array.layout)
        for array in recipe.arrays.values()
    ]
    literals = {name: (array.shape, array.dtype, array.tobytes()) for name, array in case.literals.items()}
    return (target, recipe.dtype, recipe.dims, repr(recipe.options), arrays, literals, case.raises)


def _evaluate(
    target: Target,
    function: Function,
    inputs: dict[str, Any],
    options: dict[str, Any],
    rename: Callable[[str], str] = str,
) -> Evaluation:
    """With the budget; or without, where it cannot follow the truth and every output has a tolerance."""
    try:
        return evaluate(function.function, inputs, **options)
    except Unfollowable:
        tolerant = {n for n, rule in target.output_rules.items() if (rule.rtol, rule.atol) != (None, None)}
        if not tolerant or options.get("wrt"):
            raise
        plain = evaluate(function.function, inputs, plain=True, **options)
        if any(
            is_float(out.value.dtype) and rename(name) not in tolerant for name, out in plain.outputs.items()
        ):
            raise
        return plain


def expect(
    target: Target, case: Case, inputs: dict[str, Any], precision: Precision | None = None
) -> Expectation:
    bare = _by_the_budget(target, case, inputs, precision)
    outputs, gradients = bare.outputs, bare.gradients
    if len(outputs) > 1:
        # A kernel may compute one output from another as it is stored, as a norm from its residual sum.
        narrow = [name for name in outputs if bare.declared_dtype(name) == "float16"]
        if lost := {name for name in narrow if overflow.beyond_float16(outputs[name])}:
            outputs = {
                name: overflow.unjudged(out) if lost - {name} else out for name, out in outputs.items()
            }
            gradients = {name: overflow.unjudged(gradient) for name, gradient in gradients.items()}
    # The user's own values, such as a mask of the least float, excuse nothing.
    if not case.pinned:
        drawn = [inputs[name] for name, spec in target.inputs.items() if isinstance(spec, Tensor)]
        outputs = overflow.at_the_range_end(outputs, drawn, bare.dtype)
        gradients = overflow.at_the_range_end(gradients, [*drawn, *bare.grad_out.values()], bare.dtype)
    return attrs.evolve(bare, outputs=outputs, gradients=gradients)


def _by_the_budget(
    target: Target, case: Case, inputs: dict[str, Any], precision: Precision | None
) -> Expectation:
    op, dtype = target.op, case.recipe.dtype
    options: dict[str, Any] = {"dtype": dtype, "precision": precision or target.precision}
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
        target, dtype, inputs, evaluation.form, evaluation.outputs, undecided_at=evaluation.doubt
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
    for name, upstream in grad_out.items():
        if (unspecified := evaluation.outputs[name].unspecified) is not None:
            grad_out[name] = _without(upstream, unspecified, case.recipe.arrays[GRAD_OUT].layout)
    if op.declared_vjp:
        shaped = in_form(evaluation.form, list(evaluation.outputs), grad_out)
        arguments = op.declared_vjp.select(inputs, grad_out=shaped)
        gradients = _evaluate(target, op.declared_vjp, arguments, options, gradient_name).outputs
    else:
        gradients = evaluation.gradients(grad_out)
    for name in target.grads:
        if name not in gradients or gradients[name].value.shape != np.shape(inputs[name]):
            raise DeclarationError(
                f"the vjp must return a dict with {name!r} of shape {np.shape(inputs[name])}"
            )
        if op.declared_vjp and target.declared_backward is None:
            excused = functools.partial(_autodiff_overflow, target, inputs, options, grad_out, name)
            gradients[name] = attrs.evolve(gradients[name], may_overflow=excused)
    named = {gradient_name(name): gradients[name] for name in target.grads}
    if clash := named.keys() & evaluation.outputs.keys():
        raise DeclarationError(
            f"the output {min(clash)!r} has the name of a gradient: call it something else"
        )
    return attrs.evolve(forward, grad_out=grad_out, gradients=named)


def _autodiff_overflow(
    target: Target, inputs: dict[str, Any], options: dict[str, Any], grad_out: dict[str, Any], name: str
) -> np.ndarray:
    """Autodiff walks back through the forward steps, and can overflow where a closed-form vjp does not."""
    truth = target.op.truth
    if truth.takes(name):
        with contextlib.suppress(Unfollowable, DeclarationError):
            derived = evaluate(truth.function, truth.select(inputs), wrt=[name], **options).gradients(
                grad_out
            )
            if (may_overflow := derived[name].may_overflow) is not None:
                return may_overflow()
    return np.zeros(np.shape(inputs[name]), bool)


def _without(upstream: np.ndarray, unspecified: np.ndarray, layout: str) -> np.ndarray:
    """No loss depends on an element that may hold anything, so its upstream gradient is zero."""
    mask = unspecified.any() if layout in STRIDE_ZERO else unspecified
    return np.where(mask, np.zeros((), upstream.dtype), upstream)
