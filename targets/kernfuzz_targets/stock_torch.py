"""torch's own operators."""

from typing import Any

import kernfuzz as kf
from kernfuzz_targets import ops

DTYPES = ("float32", "bfloat16", "float16")


@kf.target(ops.matmul, backend="torch", dtypes=DTYPES, grads=["a", "b"])
def torch_matmul(a: Any, b: Any) -> Any:
    import torch

    # On CUDA, 16-bit products may by default be summed in 16 bits. The backward pass reads these too.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return a @ b


@kf.target(ops.softmax, backend="torch", dtypes=DTYPES, grads=["x"], nonfinite=True)
def torch_softmax(x: Any) -> Any:
    return x.softmax(-1)


@kf.target(ops.layer_norm, backend="torch", dtypes=DTYPES, grads=["x", "weight", "bias"])
def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)


@kf.target(ops.scatter_add, backend="torch", dtypes=DTYPES, grads=["table", "updates"])
def torch_scatter_add(table: Any, rows: Any, updates: Any) -> Any:
    # index_add sums in the table's own dtype: see faulty_torch_index_add.
    return table.float().index_add(0, rows, updates.float()).to(table.dtype)


@kf.target(ops.scatter_add, backend="torch")
def torch_index_put(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_put((rows,), updates, accumulate=True)
