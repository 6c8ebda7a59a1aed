"""Solving, inverting and factorising matrices."""

import inspect
import traceback
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, primitives

from kernfuzz.backends.jax_truth.gradients import with_declared_gradient
from kernfuzz.backends.jax_truth.table import maps
from kernfuzz_oracles.following import factorising
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.solving import solve_triangular
from kernfuzz_oracles.following.tracked import is_complex

# jax's functions whose result is the same whichever pivots its LU factors have.
_ANY_PIVOTS = ("solve", "inv", "det", "slogdet")


@maps("arithmetic", "triangular_solve")
def _triangular_solve(
    a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Any:
    if is_complex([a, b]):
        raise unfollowable("a complex triangular system")
    if left_side:
        return solve_triangular(a, b, transpose_a, lower, unit_diagonal)
    return solve_triangular(a, b.swapaxes(-1, -2), not transpose_a, lower, unit_diagonal).swapaxes(-1, -2)


@maps("arithmetic", "cholesky")
def _cholesky(a: Any, **_: Any) -> Any:
    return factorising.lower_factor(a, symmetric=False)


@maps("arithmetic", "lu")
def _lu(a: Any, **_: Any) -> Any:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if not any(
        code.co_name in _ANY_PIVOTS and code.co_filename.startswith(jax.__path__[0]) for code in callers
    ):
        raise unfollowable(
            "LU factors, for which a kernel may choose other pivots",
            "solve, inv, det and slogdet are followed outside jax.checkpoint and custom derivatives.",
        )
    return factorising.eliminated(a)


@maps("control", "custom_linear_solve")
def _linear_solve(*operands: Any, const_lengths: Any, jaxprs: Any) -> list[Any]:
    """Its gradient is another solve, and not that of its steps."""
    if any(each.needs_gradient() for each in operands):

        def call(*given: Any) -> Any:
            return primitives.linear_solve_p.bind(*given, const_lengths=const_lengths, jaxprs=jaxprs)

        return with_declared_gradient(operands[0]._trace, call, operands)
    first = const_lengths.matvec + const_lengths.vecmat
    fixed = operands[first : first + const_lengths.solve]
    return jaxpr_as_fun(jaxprs.solve)(*fixed, *operands[sum(const_lengths) :])
