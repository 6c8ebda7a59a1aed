"""liger-kernel's layers, each against the package's reference, fla-core's, or the torch that it replaces."""

import torch
import torch.nn.functional as F
from fla.modules.rotary.ops import rotary_embedding_ref
from fla.ops.attnres import naive_attnres
from fla.ops.hc import naive_hc_post, naive_hc_pre
from hunting import MODERATE, SMALL, among, hunt, normal, span
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.testing._op_helpers import pytorch_reference_layer_norm, pytorch_reference_rms_norm
from liger_kernel.transformers import functional as liger

import kernfuzz as kf

# Each power of two of a row's length is one more compilation.
BATCH, TOKENS, WIDTH = span(1, 3), span(1, 33), among(1, 20, 130)
ROWS = {"x_0": TOKENS, "x_1": WIDTH}
X, ROW = normal(5, 24), normal(24)

hunt(
    "liger_rms_norm_modes",
    liger.liger_rms_norm,
    pytorch_reference_rms_norm,
    [(X, ROW, 1e-6, 0.0, "llama"), (X, ROW, 1e-6, 1.0, "gemma")],
    ROWS,
    mutates="grad_out",  # `in_place` is its default
)
hunt(
    "liger_layer_norm_3d",
    liger.liger_layer_norm,
    pytorch_reference_layer_norm,
    (normal(2, 5, 24), ROW, ROW, 1e-6),
    {"x_0": BATCH, "x_1": TOKENS, "x_2": WIDTH},
)


def modulated_rms_norm(x, weight, scale, shift):
    return F.rms_norm(x, weight.shape, weight, 1e-6) * (1 + scale[:, None]) + shift[:, None]


hunt(
    "liger_modulated_rms_norm",
    liger.liger_modulated_rms_norm,
    modulated_rms_norm,
    (normal(2, 5, 24), ROW, normal(2, 24), normal(2, 24)),
    {"x_0": BATCH, "x_1": TOKENS, "x_2": WIDTH},
    mutates="grad_out",
)
hunt(
    "liger_softmax_3d",
    liger.liger_softmax,
    lambda x: x.softmax(-1),
    normal(2, 5, 24),
    {"x_0": BATCH, "x_1": TOKENS, "x_2": WIDTH},
)
EMBEDDING = (
    LigerEmbeddingFunction.apply,
    lambda table, ids: F.embedding(ids, table),
    (normal(11, 24), torch.arange(10).view(2, 5)),
    {"table_0": span(1, 20), "table_1": WIDTH, "ids_0": BATCH, "ids_1": TOKENS},
)
hunt("liger_embedding", *EMBEDDING, precision=kf.Precision(accumulate="bfloat16"))
hunt("faulty_liger_embedding_sums", *EMBEDDING)
hunt(
    "liger_partial_rope",
    lambda q, k, cos, sin: liger.liger_rope(
        q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), rotary_dim=2 * cos.shape[-1]
    ),
    lambda q, k, cos, sin: tuple(
        rotary_embedding_ref(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k)
    ),
    (normal(2, 6, 7, 11), normal(2, 3, 7, 11), *[normal(2, 7, 4, grad=False)] * 2),
    {"q_0": BATCH, "q_1": 6, "q_2": span(1, 9), "q_3": among(12, 20), "k_1": 3, "cos_2": among(3, 6)},
    mutates=["q", "k", "grad_out"],  # it rotates in place where it can
)

STREAMS = {"x_0": BATCH, "x_1": TOKENS, "x_2": among(3, 4), "x_3": among(20, 130)}
hunt("liger_mhc_pre", liger.liger_mhc_pre, naive_hc_pre, (normal(2, 5, 4, 24), normal(2, 5, 4)), STREAMS)
MIXING = (
    liger.liger_mhc_post_res,
    naive_hc_post,
    [(normal(2, 5, n, 24), normal(2, 5, 24), normal(2, 5, n), normal(2, 5, n, n)) for n in (3, 4)],
)
hunt("liger_mhc_post_res", *MIXING, STREAMS | {"x_2": among(2, 4)})
hunt("faulty_liger_mhc_streams", *MIXING, STREAMS)
hunt(
    "liger_attn_res",
    liger.liger_attn_res,
    lambda x, query, weight: naive_attnres(query, x.unbind(), weight),
    (normal(3, 2, 5, 24), ROW, ROW),
    {"x_0": among(1, 3, 5), "x_1": BATCH, "x_2": span(1, 9), "x_3": among(20, 130)},
    inputs={"query": SMALL, "weight": MODERATE},  # larger ones saturate the softmax, and little is judged
)


def neighborhood_attention(query, key, value, kernel_size, dilation):
    position = torch.arange(query.shape[2])
    apart = (position[:, None] - position).abs()
    near = (apart <= kernel_size // 2 * dilation) & (apart % dilation == 0)
    return F.scaled_dot_product_attention(query, key, value, near)


HEADS = normal(2, 3, 9, 16)
hunt(
    "liger_neighborhood_attention",
    liger.liger_fused_neighborhood_attention,
    neighborhood_attention,
    [(HEADS, HEADS, HEADS, 7, 1), (HEADS, HEADS, HEADS, 7, 2)],
    {"query_0": span(1, 2), "query_1": 2, "query_2": span(1, 70), "query_3": among(20, 72)},
    inputs=dict.fromkeys(["query", "key", "value"], MODERATE),
)


def multi_token_attention(scores, weight, bias, padding):
    """Causal attention weights, convolved over earlier queries and neighbouring keys."""
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = scores.masked_fill(later, -torch.inf).softmax(-1)
    return F.conv2d(F.pad(weights, (padding, padding, 2 * padding, 0)), weight, bias).masked_fill(later, 0)


hunt(
    "liger_multi_token_attention",
    liger.liger_multi_token_attention,
    multi_token_attention,
    [
        {"scores": normal(2, 4, n, n), "weight": normal(5, 4, 3, 3), "bias": normal(5), "padding": 1}
        for n in (7, 9)
    ],
    {"scores_0": BATCH, "scores_1": 2, "scores_2": span(1, 40), "weight_0": 3},
)
