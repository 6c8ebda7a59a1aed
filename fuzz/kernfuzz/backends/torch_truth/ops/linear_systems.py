"""Solving, inverting and factorising matrices."""

from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import stopped
from kernfuzz.backends.torch_truth.table import Form, add, maps
from kernfuzz_oracles import Discard
from kernfuzz_oracles.following import factorising, solving
from kernfuzz_oracles.following.declared_gradient import with_backward
from kernfuzz_oracles.following.tracked import track


@maps("linalg_solve_triangular")
def _solve_triangular(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if left:
        return solving.solve_triangular(a, b, 0, not upper, unitriangular)
    return solving.solve_triangular(a, b.mT, 1, not upper, unitriangular).mT


@maps("triangular_solve")
def _triangular_solve(b: Any, a: Any, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    solution = solving.solve_triangular(a, b, int(transpose), not upper, unit)
    return solution, np.broadcast_to(a, solution.shape[:-2] + a.shape[-2:])


def _no_errors(a: Any) -> np.ndarray:
    """The `info` of torch's solvers. They raise an error for a singular matrix, so a kernel may too."""
    if factorising.nearly_singular(a).any():
        raise Discard("implied, as a matrix that torch solves or inverts must not be nearly singular")
    return np.zeros(a.shape[:-2], np.int32)


@maps("linalg_solve_ex")
def _solve(a: Any, b: Any, *, left: bool = True, check_errors: bool = False) -> Any:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return solving.solve(a, b[..., None]), _no_errors(a)
    return solving.solve(a, b) if left else solving.solve(a.mT, b.mT).mT, _no_errors(a)


@maps("linalg_cholesky_ex")
def _cholesky(a: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    return factorising.cholesky(a, lower=not upper), np.zeros(a.shape[:-2], np.int32)


@maps("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    """torch's gradient is as if the other triangle of the factor counted too."""
    batch = np.broadcast_shapes(b.shape[:-2], factor.shape[:-2])
    given = [np.broadcast_to(track(each), batch + each.shape[-2:]) for each in (b, factor)]
    held = stopped(given[1])
    solution = factorising.cho_solve((held, not upper), stopped(given[0]))

    def backward(grads: list[Any]) -> list[Any]:
        back = factorising.cho_solve((held, not upper), grads[0])
        both = -(back @ solution.mT + solution @ back.mT)
        return [back, held @ both if upper else both @ held]

    return with_backward([solution], given, backward)[0]


add(
    Form.CHECKED,
    {
        "linalg_inv_ex": lambda a, check_errors=False: (solving.inv(a), _no_errors(a)),
        "linalg_det": factorising.det,
        "linalg_slogdet": factorising.slogdet,
    },
)
