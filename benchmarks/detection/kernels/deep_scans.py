"""State-space scans, recurrent cells and a long convolution."""

import functools

import torch

from .. import deep_ops
from ..deep_ops import CHUNK
from ..planting import needs, planted
from ..tensors import zeros
from .deep_chunks import (
    ANY_SIZE,
    EVERY,
    NARROW,
    SECOND_CHUNK,
    SECOND_TOKEN,
    UPSTREAM,
    Recomputed,
    chunks,
    decays_between,
    dot,
    through_chunks,
)


def _delayed(x, by=1, fill=0.0):
    return torch.cat([torch.full_like(x[:by], fill), x[:-by]])


def _doubling(x, gate, fault=""):
    """An associative scan. Returns the states from a start of zero, and the running products of the gates."""
    levels = len(x).bit_length() - 1 if fault == "levels_rounded_down" else (len(x) - 1).bit_length()
    for level in range(levels):
        merged = gate * _delayed(gate, 2**level, 1.0)
        x = x + (merged if fault == "gates_merged_first" else gate) * _delayed(x, 2**level)
        gate = merged
    return x, gate


@planted(
    deep_ops.linear_scan,
    "torch",
    {
        "levels_rounded_down": needs("shape values", lambda c: c.tokens.bit_count() > 1, tokens=3),
        "gates_merged_first": SECOND_TOKEN,
    },
    **EVERY,
)
def deep_scan_by_doubling(x, gate, fault=""):
    return _doubling(x.float(), gate.float(), fault)[0].to(x.dtype, copy=True)


def _scan_in_chunks(x, gate, carry=True):
    def step(state, x, gate):
        own, products = _doubling(x, gate)
        states = own + products * state if carry else own
        return states, states[-1]

    return through_chunks(step, zeros(x, x.shape[1]), (x, gate))[0]


class _Scan(torch.autograd.Function):
    """The gradient of a scan is a scan from the end, with each gate one place earlier."""

    @staticmethod
    def forward(context, x, gate, fault):
        context.save_for_backward(x, gate)
        context.fault = fault
        return _scan_in_chunks(x, gate).to(x.dtype)

    @staticmethod
    def backward(context, grad_out):
        (x, gate), fault = context.saved_tensors, context.fault
        later = gate.flip(0) if fault == "reversed_gates_not_shifted" else _delayed(gate.flip(0))
        grad_x = _scan_in_chunks(grad_out.flip(0), later, fault != "gradient_not_carried").flip(0)
        states = _scan_in_chunks(x, gate)
        before = states.roll(1, 0) if fault == "first_state_wraps" else _delayed(states)
        return grad_x.to(x.dtype), (grad_x * before).to(x.dtype), None


@planted(
    deep_ops.linear_scan,
    "torch",
    {
        "reversed_gates_not_shifted": SECOND_TOKEN,
        "gradient_not_carried": SECOND_CHUNK,
        "first_state_wraps": ANY_SIZE,
    },
    grads=["x", "gate"],
    inputs=UPSTREAM,
    **NARROW,
)
def deep_scan_reversed(x, gate, fault=""):
    return _Scan.apply(x, gate, fault)


@planted(
    deep_ops.selective_scan,
    "torch",
    {
        "carry_lacks_older_chunks": needs("shape values", lambda c: c.tokens > 32, tokens=33),
        "tail_without_skip": needs("shape", lambda c: c.tokens % 16),
    },
    **NARROW,
)
def deep_selective_scan(x, step, a, b, c, skip, fault=""):
    def chunk(state, x, step, b, c):
        own, products = _doubling(b[:, :, None] * (step * x)[:, None], (step[:, None] * a).exp())
        states = own + products * state
        out = (c[:, :, None] * states).sum(1)
        out = out if fault == "tail_without_skip" and len(x) < CHUNK else out + skip * x
        return out, (own if fault == "carry_lacks_older_chunks" else states)[-1]

    return through_chunks(chunk, zeros(x, a.shape), (x, step, b, c))[0].to(x.dtype)


@planted(
    deep_ops.state_space,
    "torch",
    {
        "initial_only_in_first_chunk": needs("shape values", lambda c: c.tokens > 16, tokens=17),
        "chunk_decays_shifted": SECOND_CHUNK,
    },
    **EVERY,
)
def deep_state_space_dual(x, g, b, c, initial, fault=""):
    """Each chunk is masked attention, and one more product passes the states between all chunks at once."""
    dtype, within, states, totals = x.dtype, [], [initial.float()], [zeros(x, ())]
    for values, gates, keys, queries in chunks(x, g, b, c):
        between = decays_between(gates)
        within.append(dot(dot(queries, keys.T, dtype) * between, values, dtype))
        states.append(dot(keys.T * between[-1], values, dtype))
        totals.append(gates.sum())
    passing = decays_between(torch.stack(totals).roll(-1 if fault == "chunk_decays_shifted" else 0))
    if fault == "initial_only_in_first_chunk":
        passing[1:, 0] = 0
    entering = torch.tensordot(passing[:-1], torch.stack(states), 1)
    across = [
        gates.cumsum(0).exp()[:, None] * dot(queries, state, dtype)
        for (gates, queries), state in zip(chunks(g, c), entering, strict=True)
    ]
    return (torch.cat(within) + torch.cat(across)).to(dtype)


def _gru_chunk(h, x, w, u, bias, *, dtype, fault=""):
    """One product for all the chunk's inputs, and one sigmoid for both gates."""
    out, split = [], 2 * len(u)
    h = torch.zeros_like(h) if fault == "state_not_carried" else h
    for given in dot(x, w, dtype):
        recalled = dot(h, u, dtype) + bias
        reset, keep = (given[:split] + recalled[:split]).sigmoid().chunk(2)
        candidate = given[split:] + reset * recalled[split:]
        if fault == "bias_outside_reset":
            candidate = candidate + (1 - reset) * bias[split:]
        h = torch.lerp(candidate.tanh(), h, keep)
        out.append(h)
    return torch.stack(out), h


@planted(deep_ops.gru, "torch", {"state_not_carried": SECOND_CHUNK, "bias_outside_reset": ANY_SIZE}, **NARROW)
def deep_gru_fused(x, w, u, bias, fault=""):
    step = functools.partial(_gru_chunk, dtype=x.dtype, fault=fault)
    return through_chunks(step, zeros(x, len(u)), (x,), (w, u, bias))[0].to(x.dtype)


@planted(
    deep_ops.gru,
    "torch",
    {"state_gradient_dropped": SECOND_CHUNK, "weight_gradient_overwritten": SECOND_CHUNK},
    grads=["x", "w", "u", "bias"],
    inputs=UPSTREAM,
    **EVERY,
)
def deep_gru_recomputed(x, w, u, bias, fault=""):
    step = functools.partial(_gru_chunk, dtype=x.dtype)
    return Recomputed.apply(step, zeros(x, len(u)), 1, fault, x, w, u, bias)


def _lstm_gates(sums):
    i, f, g, o = sums.chunk(4, -1)
    return i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()


def _lstm(x, w, u, bias, fault=""):
    """The outputs, the cells, and the gates' sums."""
    h, cell, steps = zeros(x, len(u)), zeros(x, len(u)), []
    for t, given in enumerate(dot(x, w, x.dtype) + bias):
        sums = given + dot(h, u, x.dtype)
        i, f, g, o = _lstm_gates(sums)
        cell = i * g if fault == "cell_not_carried" and t % CHUNK == 0 else torch.addcmul(i * g, f, cell)
        h = o * cell.tanh()
        steps.append((h, cell, sums))
    return [torch.stack(each) for each in zip(*steps, strict=True)]


@planted(deep_ops.lstm, "torch", {"cell_not_carried": SECOND_CHUNK}, **EVERY)
def deep_lstm_fused(x, w, u, bias, fault=""):
    return _lstm(x, w, u, bias, fault)[0].to(x.dtype)


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, u, bias, fault):
        out, cells, sums = _lstm(x, w, u, bias)
        context.save_for_backward(x, w, u)
        context.saved = out, cells, sums, fault
        return out.to(x.dtype)

    @staticmethod
    def backward(context, grad_out):
        (x, w, u), (out, cells, sums, fault) = context.saved_tensors, context.saved
        dtype, (i, f, g, o), squashed = x.dtype, _lstm_gates(sums), cells.tanh()
        forgotten = cells if fault == "forget_gradient_from_new_cell" else _delayed(cells)
        slopes = torch.cat(
            [g * i * (1 - i), forgotten * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)], 1
        )
        into_cell = o * (1 - squashed * squashed)
        grad_h, grad_cell, grad_sums = 0.0, 0.0, torch.empty_like(sums)
        for t in reversed(range(len(x))):
            grad_h = grad_h + grad_out[t].float()
            grad_cell = grad_cell + grad_h * into_cell[t]
            grad_sums[t] = torch.cat([grad_cell, grad_cell, grad_cell, grad_h]) * slopes[t]
            grad_h = dot(grad_sums[t], u.T, dtype)
            grad_cell = 0.0 if fault == "cell_gradient_dropped" and t % CHUNK == 0 else grad_cell * f[t]
        before = out if fault == "weight_gradient_from_new_state" else _delayed(out)
        products = dot(grad_sums, w.T, dtype), dot(x.T, grad_sums, dtype), dot(before.T, grad_sums, dtype)
        return *(each.to(dtype) for each in (*products, grad_sums.sum(0))), None


@planted(
    deep_ops.lstm,
    "torch",
    {
        "cell_gradient_dropped": SECOND_CHUNK,
        "forget_gradient_from_new_cell": ANY_SIZE,
        "weight_gradient_from_new_state": ANY_SIZE,
    },
    grads=["x", "w", "u", "bias"],
    inputs=UPSTREAM,
    **NARROW,
)
def deep_lstm_through_time(x, w, u, bias, fault=""):
    return _Lstm.apply(x, w, u, bias, fault)


@planted(deep_ops.long_convolution, "torch", {"wraps_around": SECOND_TOKEN}, **EVERY)
def deep_convolution_by_fft(x, taps, fault=""):
    """Complex transforms in float32, of a size that is a power of two."""
    size = 2 ** (len(x) - 1).bit_length() * (1 if fault == "wraps_around" else 2)
    spectrum = torch.fft.fft(x.float(), size, 0) * torch.fft.fft(taps.float(), size, 0)
    return torch.fft.ifft(spectrum, dim=0).real[: len(x)].to(x.dtype, copy=True)
