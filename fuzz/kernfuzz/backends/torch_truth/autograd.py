"""Where torch's gradient is not the derivative of the values: `detach` and `no_grad`."""

from typing import Any

import numpy as np
import torch

from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.tracked import Tracked
from kernfuzz_oracles.graph.ball import Ball
from kernfuzz_oracles.primitives.leaves import adjust, stop


def is_active(array: Any) -> bool:
    return isinstance(array, Tracked) and array.elements().active


def stopped(array: Any) -> Any:
    """The same values, through which no gradient passes."""
    if isinstance(array, Complex):
        return Complex(stopped(array.real), stopped(array.imag))
    return Tracked(stop(array.read())) if is_active(array) else array


def as_read(array: Any, *, detached: bool) -> Any:
    """An operand, as the op that reads it now is differentiated."""
    return stopped(array) if detached or not torch.is_grad_enabled() else array


def _exactly_zero(rules: Any, ball: Ball) -> Ball:
    return Ball(ball.value)


def behind_its_back(old: Any, new: Any) -> Any:
    """A write that autograd does not see: the new values, with the gradient of the old."""
    if not is_active(old):
        return new
    finite = np.where(np.isfinite(nominal(old)), old, 0.0)
    return new + Tracked(adjust((finite - stopped(finite)).read(), _exactly_zero))
