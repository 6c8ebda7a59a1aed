"""Attention and rotary embedding."""

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import attention as truths

BATCH, KV_HEADS, GROUP = kf.Dim("batch", 1, 2), kf.Dim("kv_heads", 1, 3), kf.Dim("group", 1, 4)
# The truth holds every score, and the cap on a case's size does not see a dim that is squared.
LENGTH, TOKENS = kf.Dim("length", 1, 384), kf.Dim("tokens", 1, 512)
QUERIES, KEYS, SEQUENCES = kf.Dim("queries", 1, 256), kf.Dim("keys", 1, 4096), kf.Dim("sequences", 1, 16)
HEADS, HEAD_DIM, HALF = kf.Dim("heads", 1, 32), kf.Dim("head_dim", 1, 128), kf.Dim("half", 1, 128)
CAUSAL = kf.Choice(False, True)


def _heads(queries: kf.Dim, keys: kf.Dim) -> dict[str, kf.Tensor]:
    shared = kf.Tensor(BATCH, KV_HEADS, keys, HEAD_DIM)
    return {"q": kf.Tensor(BATCH, KV_HEADS * GROUP, queries, HEAD_DIM), "k": shared, "v": shared}


attention = kf.op(**_heads(LENGTH, LENGTH), causal=CAUSAL)(truths.attention)


@kf.op(**_heads(QUERIES, KEYS), causal=CAUSAL)
def cross_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> np.ndarray:
    """As `attention`, with a number of keys of its own. With `causal`, every query sees a key."""
    kf.assume(not causal or q.shape[-2] <= k.shape[-2])  # kernels disagree on a query that sees no key
    return truths.attention(q, k, v, causal)


varlen_attention = kf.op(
    q=kf.Tensor(TOKENS, KV_HEADS * GROUP, HEAD_DIM),
    k=kf.Tensor(TOKENS, KV_HEADS, HEAD_DIM),
    v=kf.Tensor(TOKENS, KV_HEADS, HEAD_DIM),
    offsets=kf.Offsets(SEQUENCES, TOKENS, "int32"),
    causal=CAUSAL,
)(truths.varlen_attention)

_TABLE = kf.Tensor(LENGTH, HALF, low=-1, high=1)
_turning = kf.op(x=kf.Tensor(BATCH, HEADS, LENGTH, 2 * HALF), cos=_TABLE, sin=_TABLE)
rotary = _turning(truths.rotary)
rotary_interleaved = _turning(truths.rotary_interleaved)
