"""fla-core's norms, gates and other layers, each against the reference that the package has for it."""

import torch
from fla.modules.dynamic_conv import dynamic_conv1d
from fla.modules.dynamic_conv.naive import naive_dynamic_conv1d
from fla.modules.grpo.ops import fused_grpo_loss, grpo_loss_torch
from fla.modules.norm import layernorm, layernorm_gated
from fla.modules.rotary.ops import rotary_embedding, rotary_embedding_ref
from fla.modules.token_shift import token_shift
from fla.modules.token_shift.naive import naive_token_shift
from fla.ops.attnres import fused_attnres, naive_attnres
from fla.ops.gated_delta_rule.gate import fused_gdn_gate, naive_gdn_gate
from fla.ops.hc import fused_hc_post, fused_hc_pre, naive_hc_post, naive_hc_pre
from fla.ops.kda.gate import fused_kda_gate, naive_kda_gate, naive_kda_lowerbound_gate
from fla.ops.rwkv7.fused_addcmul import fused_addcmul_rwkv7, naive_addcmul_rwkv7
from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7, k_update_ref
from fla.ops.rwkv7.gate_output_correction import gate_output_correction
from fla.ops.rwkv7.naive import naive_gate_output_correction
from fla.ops.utils.sinkhorn import naive_sinkhorn, sinkhorn
from hunting import MODERATE, SMALL, among, hunt, normal, span, varied

import kernfuzz as kf

BATCH, TOKENS = span(1, 3), span(1, 70)
# The norms have one kernel for rows of up to 512 elements, and another for longer ones.
ROWS = {"x_0": TOKENS, "x_1": among(36, 516)}
NORM = {"x": normal(5, 24), "weight": normal(24), "bias": normal(24)}
ADDED = NORM | {"residual": normal(5, 24), "prenorm": True}

hunt("fla_add_rms_norm", layernorm.rms_norm, layernorm.rms_norm_ref, ADDED, ROWS)
hunt("fla_add_layer_norm", layernorm.layer_norm, layernorm.layer_norm_ref, ADDED, ROWS)
hunt("fla_group_norm", layernorm.group_norm, layernorm.group_norm_ref, NORM | {"num_groups": 3}, ROWS)
hunt(
    "fla_grouped_gated_norm",
    layernorm_gated.rmsnorm_fn,
    layernorm_gated.rms_norm_ref,
    varied(
        NORM | {"z": normal(5, 24)},
        {"group_size": 12, "norm_before_gate": True},
        {"group_size": 6, "norm_before_gate": False},
    ),
    ROWS,
)

TABLE = normal(7, 4, grad=False)
hunt(
    "fla_rotary",
    rotary_embedding,
    rotary_embedding_ref,
    varied(
        {"x": normal(2, 7, 3, 10), "cos": TABLE, "sin": TABLE}, {"interleaved": False}, {"interleaved": True}
    ),
    {"x_0": BATCH, "x_1": TOKENS, "x_2": 3, "x_3": among(20, 33), "cos_1": 10},
)
hunt(
    "fla_packed_token_shift",
    token_shift,
    naive_token_shift,
    {
        "x": normal(1, 9, 5),
        "cu_seqlens": torch.tensor([0, 2, 3, 9]),
        "cache": normal(3, 5),
        "output_cache": True,
    },
    {"x_1": TOKENS, "x_2": 33, "cache_0": span(1, 4)},
)
hunt(
    "fla_dynamic_conv1d",
    dynamic_conv1d,
    naive_dynamic_conv1d,
    {
        "x": normal(2, 9, 5),
        "h": normal(2, 9, 6),
        "dynamic_proj_w1": normal(7, 6),
        "dynamic_proj_w2": normal(20, 7),
        "dynamic_proj_bias": normal(20),
        "initial_state": normal(2, 5, 4),
        "output_final_state": True,
        "activation": "silu",
    },
    {
        "x_0": BATCH,
        "x_1": TOKENS,
        "x_2": 33,
        "h_2": 6,
        "dynamic_proj_w1_0": 20,
        "initial_state_2": among(3, 4),
    },
    inputs={"x": MODERATE, "h": MODERATE, "dynamic_proj_w1": SMALL, "dynamic_proj_w2": SMALL},
)
hunt(
    "fla_attnres",
    fused_attnres,
    naive_attnres,
    (normal(24), [normal(5, 24)] * 3, normal(24), normal(24)),
    {"residuals0_0": TOKENS, "query_0": among(20, 130)},
    inputs={"query": SMALL, "rms_weight": MODERATE},  # larger ones saturate the softmax, and little is judged
)

STREAMS = {"x_0": TOKENS, "x_1": among(3, 4), "x_2": among(20, 130)}
hunt("fla_hc_pre", fused_hc_pre, naive_hc_pre, (normal(5, 4, 24), normal(5, 4)), STREAMS)
hunt(
    "fla_hc_post",
    fused_hc_post,
    naive_hc_post,
    [(normal(5, n, 24), normal(5, 24), normal(5, n), normal(5, n, n)) for n in (3, 4)],
    STREAMS,
)
hunt(
    "fla_sinkhorn",
    sinkhorn,
    naive_sinkhorn,
    [(normal(5, n, n), 3) for n in (3, 4)],
    {"logits_0": TOKENS, "logits_1": among(3, 4)},
)

RATE = {"inputs": {"A_log": MODERATE}}
hunt(
    "fla_gdn_gate",
    fused_gdn_gate,
    naive_gdn_gate,
    (normal(2, 9, 3), normal(3), normal(3)),
    {"g_0": BATCH, "g_1": TOKENS, "g_2": 3},
    **RATE,
)
GATE = {"g": normal(2, 9, 3, 5), "A_log": normal(3), "dt_bias": normal(15)}
GATE_SIZES = {"g_0": BATCH, "g_1": TOKENS, "g_2": 3, "g_3": 20}
hunt("fla_kda_gate", fused_kda_gate, naive_kda_gate, GATE, GATE_SIZES, **RATE)
hunt(
    "fla_kda_bounded_gate",
    fused_kda_gate,
    naive_kda_lowerbound_gate,
    GATE | {"lower_bound": -5.0},
    GATE_SIZES,
    **RATE,
)

SEQUENCE, HEADS = normal(2, 9, 5), normal(2, 9, 3, 5)
hunt(
    "fla_rwkv7_addcmul",
    fused_addcmul_rwkv7,
    naive_addcmul_rwkv7,
    (SEQUENCE, SEQUENCE, *[normal(1, 1, 5)] * 6),
    {"hidden_states_0": BATCH, "hidden_states_1": TOKENS, "hidden_states_2": 33},
)
hunt(
    "fla_rwkv7_k_update",
    fused_k_rwkv7,
    k_update_ref,
    (SEQUENCE, SEQUENCE, normal(5)),
    {"k_0": BATCH, "k_1": TOKENS, "k_2": 33},
)
hunt(
    "fla_rwkv7_output_gate",
    gate_output_correction,
    naive_gate_output_correction,
    (normal(2, 9, 15), HEADS, HEADS, normal(3, 5), HEADS, normal(2, 9, 15)),
    {"o_0": BATCH, "o_1": TOKENS, "r_2": 3, "r_3": among(16, 20)},
)


def completions(tokens):
    """The logits have one more position than the completion."""
    ids = torch.arange(2 * tokens).view(2, tokens)
    return {
        "logits": normal(2, tokens + 1, 17),
        "ref_logp": -normal(2, tokens, grad=False).abs(),
        "input_ids": ids,
        "advantages": normal(2, grad=False),
        "completion_mask": ids.int() % 2,
    }


hunt(
    "fla_grpo_loss",
    fused_grpo_loss,
    grpo_loss_torch,
    [completions(5), completions(7)],
    {"logits_0": BATCH, "ref_logp_1": span(1, 9), "logits_2": span(1, 100)},
    inputs={"logits": kf.Input(low=-20, high=20), "ref_logp": kf.Input(low=-20, high=0)},
)
