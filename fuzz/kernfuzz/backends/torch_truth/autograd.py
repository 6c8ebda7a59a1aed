"""Where torch's gradient is not the derivative of the values: `detach`, `no_grad` and custom Functions."""

from typing import Any

import numpy as np
import torch

from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.refusal import unfollowable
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


def _refused(array: Any) -> Any:
    if isinstance(array, Complex):
        return Complex(_refused(array.real), _refused(array.imag))
    if not is_active(array):
        return array
    refusal = unfollowable(
        "the backward pass of a torch.autograd.Function",
        "Call the formula of its forward pass directly, or declare the op's vjp.",
    )

    def refuse(grad: Any) -> Any:
        raise refusal

    return Tracked(adjust(array.read(), pull=refuse))


def _in_custom_function() -> bool:
    """Its forward pass turns off both kinds of gradient. `no_grad` turns off one."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def as_read(array: Any, *, detached: bool) -> Any:
    """An operand, as the op that reads it now is differentiated."""
    if torch.is_grad_enabled():
        return stopped(array) if detached else array
    return _refused(array) if _in_custom_function() else stopped(array)


def _exactly_zero(rules: Any, ball: Ball) -> Ball:
    return Ball(ball.value)


def behind_its_back(old: Any, new: Any) -> Any:
    """A write that autograd does not see: the new values, with the gradient of the old."""
    if not is_active(old) or _in_custom_function():
        return new
    finite = np.where(np.isfinite(nominal(old)), old, 0.0)
    return new + Tracked(adjust((finite - stopped(finite)).read(), _exactly_zero))
