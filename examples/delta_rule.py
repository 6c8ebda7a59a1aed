"""A recurrence: the truth takes one token at a time, and the kernel a chunk. docs/judging.md explains it."""

import numpy as np
import torch

import kernfuzz as kf

TOKENS, WIDTH, CHUNK = kf.Dim("tokens", 1, 64), 16, 16
ROWS = kf.Tensor(TOKENS, WIDTH, values=["normal"])


@kf.op(
    q=ROWS,
    raw_keys=ROWS,
    # A layer normalises its keys, and the rule is stable only on such keys.
    k=kf.Derived(lambda raw_keys: raw_keys / np.linalg.norm(raw_keys, axis=-1, keepdims=True)),
    v=ROWS,
)
def delta_rule(q, k, v):
    state, out = np.zeros((WIDTH, WIDTH)), []
    for t in range(len(q)):
        state = state + np.outer(k[t], v[t] - k[t] @ state)
        out.append(q[t] @ state)
    return np.stack(out)


def chunked(q, k, v, state_dtype):
    state, out = q.new_zeros(WIDTH, WIDTH, dtype=torch.float32), []
    for queries, keys, values in zip(*(x.float().split(CHUNK) for x in (q, k, v)), strict=True):
        updates = torch.linalg.solve_triangular(
            keys @ keys.T, values - keys @ state, upper=False, unitriangular=True
        )
        out.append(queries @ state + (queries @ keys.T).tril() @ updates)
        state = (state + keys.T @ updates).to(state_dtype).float()
    return torch.cat(out).to(q.dtype)


@kf.target(delta_rule, backend="torch", dtypes=["float32", "bfloat16"])
def chunked_delta_rule(q, k, v):
    return chunked(q, k, v, torch.float32)


@kf.target(delta_rule, backend="torch", dtypes=["float32", "bfloat16"])
def faulty_chunked_delta_rule(q, k, v):
    return chunked(q, k, v, torch.float16)  # the fault: too narrow a state for float32 inputs
