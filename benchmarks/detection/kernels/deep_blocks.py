"""Attention in 16 bits, and stacks of MLP and transformer blocks."""

import math

import torch

from .. import deep_ops
from ..deep_ops import CHUNK, HEAD
from ..ops import EPSILON
from ..planting import needs, planted
from ..tensors import positions, zeros
from .deep_chunks import ANY_SIZE, EVERY, NARROW, SECOND_CHUNK, SECOND_TOKEN, THIRD_CHUNK, UPSTREAM, dot

CAUSAL = needs("options shape", lambda c: c.causal and c.tokens > 1, tokens=2)
SECOND_LAYER = needs("shape", lambda c: c.layers > 1, layers=2)


def _scores(q, k, first, causal, dtype):
    """In base 2, for keys from position `first` on."""
    scores = dot(q, k.mT, dtype) * (math.log2(math.e) * q.shape[-1] ** -0.5)
    ahead = first + positions(k, -2) > positions(q, -2)[:, None]
    return scores.masked_fill(ahead, -torch.inf) if causal else scores


def _online(q, k, v, causal, dtype, first=0, fault=""):
    """Online softmax over tiles of keys. Returns the result, and the logarithm in base 2 of each row's sum.

    A row that sees none of these keys gets zeros and -inf.
    """
    top, total, mixed = torch.tensor(torch.finfo(torch.float32).min), 0.0, 0.0
    for start in range(0, k.shape[-2], CHUNK):
        keys, values = k[..., start : start + CHUNK, :], v[..., start : start + CHUNK, :]
        if fault == "padding_keys_seen":
            keys, values = (
                torch.nn.functional.pad(each, (0, 0, 0, CHUNK - len(each))) for each in (keys, values)
            )
        position = {"mask_one_late": start - 1, "mask_ignores_tile": 0}.get(fault, start)
        scores = _scores(q, keys, first + position, causal, dtype)
        old, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        p, rescale = (scores - top).exp2(), (old - top).exp2()
        total = total * (1 if fault == "total_not_rescaled" else rescale) + p.sum(-1, keepdim=True)
        mixed = mixed * (1 if fault == "result_not_rescaled" else rescale) + dot(p, values, dtype)
    return mixed / torch.where(total > 0, total, 1), top + total.log2()


@planted(
    deep_ops.self_attention,
    "torch",
    {
        "result_not_rescaled": needs("shape values", lambda c: c.tokens > 16, tokens=17),
        "total_not_rescaled": needs("shape values", lambda c: c.tokens > 16, tokens=17),
        "padding_keys_seen": needs("options shape", lambda c: not c.causal and c.tokens % 16),
        "mask_one_late": CAUSAL,
    },
    **NARROW,
)
def deep_flash_attention(q, k, v, causal, fault=""):
    return _online(q, k, v, causal, q.dtype, fault=fault)[0].to(q.dtype)


@planted(deep_ops.self_attention, "torch", {"merged_in_base_e": THIRD_CHUNK}, **NARROW)
def deep_flash_split_keys(q, k, v, causal, fault=""):
    share = 2 * CHUNK
    parts = [
        _online(q, k[first : first + share], v[first : first + share], causal, q.dtype, first)
        for first in range(0, len(k), share)
    ]
    results, logs = (torch.stack(each) for each in zip(*parts, strict=True))
    weights = (logs if fault == "merged_in_base_e" else logs * math.log(2)).softmax(0)
    return (weights * results).sum(0).to(q.dtype)


class _Flash(torch.autograd.Function):
    """The backward pass recomputes the probabilities of each tile from the saved logarithms."""

    @staticmethod
    def forward(context, q, k, v, causal, fault):
        out, logs = _online(q, k, v, causal, q.dtype)
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, out)
        context.saved = logs, causal, fault
        return out

    @staticmethod
    def backward(context, grad_out):
        (q, k, v, out), (logs, causal, fault) = context.saved_tensors, context.saved
        dtype, scale = q.dtype, q.shape[1] ** -0.5
        expected = (grad_out.float() * out).sum(1, keepdim=True)
        grad_q, grad_k, grad_v = (zeros(q, q.shape) for _ in range(3))
        for start in range(0, len(k), CHUNK):
            tile = slice(start, start + CHUNK)
            p = (_scores(q, k[tile], start, causal and fault != "backward_unmasked", dtype) - logs).exp2()
            grad_p = dot(grad_out, v[tile].T, dtype)
            if fault == "row_term_from_one_tile":
                expected = (p * grad_p).sum(1, keepdim=True)
            grad_scores = p * (grad_p - expected)
            grad_v[tile] = dot(p.T, grad_out, dtype)
            grad_k[tile] = dot(grad_scores.T, q, dtype) * (1 if fault == "key_gradient_unscaled" else scale)
            grad_q += dot(grad_scores, k[tile], dtype) * scale
        return grad_q.to(dtype), grad_k.to(dtype), grad_v.to(dtype), None, None


@planted(
    deep_ops.self_attention,
    "torch",
    {
        "backward_unmasked": CAUSAL,
        "row_term_from_one_tile": SECOND_CHUNK,
        "key_gradient_unscaled": SECOND_TOKEN,
    },
    grads=["q", "k", "v"],
    inputs=UPSTREAM,
    **NARROW,
)
def deep_flash_recomputed(q, k, v, causal, fault=""):
    return _Flash.apply(q, k, v, causal, fault)


def _inverse_rms(x):
    return (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()


def _mlp(x, up, down, fault=""):
    """Fused: each tile of the inner axis goes through both products before the next starts."""
    dtype, inner, normed, out = up.dtype, len(down), x * _inverse_rms(x), 0.0
    tiles = max(inner // CHUNK, 1) if fault == "partial_tile_dropped" else math.ceil(inner / CHUNK)
    for start in range(0, tiles * CHUNK, CHUNK):
        gate, value = (dot(normed, half[:, start : start + CHUNK], dtype) for half in up.chunk(2, 1))
        out = out + dot(torch.nn.functional.silu(gate) * value, down[start : start + CHUNK], dtype)
    return out


@planted(
    deep_ops.mlp_stack,
    "torch",
    {
        "residual_after_norm": ANY_SIZE,
        "residual_never_updated": SECOND_LAYER,
        "partial_tile_dropped": needs("shape", lambda c: c.inner > 16 and c.inner % 16, inner=17),
    },
    **NARROW,
)
def deep_mlp_fused(x, up, down, fault=""):
    stream = x.float()
    for weights in zip(up, down, strict=True):
        residual = x.float() if fault == "residual_never_updated" else stream
        residual = residual * _inverse_rms(residual) if fault == "residual_after_norm" else residual
        stream = residual + _mlp(stream, *weights, fault)
    return stream.to(x.dtype)


class _MlpStack(torch.autograd.Function):
    """Saves only the input of each layer."""

    @staticmethod
    def forward(context, x, up, down, fault):
        streams = [x.float()]
        for weights in zip(up, down, strict=True):
            streams.append(streams[-1] + _mlp(streams[-1], *weights))
        context.save_for_backward(up, down)
        context.saved = streams[:-1], fault
        return streams[-1].to(x.dtype)

    @staticmethod
    def backward(context, grad_out):
        (up, down), (streams, fault) = context.saved_tensors, context.saved
        dtype, grad = up.dtype, grad_out.float()
        grad_up, grad_down = zeros(up, up.shape), zeros(down, down.shape)
        for layer in reversed(range(len(up))):
            stream = streams[-1 if fault == "one_checkpoint_for_all" else layer]
            scale = _inverse_rms(stream)
            normed = stream * scale
            gate, value = dot(normed, up[layer], dtype).chunk(2, 1)
            opened, grad_inner = gate.sigmoid(), dot(grad, down[layer].T, dtype)
            slope = opened * (1 + gate * (1 - opened))
            grad_both = torch.cat([grad_inner * value * slope, grad_inner * gate * opened], 1)
            grad_down[layer] = dot((gate * opened * value).T, grad, dtype)
            grad_up[layer] = dot(normed.T, grad_both, dtype)
            grad_normed = dot(grad_both, up[layer].T, dtype)
            if fault != "norm_taken_as_constant":
                grad_normed = grad_normed - normed * (grad_normed * normed).mean(1, keepdim=True)
            grad = (grad_out if fault == "residual_gradient_stale" else grad) + scale * grad_normed
        return grad.to(dtype), grad_up.to(dtype), grad_down.to(dtype), None


@planted(
    deep_ops.mlp_stack,
    "torch",
    {
        "one_checkpoint_for_all": SECOND_LAYER,
        "residual_gradient_stale": SECOND_LAYER,
        "norm_taken_as_constant": ANY_SIZE,
    },
    grads=["x", "up", "down"],
    inputs=UPSTREAM,
    # The norm of a tiny row multiplies its gradient by 300, which would overflow as a float16 operand.
    dtypes=["float32", "bfloat16"],
)
def deep_mlp_recomputed(x, up, down, fault=""):
    return _MlpStack.apply(x, up, down, fault)


@planted(
    deep_ops.transformer_stack,
    "torch",
    {
        "mlp_reads_old_stream": ANY_SIZE,
        "layers_share_cache": SECOND_LAYER,
        "mask_ignores_tile": SECOND_CHUNK,
    },
    **NARROW,
)
def deep_transformer_flash(x, up, down, qkv, mix, fault=""):
    dtype, stream, cache = x.dtype, x.float(), {}
    for layer in range(len(up)):
        packed = dot(stream * _inverse_rms(stream), qkv[layer], dtype)
        q, k, v = packed.view(len(x), 3, -1, HEAD).permute(1, 2, 0, 3)
        k, v = cache.setdefault(0 if fault == "layers_share_cache" else layer, (k, v))
        heads = _online(q, k, v, True, dtype, fault=fault)[0]
        attended = stream + dot(heads.transpose(0, 1).flatten(1), mix[layer], dtype)
        stream = attended + _mlp(
            stream if fault == "mlp_reads_old_stream" else attended, up[layer], down[layer]
        )
    return stream.to(dtype)


@planted(
    deep_ops.rotary_as_complex, "torch", {"start_ignored": needs("options", lambda c: c.start > 0)}, **EVERY
)
def deep_rotary_real(x, start, fault=""):
    half = x.shape[1] // 2
    places = positions(x) + (0 if fault == "start_ignored" else start)
    angles = places[:, None] * 10_000.0 ** (-torch.arange(half, device=x.device).double() / half)
    cos, sin, a, b = angles.cos().float(), angles.sin().float(), x[:, 0::2].float(), x[:, 1::2].float()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(1).to(x.dtype)
