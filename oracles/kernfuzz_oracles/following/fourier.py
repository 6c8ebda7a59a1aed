"""numpy's Fourier transforms, each made of the complex one along one axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..primitives import linear
from .complex_array import OF_COMPLEX, Complex, as_complex
from .tracked import FUNCTIONS, Tracked


def _resized(rows: Any, length: int) -> Any:
    """The last axis cut, or padded with zeros."""
    missing = length - rows.shape[-1]
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)]) if missing > 0 else rows[..., :length]


def _transform(inverse: bool, a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    rows = np.moveaxis(as_complex(a), axis, -1)
    length = rows.shape[-1] if n is None else n
    if length < 1 or norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(
            f"an FFT takes at least one point and one of numpy's norms, not {length} and {norm!r}"
        )
    pair: Any = np.stack([_resized(part, length) for part in (rows.real, rows.imag)])
    result = Tracked(linear.fourier(pair.read(), inverse=inverse))
    if norm == "ortho" or (norm == "forward") != inverse:
        result = result * (length ** (-0.5 if norm == "ortho" else -1))
    joined: Any = Complex(result[0].copy(), result[1].copy())
    return np.moveaxis(joined, -1, axis)


_fft, _ifft = partial(_transform, False), partial(_transform, True)


def _rfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    rows = np.moveaxis(_fft(a, n, axis, norm), axis, -1)
    return np.moveaxis(rows[..., : rows.shape[-1] // 2 + 1], -1, axis)


def _irfft(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    rows = np.moveaxis(as_complex(a), axis, -1)
    length = 2 * (rows.shape[-1] - 1) if n is None else n
    half = Complex(*(_resized(part, length // 2 + 1) for part in (rows.real, rows.imag)))
    whole = np.concatenate([half, half[..., 1 : (length + 1) // 2][..., ::-1].conj()], -1)
    return np.moveaxis(_ifft(whole, length, -1, norm).real, -1, axis)


def _over_axes(last: Callable[..., Any], others: Callable[..., Any], default: Any) -> Callable[..., Any]:
    def transform(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Any:
        axes = range(-(np.ndim(a) if s is None else len(s)), 0) if axes is None else axes
        steps = [(others, n, axis) for n, axis in zip(s or [None] * len(axes), axes, strict=True)]
        steps[-1] = (last, *steps[-1][1:])
        # A real transform comes first on the way there, and last on the way back.
        for step, n, axis in steps if last is _irfft else steps[::-1]:
            a = step(a, n, axis, norm)
        return a

    return transform


for _name, _last, _others in (
    ("fft", _fft, _fft),
    ("ifft", _ifft, _ifft),
    ("rfft", _rfft, _fft),
    ("irfft", _irfft, _ifft),
):
    for _suffix, _handler in (
        ("", _last),
        ("2", _over_axes(_last, _others, (-2, -1))),
        ("n", _over_axes(_last, _others, None)),
    ):
        _function = getattr(np.fft, _name + _suffix)
        FUNCTIONS[_function] = OF_COMPLEX[_function] = _handler
