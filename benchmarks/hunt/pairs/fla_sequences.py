"""fla-core's attentions and recurrences, each against the package's naive form."""

import torch
from fla.ops.attn import naive_parallel_attn, parallel_attn
from fla.ops.based import fused_chunk_based, parallel_based
from fla.ops.based.naive import naive_parallel_based
from fla.ops.comba import chunk_comba
from fla.ops.comba.naive import naive_recurrent_comba
from fla.ops.forgetting_attn import naive_forgetting_attn, parallel_forgetting_attn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.generalized_delta_rule.iplr import fused_recurrent_iplr_delta_rule
from fla.ops.generalized_delta_rule.iplr.naive import iplr_recurrence
from fla.ops.gsa import fused_recurrent_gsa
from fla.ops.gsa.naive import naive_recurrent_gsa
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from fla.ops.kda import chunk_kda
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.linear_attn import chunk_linear_attn, fused_recurrent_linear_attn
from fla.ops.linear_attn.naive import naive_recurrent_linear_attn
from fla.ops.parallax import naive_parallax, parallel_parallax
from fla.ops.rebased import parallel_rebased
from fla.ops.rebased.naive import naive_parallel_rebased
from fla.ops.retention import chunk_retention, fused_recurrent_retention, parallel_retention
from fla.ops.retention.naive import naive_retention
from fla.ops.rwkv6 import fused_recurrent_rwkv6
from fla.ops.rwkv6.recurrent_naive import naive_recurrent_rwkv6
from fla.ops.simple_gla import parallel_simple_gla
from fla.ops.simple_gla.naive import naive_parallel_simple_gla
from fla.ops.slstm import fused_recurrent_slstm, naive_recurrent_slstm
from fla.ops.stickbreaking_attn import naive_stickbreaking_attn, parallel_stickbreaking_attn
from hunting import MODERATE, SMALL, hunt, normal, span, varied

import kernfuzz as kf

# Every size but the batch and the length is a constexpr there.
SIZES = {"q_0": span(1, 2), "q_1": span(1, 70), "q_2": 2, "q_3": 20, "v_3": 12}
FEW = SIZES | {"q_1": span(1, 12)}  # enough for a kernel that takes one token at a time
QK, V = normal(2, 7, 3, 5), normal(2, 7, 3, 4)
QKV = {"q": QK, "k": QK, "v": V}
STATE = {"initial_state": normal(2, 3, 5, 4, dtype=torch.float32), "output_final_state": True}
GATES = kf.Input(low=-2, high=0)


def attention(name, kernel, reference, example, sizes=SIZES, **inputs):
    """Values lie within ±4, unless `inputs` has other bounds."""
    first = example[0] if isinstance(example, list) else example
    floats = [key for key, value in first.items() if torch.is_tensor(value) and value.is_floating_point()]
    hunt(name, kernel, reference, example, sizes, inputs=dict.fromkeys(floats, MODERATE) | inputs)


def first_of(function):
    return lambda **inputs: function(**inputs)[0]


def heads_first(reference):
    """For a reference that has the heads before the tokens, in its inputs and its result."""
    return lambda q, k, v, **options: reference(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(
        1, 2
    )


GROUPED = {"q": normal(2, 7, 6, 5), "k": QK, "v": V}
GROUPED_SIZES = {name: size for name, size in SIZES.items() if name != "q_2"} | {"k_2": 2, "q_2_per_k_2": 2}
WINDOWS = ({"window_size": 100}, {"window_size": 5})
attention(
    "fla_attention",
    parallel_attn,
    first_of(naive_parallel_attn),
    varied(GROUPED | {"sink_bias": normal(6)}, *WINDOWS),
    GROUPED_SIZES,
)
attention(
    "fla_forgetting_attention",
    parallel_forgetting_attn,
    naive_forgetting_attn,
    QKV | {"g": normal(2, 7, 3)},
    g=GATES,
)
attention(
    "fla_stickbreaking_attention",
    parallel_stickbreaking_attn,
    naive_stickbreaking_attn,
    varied(QKV, {"attend_current": False}, {"attend_current": True}),
)
attention(
    "fla_parallax",
    parallel_parallax,
    naive_parallax,
    dict.fromkeys("qrkv", QK),
    {"q_0": span(1, 2), "q_1": span(1, 70), "q_2": 2, "q_3": 20},
)
attention("fla_parallel_based", parallel_based, heads_first(naive_parallel_based), QKV)
BASED = (fused_chunk_based, heads_first(naive_parallel_based), QKV, SIZES | {"q_3": 12})
attention("fla_chunk_based", *BASED, k=kf.Input(low=-4, high=4, values="normal"))
attention("faulty_fla_based_chunks", *BASED)
REBASED = (lambda q, k, v: parallel_rebased(q, k, v, eps=1e-6), heads_first(naive_parallel_rebased), QKV)
attention("fla_rebased", *REBASED)
attention("fla_parallel_retention", first_of(parallel_retention), heads_first(naive_retention), QKV)
attention("fla_chunk_retention", first_of(chunk_retention), heads_first(naive_retention), QKV)
attention(
    "fla_recurrent_retention", first_of(fused_recurrent_retention), heads_first(naive_retention), QKV, FEW
)
attention(
    "fla_parallel_simple_gla",
    first_of(parallel_simple_gla),
    first_of(naive_parallel_simple_gla),
    QKV | {"g": normal(2, 7, 3)},
    g=GATES,
)
PLAIN = QKV | STATE | {"normalize": False}
attention("fla_chunk_linear_attention", chunk_linear_attn, naive_recurrent_linear_attn, PLAIN)
attention(
    "fla_recurrent_linear_attention", fused_recurrent_linear_attn, naive_recurrent_linear_attn, PLAIN, FEW
)


def rwkv6(q, k, v, w, u, **state):
    out, last = naive_recurrent_rwkv6(*(x.transpose(1, 2) for x in (q, k, v, w)), u, **state)
    return out.transpose(1, 2), last


RWKV6 = (lambda q, **others: fused_recurrent_rwkv6(r=q, **others), rwkv6)
DECAYED = QKV | {"w": QK, "u": normal(3, 5)} | STATE
attention("fla_recurrent_rwkv6", *RWKV6, DECAYED, FEW, w=GATES)


def iplr(q, k, v, a, b, **state):
    out, last = iplr_recurrence(*(x.transpose(1, 2) for x in (q, k, v, a, b)), **state)
    return out.transpose(1, 2), last


IPLR = (fused_recurrent_iplr_delta_rule, iplr, QKV | {"a": QK, "b": QK} | STATE, FEW)
DENSE = kf.Input(low=-4, high=4, contiguous=True)
attention("fla_recurrent_iplr", *IPLR, a=SMALL, b=SMALL, initial_state=DENSE)
attention("faulty_fla_iplr_strided_state", *IPLR, a=SMALL, b=SMALL)
attention(
    "fla_recurrent_gsa",
    first_of(fused_recurrent_gsa),
    first_of(naive_recurrent_gsa),
    QKV | {"s": normal(2, 7, 3, 9), "g": normal(2, 7, 3, 9)},
    FEW | {"s_3": 6},
    s=kf.Input(low=0, high=1),
    g=GATES,
)
attention(
    "fla_hgrn",
    fused_recurrent_hgrn,
    naive_recurrent_hgrn,
    {"x": normal(2, 7, 5), "g": normal(2, 7, 5), "initial_state": normal(2, 5), "output_final_state": True},
    {"x_0": span(1, 2), "x_1": span(1, 12), "x_2": 33},
    g=GATES,
)
attention(
    "fla_packed_slstm",
    fused_recurrent_slstm,
    naive_recurrent_slstm,
    {
        "x": normal(1, 7, 4, 6, 5),
        "recurrent_weight": normal(6, 4, 5, 5),
        "cu_seqlens": torch.tensor([0, 2, 7]),
    },
    {"x_1": span(1, 12), "x_3": 2, "x_4": 16, "cu_seqlens_0": span(2, 4)},
    recurrent_weight=SMALL,
)

# Keys are shorter than 1, so no step makes the old state larger.
SHORT, PER_HEAD = kf.Input(low=-0.2, high=0.2), normal(2, 7, 3)
DELTA = QKV | {"g": PER_HEAD, "beta": PER_HEAD} | STATE
BOUNDS = {"k": SHORT, "g": GATES, "beta": kf.Input(low=0, high=1)}
attention("fla_gated_delta_rule", chunk_gated_delta_rule, naive_recurrent_gated_delta_rule, DELTA, **BOUNDS)
attention("fla_kda", chunk_kda, naive_recurrent_kda, DELTA | {"g": QK}, **BOUNDS)
attention("fla_comba", chunk_comba, naive_recurrent_comba, DELTA | {"p": QK}, p=SHORT, **BOUNDS)
