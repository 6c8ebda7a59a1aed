"""The fast-weight layer in torch, rounding to its dtype after every step, as a model would."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.nn import functional

from kernfuzz_oracles.truths.fast_weight import CHUNK, GRADIENT_EPSILON, NORM_EPSILON, RATE_BIAS


def _norm(x: Any, axis: int | tuple[int, int]) -> Any:
    return torch.linalg.vector_norm(x, dim=axis, keepdim=True)


def _unit(x: Any) -> Any:
    return x / (_norm(x, -1) + NORM_EPSILON)


def _read(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    q = _unit(q)
    out = (functional.silu(q @ w0) * (q @ w2)) @ w1
    return functional.rms_norm(out, gain.shape, gain, NORM_EPSILON)


def step(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    """What the fused kernels replace."""
    return _read(q[:, :, None], w0, w1, w2, gain)[:, :, 0]


@attrs.frozen(kw_only=True)
class Layer:
    w0: Any
    w1: Any
    w2: Any
    to_qkv: Any
    to_out: Any
    token_rate: Any
    token_rate_bias: Any
    context_rate: Any
    context_rate_bias: Any
    gain: Any

    def _by_head(self, x: Any) -> Any:
        return x.unflatten(-1, (len(self.w0), -1)).transpose(1, 2)

    def _rates(self, x: Any, weight: Any, bias: Any) -> Any:
        return self._by_head(functional.softplus(functional.linear(x, weight, bias) + RATE_BIAS))

    def _update(self, weights: list[Any], k: Any, v: Any, rates: Any) -> list[Any]:
        w0, w1, w2 = weights
        gate, linear, back = k @ w0, k @ w2, v @ w1.mT
        opening, activation = torch.sigmoid(gate), functional.silu(gate)
        factors = [
            (k, back * linear * opening * (1 + gate * (1 - opening))),
            (activation * linear, v),
            (k, back * activation),
        ]
        updated = []
        for index, first in enumerate((self.w0, self.w1, self.w2)):
            left, right = factors[index]
            gradient = (left * rates[..., index, None]).mT @ right
            moved = weights[index] + gradient / (_norm(gradient, (-2, -1)) + GRADIENT_EPSILON)
            updated.append(moved / (_norm(moved, -2) + NORM_EPSILON) * _norm(first, -2))
        return updated

    def state(self, context: Any) -> list[Any]:
        """Each batch entry's fast weights, after the update with its context."""
        v = self._by_head(functional.silu(context))
        rates = self._rates(context, self.context_rate, self.context_rate_bias)
        return self._update([self.w0, self.w1, self.w2], _unit(v), v, rates)

    def forward(self, tokens: Any, context: Any) -> Any:
        weights, outputs = self.state(context), []
        for chunk in tokens.split(CHUNK, dim=1):
            q, k, v = map(self._by_head, functional.silu(functional.linear(chunk, self.to_qkv)).chunk(3, -1))
            outputs.append(_read(q, weights[0], weights[1], weights[2], self.gain))
            weights = self._update(
                weights, _unit(k), v, self._rates(chunk, self.token_rate, self.token_rate_bias)
            )
        return functional.linear(torch.cat(outputs, 2).transpose(1, 2).flatten(2), self.to_out)

    def decode(self, tokens: Any, context: Any, step: Callable[..., Any]) -> Any:
        """One token at a time. It equals `forward` within the first chunk, where the state is constant."""
        weights, outputs = [weight.contiguous() for weight in self.state(context)], []
        to_q = self.to_qkv[: tokens.shape[-1]]
        for token in tokens.unbind(1):
            q = functional.silu(functional.linear(token, to_q)).unflatten(-1, (len(self.w0), -1))
            outputs.append(functional.linear(step(q, *weights, self.gain).flatten(1), self.to_out))
        return torch.stack(outputs, 1)
