"""Matrix products, attention and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.ops.elementwise import scaled
from kernfuzz.backends.torch_truth.ops.reductions import safe_softmax
from kernfuzz.backends.torch_truth.table import Form, Function, add, maps
from kernfuzz_oracles.following.tracked import track


def _matmul(x: Any, y: Any) -> Any:
    return np.matmul(track(x), y)


def _plus(product: Function) -> Function:
    """With a `beta` of 0, even NaN in the first operand is ignored."""

    def added(base: Any, x: Any, y: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        result = scaled(product(x, y), alpha)
        return result + scaled(base, beta) if beta else result

    return added


@maps("linear", Form.DIRECT)
def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = _matmul(x, weight.T)
    return product if bias is None else product + bias


@maps("bilinear")
def _bilinear(x: Any, y: Any, weight: Any, bias: Any = None) -> Any:
    product = np.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@maps("einsum")
def _einsum(equation: str, operands: Sequence[Any], *, path: Any = None) -> Any:
    given, arrow, result = equation.replace(" ", "").partition("->")
    operands = [*map(track, operands)]
    if not arrow or "..." in result or "..." not in given:
        return np.einsum(equation, *operands)
    # torch sums over an ellipsis that the result lacks, which numpy refuses.
    whole = np.einsum(f"{given}->...{result}", *operands)
    return np.sum(whole, tuple(range(whole.ndim - len(result))))


@maps("scaled_dot_product_attention")
def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    if causal:
        scores = np.where(np.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype.kind == "b" else scores + mask
    return safe_softmax(scores, -1) @ v


def _fourier(transform: Function, default: Any) -> Function:
    def transformed(x: Any, sizes: Any = None, dim: Any = default, scaling: str | None = None) -> Any:
        return transform(track(x), sizes, dim, scaling)

    return transformed


# What torch calls no scaling, 1/√n and 1/n, in numpy's words for a forward transform.
_SCALINGS: Sequence[Any] = ("backward", "ortho", "forward")


@maps("_fft_c2c")
def _complex_fourier(x: Any, dims: Sequence[int], scaling: int, forward: bool) -> Any:
    if forward:
        return np.fft.fftn(track(x), None, dims, _SCALINGS[scaling])
    return np.fft.ifftn(track(x), None, dims, _SCALINGS[2 - scaling])


@maps("_fft_r2c")
def _real_fourier(x: Any, dims: Sequence[int], scaling: int, one_sided: bool) -> Any:
    return (np.fft.rfftn if one_sided else np.fft.fftn)(track(x), None, dims, _SCALINGS[scaling])


@maps("_fft_c2r")
def _inverse_real_fourier(x: Any, dims: Sequence[int], scaling: int, length: int) -> Any:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), length]
    return np.fft.irfftn(track(x), sizes, dims, _SCALINGS[2 - scaling])


add(Form.DIRECT, {"matmul": _matmul})
add(
    Form.CHECKED,
    {
        "mm bmm mv dot": _matmul,
        "vdot": lambda x, y: _matmul(np.conjugate(x), y),
        "addmm baddbmm addmv": _plus(_matmul),
        "addbmm": _plus(lambda x, y: np.einsum("bij,bjk->ik", x, y)),
        "addr": _plus(np.outer),
        "trace": np.trace,
        "linalg_cross": lambda x, y, dim=-1: np.cross(x, y, axis=dim),
        **{
            f"fft_{name}{suffix}": _fourier(getattr(np.fft, name + suffix), default)
            for name in ("fft", "ifft", "rfft", "irfft")
            for suffix, default in (("", -1), ("2", (-2, -1)), ("n", None))
        },
    },
)
