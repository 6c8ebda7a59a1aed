"""The delta rule and gated linear attention, in chunks as their usual kernels are."""

import functools

import torch

import kernfuzz as kf

from .. import deep_ops
from ..deep_ops import CHUNK
from ..ops import EPSILON
from ..planting import needs, planted
from ..tensors import zeros
from .deep_chunks import (
    ANY_SIZE,
    EVERY,
    NARROW,
    PARTIAL_LATER_CHUNK,
    SECOND_CHUNK,
    SECOND_TOKEN,
    THIRD_CHUNK,
    UPSTREAM,
    Recomputed,
    decays_between,
    dot,
    through_chunks,
)


def _unit(x):
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def _no_state(k, v):
    return zeros(k, k.shape[1], v.shape[1])


def _inverse(lower):
    """Of the identity plus a strictly lower triangle."""
    identity = torch.eye(len(lower), device=lower.device)
    return torch.linalg.solve_triangular(identity + lower, identity, upper=False)


def _delta_chunk(state, q, k, v, beta, *, dtype, fault=""):
    """The WY form: one triangular inverse gives what every token of the chunk writes."""
    q, k, beta = _unit(q), _unit(k), beta[:, None]
    lower = (beta * dot(k, k.T, dtype)).tril(-1)
    first_order = fault == "inverse_to_first_order"
    inverse = torch.eye(len(k), device=k.device) - lower if first_order else _inverse(lower)
    inverse = inverse.detach() if fault == "no_gradient_through_inverse" else inverse
    written = dot(inverse, beta * v, dtype)
    if fault != "old_values_not_erased":
        written = written - dot(dot(inverse, beta * k, dtype), state, dtype)
    scores = dot(q, k.T, dtype).tril(-1 if fault == "diagonal_masked" else 0)
    out = dot(q, state, dtype) + dot(scores, written, dtype)
    return out, dot(k.T, written, dtype) + (0 if fault == "state_overwritten" else state)


@planted(
    deep_ops.delta_rule,
    "torch",
    {
        "state_overwritten": THIRD_CHUNK,
        "old_values_not_erased": SECOND_CHUNK,
        "inverse_to_first_order": needs("shape", lambda c: c.tokens > 2, tokens=3),
        "diagonal_masked": ANY_SIZE,
    },
    **NARROW,
)
def deep_delta_wy(q, k, v, beta, fault=""):
    step = functools.partial(_delta_chunk, dtype=q.dtype, fault=fault)
    return through_chunks(step, _no_state(k, v), (q, k, v, beta))[0].to(q.dtype)


@planted(
    deep_ops.delta_rule,
    "torch",
    {
        "state_gradient_dropped": SECOND_CHUNK,
        "checkpoint_one_early": SECOND_CHUNK,
        "no_gradient_through_inverse": SECOND_TOKEN,
    },
    grads=["q", "k", "v", "beta"],
    inputs=UPSTREAM,
    **NARROW,
)
def deep_delta_recomputed(q, k, v, beta, fault=""):
    step = functools.partial(_delta_chunk, dtype=q.dtype, fault=fault)
    return Recomputed.apply(step, _no_state(k, v), 4, fault, q, k, v, beta)


@planted(
    deep_ops.gated_delta_rule,
    "torch",
    {
        "state_not_decayed": THIRD_CHUNK,
        "keys_not_decayed_to_end": SECOND_CHUNK,
        "inverse_without_gates": SECOND_TOKEN,
    },
    inputs={"g": kf.Input(low=-8)},  # decays come from differences of running sums, which must stay small
    **NARROW,
)
def deep_gated_delta_wy(q, k, v, beta, g, fault=""):
    dtype = q.dtype

    def step(state, q, k, v, beta, g):
        q, k, beta, sums = _unit(q), _unit(k), beta[:, None], g.cumsum(0)[:, None]
        since_start, between = sums.exp(), (sums - sums.T).tril().exp().tril()
        overlaps = dot(k, k.T, dtype) * (1 if fault == "inverse_without_gates" else between)
        inverse = _inverse((beta * overlaps).tril(-1))
        erased = dot(dot(inverse, beta * since_start * k, dtype), state, dtype)
        written = dot(inverse, beta * v, dtype) - erased
        out = since_start * dot(q, state, dtype) + dot(dot(q, k.T, dtype) * between, written, dtype)
        kept = state if fault == "state_not_decayed" else state * since_start[-1]
        return out, kept + dot(
            k.T * (1 if fault == "keys_not_decayed_to_end" else between[-1]), written, dtype
        )

    return through_chunks(step, _no_state(k, v), (q, k, v, beta, g))[0].to(dtype)


@planted(
    deep_ops.gated_delta_rule,
    "torch",
    {"recall_before_decay": SECOND_TOKEN},
    **EVERY,
)
def deep_gated_delta_fused(q, k, v, beta, g, fault=""):
    """As in decoding: one pass over the old state recalls with both the query and the key."""
    state, out = _no_state(k, v), []
    probes = _unit(torch.stack([q, k], 1).float())
    for probe, value, rate, decay in zip(probes, v.float(), beta.float(), g.float().exp(), strict=True):
        (query, key), (read, recalled) = probe, probe @ state
        written = rate * (value - (recalled if fault == "recall_before_decay" else decay * recalled))
        out.append(decay * read + (query @ key) * written)
        state = torch.addr(decay * state, key, written)
    return torch.stack(out).to(q.dtype)


@planted(
    deep_ops.delta_rule_in_chunks,
    "torch",
    {"last_row_unsolved": needs("shape", lambda c: c.tokens > 15, tokens=16)},
    **EVERY,
)
def deep_delta_substituted(q, k, v, beta, fault=""):
    """Forward substitution on the values themselves, with no inverse."""
    dtype = q.dtype

    def step(state, q, k, v, beta):
        q, k, beta = _unit(q), _unit(k), beta[:, None]
        lower, written = beta * dot(k, k.T, dtype), beta * (v - dot(k, state, dtype))
        for row in range(1, min(len(k), CHUNK - 1 if fault == "last_row_unsolved" else CHUNK)):
            written[row] -= lower[row, :row] @ written[:row]
        out = dot(q, state, dtype) + dot(dot(q, k.T, dtype).tril(), written, dtype)
        return out, state + dot(k.T, written, dtype)

    return through_chunks(step, _no_state(k, v), (q, k, v, beta))[0].to(dtype)


def _gated_chunk(state, q, k, v, g, *, dtype, fault=""):
    """Scores stay in float32: as a matrix product they would need exp(-g) of the keys, which overflows."""
    between, since_start = decays_between(g), g.cumsum(0).exp()
    reaching = since_start
    if fault == "decay_off_by_one":
        reaching = torch.cat([torch.ones_like(g[:1]), since_start[:-1]])
    out = dot((q[:, None] * k * between).sum(-1), v, dtype)
    if not (fault == "tail_ignores_state" and len(q) < CHUNK):
        out = out + dot(q * reaching, state, dtype)
    to_end = between[-1].detach() if fault == "gate_gradient_misses_keys" else between[-1]
    return out * q.shape[1] ** -0.5, since_start[-1][:, None] * state + dot((k * to_end).T, v, dtype)


@planted(
    deep_ops.gated_linear_attention,
    "torch",
    {"decay_off_by_one": SECOND_CHUNK, "tail_ignores_state": PARTIAL_LATER_CHUNK},
    **EVERY,
)
def deep_gla_chunked(q, k, v, g, fault=""):
    step = functools.partial(_gated_chunk, dtype=q.dtype, fault=fault)
    return through_chunks(step, _no_state(k, v), (q, k, v, g))[0].to(q.dtype)


@planted(
    deep_ops.gated_linear_attention,
    "torch",
    {"tail_gradient_dropped": PARTIAL_LATER_CHUNK, "gate_gradient_misses_keys": SECOND_CHUNK},
    grads=["q", "k", "v", "g"],
    inputs=UPSTREAM,
    **NARROW,
)
def deep_gla_recomputed(q, k, v, g, fault=""):
    step = functools.partial(_gated_chunk, dtype=q.dtype, fault=fault)
    return Recomputed.apply(step, _no_state(k, v), 4, fault, q, k, v, g)
