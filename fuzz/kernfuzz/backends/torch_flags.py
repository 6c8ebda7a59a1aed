"""torch's process-wide choices of precision and of algorithm, as values that can be put back."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch


@attrs.frozen
class _Flag:
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(path: str) -> _Flag:
    owner, _, name = f"backends.{path}".rpartition(".")
    find = functools.partial(operator.attrgetter(owner), torch)
    return _Flag(lambda: getattr(find(), name), lambda value: setattr(find(), name, value))


def _reduction(dtype: str) -> _Flag:
    """Newer versions take a pair here, and give its halves under two names."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"
    if not hasattr(matmul, f"{name}_split_k"):
        return _attribute(f"cuda.matmul.{name}")
    return _Flag(
        lambda: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")),
        lambda pair: setattr(matmul, name, pair),
    )


def _attention(kernel: str) -> _Flag:
    cuda = torch.backends.cuda
    return _Flag(getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))


# Writing a flag may change later ones, and never an earlier one.
_FLAGS = (
    _Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute("cudnn.allow_tf32"),
    _attribute("fp32_precision"),
    *(
        _attribute(f"{owner}.fp32_precision")
        for owner in (
            "cudnn",
            "cudnn.conv",
            "cudnn.rnn",
            "cuda.matmul",
            "mkldnn.conv",
            "mkldnn.rnn",
            "mkldnn.matmul",
        )
    ),
    _reduction("fp16"),
    _reduction("bf16"),
    _attribute("cuda.matmul.allow_fp16_accumulation"),
    *(_attribute(f"cudnn.{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_attention(kernel) for kernel in ("flash", "mem_efficient", "math", "cudnn")),
    _Flag(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
)

Flags = tuple[Any, ...]

# By the case's dtype: the flags that are on by default and cost accuracy, with what each allows.
SHORTCUTS = {
    "float32": {"cudnn.allow_tf32": "cuDNN rounds the operands of convolutions and RNNs to tf32"},
    "bfloat16": {"cuda.matmul.allow_bf16_reduced_precision_reduction": "cuBLAS may sum in bfloat16"},
    "float16": {"cuda.matmul.allow_fp16_reduced_precision_reduction": "cuBLAS may sum in float16"},
}


def _value(flag: _Flag) -> Any:
    """None where this torch lacks the flag, or will not give an old one because its new form was used."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return flag.read()
    return None


def current() -> Flags:
    return tuple(map(_value, _FLAGS))


def restore(flags: Flags) -> None:
    for flag, value in zip(_FLAGS, flags, strict=True):
        if value is not None and _value(flag) != value:
            flag.write(value)


@contextlib.contextmanager
def without(shortcut: str) -> Iterator[None]:
    before = current()
    _attribute(shortcut).write(False)
    try:
        yield
    finally:
        restore(before)
