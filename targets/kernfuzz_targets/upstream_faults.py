"""Stock operators with real faults in the versions that docs/upstream-faults.md names.

The declarations are ordinary ones, and say nothing of what triggers a fault.
"""

from typing import Any

import kernfuzz as kf
from kernfuzz_targets import ops
from kernfuzz_targets.stock_jax import jitted


@kf.target(ops.group_norm, backend="torch")
def faulty_torch_group_norm(x: Any, groups: int) -> Any:
    import torch

    return torch.group_norm(x, groups)


@kf.target(ops.embedding_bag, backend="torch", grads=["weight"])
def faulty_torch_embedding_bag(
    weight: Any, ids: Any, offsets: Any, mode: str, scale_grad_by_freq: bool
) -> Any:
    import torch

    return torch.nn.functional.embedding_bag(
        ids, weight, offsets, mode=mode, scale_grad_by_freq=scale_grad_by_freq, include_last_offset=True
    )


@kf.target(ops.scatter_add, backend="torch", dtypes=["float32", "bfloat16"])
def faulty_torch_index_add(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_add(0, rows, updates)


@kf.target(ops.circular_pad, backend="torch")
def faulty_torch_circular_pad(x: Any, before: int, after: int) -> Any:
    import torch

    try:
        return torch.nn.functional.pad(x, (before, after), mode="circular")
    except RuntimeError:  # an error is a fair answer to a pad that is longer than what a crop leaves
        if max(before, after) <= x.shape[-1] + min(before, after, 0):
            raise
        kf.skip("torch rejects this pad")


@kf.target(ops.product_sum, backend="jax")
@jitted("axis")
def faulty_jax_product_sum(a: Any, b: Any, axis: int) -> Any:
    return (a * b).sum(axis)
