"""Arithmetic, comparisons and activations."""

import math
import operator
from typing import Any

import numpy as np
import torch

from kernfuzz.backends.torch_truth.native import Like
from kernfuzz.backends.torch_truth.table import Form, Function, add, maps
from kernfuzz_oracles.following.complex_array import Complex
from kernfuzz_oracles.following.elementwise import STEPS
from kernfuzz_oracles.following.operands import lift_float, nominal
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.truths import activations

# From here on, softplus and its argument differ by less than a part in 10¹⁰.
SEAMLESS_THRESHOLD = 20


def scaled(x: Any, factor: Any) -> Any:
    """torch's default factors of 1 cost no rounding."""
    return x if factor == 1 else x * factor


def _step(name: str) -> Function:
    """One of scipy's, which the front end knows by name."""
    return lambda *operands: Tracked(STEPS[name](*map(lift_float, operands)))


def _step_or_formula(name: str, formula: Function) -> Function:
    """Constants and complex numbers go by the formula."""
    return lambda x: (_step(name) if isinstance(x, Tracked) and not x.read().constant else formula)(x)


_sigmoid = _step_or_formula("expit", activations.sigmoid)


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return x // y
    if rounding_mode is None:
        return x / y
    quotient = np.trunc(x / y)
    whole = all(np.asarray(nominal(each)).dtype.kind in "iu" for each in (x, y))
    return quotient.astype(np.int64) if whole else quotient


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    if low is None and high is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _logit(x: Any, eps: float | None = None) -> Any:
    return _step("logit")(x if eps is None else _clamp(x, eps, 1 - eps))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = np.expm1(scaled(np.minimum(x, 0), input_scale))
    return np.where(x > 0, scaled(x, scale), scaled(below, alpha * scale))


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    z = scaled(track(x), beta)
    smooth = np.logaddexp(z, 0) if beta == 1 else np.logaddexp(z, 0) / beta
    linear = (nominal(z) if threshold >= SEAMLESS_THRESHOLD else z) > threshold
    return np.where(linear, x, smooth) if isinstance(linear, Tracked) or linear.any() else smooth


def _hardsigmoid(x: Any) -> Any:
    return _clamp(x + 3, 0, 6) / 6


def _gelu(x: Any, *, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    return activations.gelu_tanh(x) if approximate == "tanh" else activations.gelu(x)


def _angle(x: Any) -> Any:
    """That of −0 is 0 in torch, and π in numpy."""
    return np.angle(x) if x.dtype.kind == "c" else np.where(x < 0, math.pi, np.where(np.isnan(x), x, 0.0))


def _where(condition: Any, x: Any, y: Any) -> Any:
    if condition.dtype.kind != "b":
        raise RuntimeError(f"a mask must be a boolean tensor, not one of {condition.dtype}")
    return np.where(condition, x, y)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    if x.dtype.kind in "biu":
        value = value.astype(x.dtype) if hasattr(value, "astype") else x.dtype.type(value)
    return _where(mask, value, x)


@maps("nan_to_num", Form.SHAPED)
def _nan_to_num(like: Like, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    largest = torch.finfo(like.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.nan_to_num(x, nan=nan or 0.0, posinf=high, neginf=low)


@maps("glu")
def _glu(x: Any, dim: int = -1) -> Any:
    first, second = np.split(x, 2, dim)
    return first * _sigmoid(second)


@maps("isclose")
def _isclose(x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    close = np.isclose(track(x), y, rtol, atol)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


_AS_IN_NUMPY = """
    exp exp2 expm1 log log2 log10 log1p sqrt reciprocal sin cos tan sinh cosh tanh hypot logaddexp logaddexp2
    floor ceil trunc fmod remainder floor_divide copysign heaviside maximum minimum fmax fmin deg2rad rad2deg
    isnan isinf isfinite isposinf isneginf signbit logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not
"""
add(Form.DIRECT, {name: getattr(np, name) for name in _AS_IN_NUMPY.split()})
add(Form.DIRECT, dict.fromkeys(("__lshift__", "__ilshift__", "bitwise_left_shift"), np.left_shift))
add(Form.DIRECT, dict.fromkeys(("__rshift__", "__irshift__", "bitwise_right_shift"), np.right_shift))
add(Form.CHECKED, {"frexp": np.frexp})
add(Form.DIRECT, {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")})
add(Form.DIRECT, {f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")})
add(Form.DIRECT, {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")})
add(
    Form.DIRECT,
    {
        "add": lambda x, y, alpha=1: x + scaled(y, alpha),
        "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
        "rsub": lambda x, y, alpha=1: y - scaled(x, alpha),
        "mul": operator.mul,
        "div": _divide,
        "pow": operator.pow,
        "abs": abs,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "addcmul": lambda x, a, b, value=1: x + scaled(a * b, value),
        "addcdiv": lambda x, a, b, value=1: x + scaled(a / b, value),
        "lerp": lambda start, end, weight: start + weight * (end - start),
        "sign sgn": lambda x: np.where(np.isnan(nominal(x)), 0, np.sign(x)),
        "round": lambda x, decimals=0: np.round(x, decimals),
        "frac": lambda x: x - np.trunc(x),
        "ldexp": _step("ldexp"),
        "angle": _angle,
        "sinc": np.sinc,
        "erf": _step("erf"),
        "erfc": _step("erfc"),
        "lgamma": _step("gammaln"),
        "digamma": _step("psi"),
        "xlogy": _step("xlogy"),
        "special_xlog1py": _step("xlog1py"),
        "logit": _logit,
        "clamp": _clamp,
        "clamp_min": np.maximum,
        "clamp_max": np.minimum,
        "where.self": _where,
        "masked_fill": _masked_fill,
        "complex": Complex,
        "polar": lambda size, angle: Complex(size * np.cos(angle), size * np.sin(angle)),
        "_conj conj_physical": np.conjugate,
        "relu": activations.relu,
        "sigmoid": _sigmoid,
        "silu": _step_or_formula("silu", activations.silu),
        "gelu": _gelu,
        "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
        "softplus": _softplus,
        "log_sigmoid": _step("log_expit"),
        "elu": _elu,
        "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
        "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, x * slope),
        "_prelu_kernel": lambda x, slope: np.where(x > 0, x, x * slope),
        "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda x: x * _hardsigmoid(x),
        "hardshrink": lambda x, limit=0.5: np.where(abs(x) <= limit, 0.0, x),
        "softshrink": lambda x, limit=0.5: np.maximum(x - limit, 0) + np.minimum(x + limit, 0),
        "threshold": lambda x, threshold, value: np.where(x <= threshold, float(value), x),
        "special_ndtr": _step("ndtr"),
    },
)
