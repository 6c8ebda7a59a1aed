"""What the deep kernels share. They work in float32, and round the operands of each matrix product."""

import torch

import kernfuzz as kf

from ..deep_ops import BOUND, CHUNK
from ..planting import needs
from ..tensors import positions, zeros

NARROW = {"dtypes": ["bfloat16", "float16"]}
EVERY = {"dtypes": ["float32", "bfloat16", "float16"]}
UPSTREAM = {"grad_out": kf.Input(low=-BOUND, high=BOUND)}

ANY_SIZE = needs("values")
SECOND_TOKEN = needs("shape", lambda c: c.tokens > 1, tokens=2)
SECOND_CHUNK = needs("shape", lambda c: c.tokens > 16, tokens=17)
THIRD_CHUNK = needs("shape", lambda c: c.tokens > 32, tokens=33)
PARTIAL_LATER_CHUNK = needs("shape", lambda c: c.tokens > 16 and c.tokens % 16, tokens=17)


def dot(a, b, dtype):
    """As a tensor core multiplies: operands in `dtype`, sums in float32."""
    return a.to(dtype).float() @ b.to(dtype).float()


def chunks(*sequences):
    return zip(*(each.float().split(CHUNK) for each in sequences), strict=True)


def decays_between(g):
    """At [i, j], exp(g[j + 1] + ... + g[i]), and zero above the diagonal.

    Each sum is taken by itself, as a difference of two running sums would cancel after a large gate.
    """
    behind = (positions(g)[:, None] - positions(g)).view(len(g), len(g), *[1] * (g.ndim - 1))
    return torch.where(behind > 0, g[:, None], 0).cumsum(0).exp() * (behind >= 0)


def through_chunks(step, state, sequences, weights=()):
    """`step(state, *chunk, *weights)` gives a chunk's output and the next state.

    Returns the whole output, and the state before each chunk and after the last.
    """
    out, states = [], [state]
    for chunk in chunks(*sequences):
        own, state = step(state, *chunk, *weights)
        out.append(own)
        states.append(state)
    return torch.cat(out), states


class Recomputed(torch.autograd.Function):
    """`through_chunks` of the first `count` inputs. It saves one state a chunk, and recomputes the rest."""

    @staticmethod
    def forward(context, step, state, count, fault, *inputs):
        out, states = through_chunks(step, state, inputs[:count], inputs[count:])
        context.save_for_backward(*inputs)
        context.saved = step, states, count, fault
        return out.to(inputs[0].dtype)

    @staticmethod
    def backward(context, grad_out):
        (step, states, count, fault), inputs = context.saved, context.saved_tensors
        grads, grad_state = [zeros(each, each.shape) for each in inputs], torch.zeros_like(states[0])
        for index, (upstream, *chunk) in reversed(list(enumerate(chunks(grad_out, *inputs[:count])))):
            state = states[max(index - 1, 0) if fault == "checkpoint_one_early" else index]
            leaves = [each.detach().float().requires_grad_() for each in (state, *chunk, *inputs[count:])]
            if fault == "state_gradient_dropped" or (
                fault == "tail_gradient_dropped" and 0 < len(grad_out) - (index + 1) * CHUNK < CHUNK
            ):
                grad_state = torch.zeros_like(state)
            with torch.enable_grad():
                grad_state, *own = torch.autograd.grad(step(*leaves), leaves, (upstream, grad_state))
            for whole, part in zip(grads[:count], own[:count], strict=True):
                whole[index * CHUNK : (index + 1) * CHUNK] = part
            for whole, part in zip(grads[count:], own[count:], strict=True):
                whole.copy_(part if fault == "weight_gradient_overwritten" else whole + part)
        return None, None, None, None, *(each.to(grad_out.dtype) for each in grads)
