"""Variable-length causal attention, returning `out` and a float32 `lse`: rules for each output and input."""

import itertools

import numpy as np
import torch

import kernfuzz as kf

SEQUENCES, TOKENS = kf.Dim("sequences", 1, 6), kf.Dim("tokens", 1, 200)
HEADS, SIZE = kf.Dim("heads", 1, 4), kf.Dim("head_size", 1, 64)
PACKED = kf.Tensor(TOKENS, HEADS, SIZE)
TILE = 32


@kf.op(q=PACKED, k=PACKED, v=PACKED, offsets=kf.Offsets(SEQUENCES, TOKENS, "int32", min_length=1))
def varlen_attention(q, k, v, offsets):
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    for start, end in itertools.pairwise(offsets):
        scores = np.einsum("qhd,khd->qhk", q[start:end], k[start:end]) / np.sqrt(q.shape[-1])
        scores = np.where(np.tri(end - start, dtype=bool)[:, None], scores, -np.inf)
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out[start:end] = np.einsum("qhk,khd->qhd", weights / total, v[start:end])
        lse[start:end] = (top + np.log(total))[..., 0]
    return {"out": out, "lse": lse}


def flash(q, k, v, offsets, *, rescale=True):
    """An online softmax over tiles of keys, in float32."""
    dtype, (q, k, v) = q.dtype, (x.float().transpose(0, 1) for x in (q, k, v))
    outs, lses = [], []
    for start, end in itertools.pairwise(offsets.tolist()):
        rows = torch.arange(start, end, device=q.device)
        top = q.new_full((len(q), end - start, 1), -torch.inf)
        total, out = torch.zeros_like(top), torch.zeros_like(q[:, start:end])
        for columns in rows.split(TILE):
            scores = q[:, start:end] @ k[:, columns].mT / q.shape[-1] ** 0.5
            scores = scores.masked_fill(columns > rows[:, None], -torch.inf)
            new_top = torch.maximum(top, scores.detach().amax(-1, keepdim=True))
            weights, decay, top = (scores - new_top).exp(), (top - new_top).exp(), new_top
            total = total * decay + weights.sum(-1, keepdim=True)
            out = (out * decay if rescale else out) + weights @ v[:, columns]
        outs.append(out / total)
        lses.append((top + total.log())[..., 0])
    return {"out": torch.cat(outs, 1).transpose(0, 1).to(dtype), "lse": torch.cat(lses, 1).T}


def even_head_size(head_size):
    return head_size % 2 == 0


OPTIONS = {
    "backend": "torch",
    "dtypes": ["float32", "bfloat16"],
    "precision": kf.Precision(compute="float32"),
    "grads": ["q", "k", "v"],
    "deterministic": True,
    "outputs": {
        "lse": kf.Output(dtype="float32", grad=False),
        "grad_q": kf.Output(deterministic=False),  # on a GPU it is summed with atomics
    },
    "inputs": {"q": kf.Input(contiguous=True, aligned=True), "offsets": kf.Input(contiguous=True)},
    "requires": even_head_size,
    "max_elements": 2**16,
    "examples": [kf.Example(dims={"heads": 2, "head_size": 16}, inputs={"offsets": [0, 1, 8, 30]})],
}


@kf.target(varlen_attention, **OPTIONS)
def flash_attention(q, k, v, offsets):
    return flash(q, k, v, offsets)


@kf.target(varlen_attention, **OPTIONS)
def faulty_flash_attention(q, k, v, offsets):
    """Does not rescale its sum when a later tile raises the maximum."""
    return flash(q, k, v, offsets, rescale=False)
