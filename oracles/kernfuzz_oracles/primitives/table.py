"""The table of rules: each primitive's value, the error that a kernel may make in it, and its gradient."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..graph.node import PRIMITIVES
from ..graph.node import Primitive as Row
from . import arithmetic, branches, functions, leaves, linear, moves, ordering, sums


def _call(function: Any, *arrays: Any) -> Any:
    return function(*arrays)


def _each(value: Any, bound: Any, pull: Any = None, *, jumps: bool = False) -> Row:
    return Row(value, bound, pull, elementwise=True, jumps=jumps)


def _summing(value: Any, bound: Any, pull: Any = None) -> Row:
    return Row(value, bound, pull, sums=True)


PRIMITIVES.update(
    # Leaves, and what is declared of a step.
    input=Row(None, leaves.bound_input),
    constant=Row(None, leaves.bound_constant),
    fixed=Row(None, leaves.bound_fixed, leaves.pull_fixed),
    float=_each(lambda x: x.astype(np.float64), leaves.bound_float),
    adjust=_each(
        lambda bound, pull, x, *others: x,
        lambda rules, node, *balls: node.params[0](rules, *balls),
        leaves.pull_adjust,
    ),
    # The same values, with a ball that is worked out anew from their steps.
    kept=Row(
        lambda bound, x: x,
        lambda rules, node, x: node.params[0](rules, node.args[0]),
        lambda node, grad, _: grad,
        elementwise=True,
        restarts=True,
    ),
    # Moves.
    move=Row(moves.Places.pick, moves.bound_move, moves.pull_move),
    assemble=Row(lambda layout, *parts: layout.function([*parts]), moves.bound_assemble, moves.pull_assemble),
    # Arithmetic.
    negative=_each(operator.neg, arithmetic.bound_negative, lambda node, grad, _: arithmetic.negative(grad)),
    add=_each(operator.add, arithmetic.bound_add, arithmetic.pull_add),
    subtract=_each(operator.sub, arithmetic.bound_add, arithmetic.pull_subtract),
    multiply=_each(operator.mul, arithmetic.bound_multiply, arithmetic.pull_multiply),
    divide=_each(operator.truediv, arithmetic.bound_divide, arithmetic.pull_divide),
    logistic=_each(lambda rising, own, x, y, t: x / y, arithmetic.bound_logistic, arithmetic.pull_logistic),
    exp=_each(np.exp, functions.bound_exp, functions.pull_exp),
    sqrt=_each(np.sqrt, functions.bound_sqrt, functions.pull_sqrt),
    function=_each(lambda f, *xs: f.function(*xs), functions.bound_function, functions.pull_function),
    modulo=_each(lambda f, _, x, y: f(x, y), functions.bound_modulo, functions.pull_modulo, jumps=True),
    # Choices.
    compare=_each(_call, branches.bound_compare, jumps=True),
    classify=_each(_call, branches.bound_classify, jumps=True),
    logical=Row(_call, branches.bound_logical),
    where=_each(np.where, branches.bound_where, branches.pull_choice),
    extreme=_each(_call, branches.bound_extreme, branches.pull_choice),
    absolute=_each(abs, branches.bound_absolute, branches.pull_absolute),
    staircase=_each(_call, branches.bound_staircase, branches.pull_staircase, jumps=True),
    cast=_each(branches.cast_values, branches.bound_cast, branches.pull_cast, jumps=True),
    max=Row(lambda f, axes, x: f.reduce(x, axes, keepdims=True), ordering.bound_max, ordering.pull_max),
    sort=Row(lambda axis, x: np.sort(x, axis), ordering.bound_sort, ordering.pull_sort),
    # Sums.
    sum=_summing(sums.add_along, sums.bound_sum, sums.pull_sum),
    cumsum=_summing(lambda axis, x: np.add.accumulate(x, axis), sums.bound_cumsum, sums.pull_cumsum),
    scatter=_summing(sums.add_at, sums.bound_scatter, sums.pull_scatter),
    matmul=_summing(lambda vectors, many, x, y: x @ y, sums.bound_matmul, sums.pull_matmul),
    solve=_summing(linear.solution, linear.bound_solve, linear.pull_solve),
    fourier=_summing(linear.transform, linear.bound_fourier, linear.pull_fourier),
    # Only gradients have these.
    total=_summing(sums.Contributions.add_up, sums.bound_total),
    weight=_each(branches.weigh, branches.bound_weight, jumps=True),
    correction=_each(lambda grad: grad, lambda rules, node, grad: grad, jumps=True),
    slope=_each(np.sign, branches.bound_slope, jumps=True),
    shield=_each(branches.shielded, branches.bound_shield),
    share=Row(ordering.share_out, ordering.bound_share, jumps=True),
    ranked=Row(lambda axis, grad, x: grad, ordering.bound_ranked, jumps=True),
)
