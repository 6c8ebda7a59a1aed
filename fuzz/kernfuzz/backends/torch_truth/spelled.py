"""Ops that are followed by spelling them in other ops of torch. Each takes and gives tensors."""

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernfuzz.backends.torch_truth import tensors
from kernfuzz_oracles import unspecified
from kernfuzz_oracles.following.refusal import unfollowable

# The elements that share a scale, along an axis that has more scales than one and fewer than elements.
SCALED_BLOCK = 128


def _spread(scale: Any, operand: Any) -> Any:
    """Scales by tensor, row or block, so that they broadcast against their operand."""
    if scale.numel() == 1:
        return scale.float().reshape(1, 1)
    counts = [(1, size, -(-size // SCALED_BLOCK)) for size in operand.shape]
    if scale.dim() != 2 or any(have not in legal for have, legal in zip(scale.shape, counts, strict=True)):
        raise unfollowable(
            f"scales of the shape {[*scale.shape]} for an operand of {[*operand.shape]}",
            f"Scales by tensor, row or block of {SCALED_BLOCK} are followed. Apply others yourself.",
        )
    for axis, size in enumerate(operand.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(SCALED_BLOCK, axis).narrow(axis, 0, size)
    return scale.float()


def _scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    if scale_result is not None:  # torch's devices differ in what they do with it
        raise unfollowable("_scaled_mm with scale_result", "Scale and cast its result yourself.")
    scale_a, scale_b = _spread(scale_a, a), _spread(scale_b, b)
    if scale_a.shape[1] == scale_b.shape[0] == 1:
        product = (a.float() @ b.float()) * scale_a * scale_b
    else:
        product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _scaled_mm_v2(a: Any, b: Any, scales_a: Any, _: Any, swizzles_a: Any, scales_b: Any, *rest: Any) -> Any:
    """Its scales by block are padded and laid out for the device."""
    (_, swizzles_b, bias, out_dtype, *options), scales = rest, [*scales_a, *scales_b]
    whole = len(scales) == 2 and all(each.numel() == 1 or 1 in each.shape for each in scales)
    by_row = whole and scales[0].numel() in (1, a.shape[0]) and scales[1].numel() in (1, b.shape[1])
    if not by_row or any([*swizzles_a, *swizzles_b]) or (options and options[0]):
        raise unfollowable("this form of scaled_mm", "Scales by tensor or row are followed.")
    return _scaled_mm(a, b, scales[0].reshape(-1, 1), scales[1].reshape(1, -1), bias, None, out_dtype)


def _grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """An operand with three axes has its groups along the first, and one with two between `offs`."""
    if bias is not None or (offs is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError("grouped_mm takes no bias, and offs just if an operand has two dimensions")
    if offs is None:
        return (a @ b).to(out_dtype or a.dtype)
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups]).to(out_dtype or a.dtype)
    if a.dim() == 3:
        return _grouped_mm(b.mT, a.mT, offs, None, out_dtype).mT
    parts = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    covered = sum(map(len, parts))
    result = torch.cat([*parts, a.new_zeros(len(a) - covered, b.shape[2])]).to(out_dtype or a.dtype)
    return unspecified(result, torch.arange(len(a))[:, None] >= covered)


def _fake_quantize(x: Any, scale: Any, zero_point: Any, low: int, high: int) -> Any:
    """In float32, for any dtype. The gradient passes straight through wherever nothing was clamped."""
    wide = x.float()
    scale, zero_point = (torch.as_tensor(each).detach().float() for each in (scale, zero_point))
    steps = (wide.detach() * (1 / scale)).round() + zero_point
    passing = torch.where((steps >= low) & (steps <= high), wide - wide.detach(), 0)
    result = ((steps.clamp(low, high) - zero_point) * scale + passing).to(x.dtype)
    # torch's devices make an integer of NaN, each in its own way.
    has_nan = np.isnan(tensors.values_of(tensors.read(result))).any()
    return unspecified(result, result.isnan()) if has_nan else result


def _fake_quantize_channels(x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int) -> Any:
    if zero_point.is_floating_point():  # torch then rounds after it adds them
        raise unfollowable("fake quantisation by channel with float zero points", "Use int32 ones.")
    shape = [-1 if each == axis else 1 for each in range(x.dim())]
    return _fake_quantize(x, scale.reshape(shape), zero_point.reshape(shape), low, high)


class _IndexingByTensors(TorchFunctionMode):
    """`slopes[head]` would read `head` as a number, which it is not under vmap."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if all(isinstance(each, torch.Tensor | int) for each in index):
                return torch.ops.aten.index(arguments[0], [*map(torch.as_tensor, index)])
        return function(*arguments, **options or {})


def _flex_attention(q: Any, k: Any, v: Any, score_mod: Any, block_mask: Any, scale: float, *rest: Any) -> Any:
    """torch's own spelling has a custom backward pass for the tensors that a score_mod reads."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * scale

    def modified(score: Any, *place: Any) -> Any:
        return torch.where(block_mask[-1](*place), score_mod(score, *place), -torch.inf)

    for axis in reversed(range(4)):
        modified = torch.vmap(modified, (0, *(0 if each == axis else None for each in range(4))))
    with torch._C._EnableTorchFunction(), _IndexingByTensors():
        scores = modified(scores, *map(torch.arange, scores.shape))
    wide = torch.promote_types(q.dtype, torch.float32)
    in_bits = (each.to(wide) / math.log(2) for each in (scores.logsumexp(-1), scores.amax(-1)))
    return torch._safe_softmax(scores, -1).to(v.dtype) @ v, *in_bits


# The ops on lists whose namesakes for one tensor take other arguments.
_FOR_ONE: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: x + value * (a * b),
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "copy": lambda x, source, non_blocking=False: source,
    "zero": torch.zeros_like,
}


def for_each(op: Any) -> Callable[..., Any] | None:
    """An op on lists of tensors, such as the `_foreach_add_` of an optimiser, as a loop."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    in_place, name = name.endswith("_"), name.removesuffix("_")
    if (function := _FOR_ONE.get(name) or getattr(torch, name, None)) is None:
        return None

    def loop(*arguments: Any, **options: Any) -> Any:
        if name.startswith("addc") and isinstance(arguments[-1], torch.Tensor):  # a factor for each
            arguments = (*arguments[:-1], list(arguments[-1]))
        count = len(next(each for each in arguments if isinstance(each, list)))
        rows = zip(*(each if isinstance(each, list) else [each] * count for each in arguments), strict=True)
        if not in_place:
            return [function(*row, **options) for row in rows]
        for row in rows:
            row[0].copy_(function(*row, **options))
        return None

    return loop


def by_compiler(op: Any) -> Any:
    """How torch's compiler spells an op, or None. Its table takes a second to import."""
    return importlib.import_module("torch._decomp").decomposition_table.get(op)


SPELLED: dict[str, Callable[..., Any]] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_tensor_affine.tensor_qparams": _fake_quantize,
    "fake_quantize_per_channel_affine": _fake_quantize_channels,
    "flex_attention": _flex_attention,
    # Also where its matrix is a constant, so that the grid has the error of its steps.
    "affine_grid_generator": lambda *given: by_compiler(torch.ops.aten.affine_grid_generator.default)(*given),
}
