"""`kf.from_torch` and `kf.from_jax`. Each imports its framework only when it is called."""

from collections.abc import Callable
from typing import Any


def from_torch(reference: Callable[..., Any]) -> Callable[..., Any]:
    """A torch function or `nn.Module` as a truth, to go under `@kf.op(...)`.

    It is still computed in numpy, in float64, with a budget and gradients. Tensors that it closes over, such
    as a module's parameters, are constants. Given torch tensors, the result just calls the reference.
    """
    from kernfuzz.backends import torch_truth

    return torch_truth.from_torch(reference)


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a truth of a jax function, to go under `@kf.op`. It keeps the function's parameters.

    The function is computed in float64, with a budget and gradients, as a numpy truth is. Arrays reach it as
    jax arrays, and every other input as it is.
    """
    from kernfuzz.backends import jax_truth

    return jax_truth.from_jax(fn)
