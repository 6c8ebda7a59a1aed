"""torch's own operators, for every ready-made op."""

import functools
from collections.abc import Callable
from typing import Any

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

DTYPES = ("float32", "bfloat16", "float16")


def stock(op: Any, *grads: str, **options: Any) -> Callable[..., Any]:
    return kf.target(op, backend="torch", grads=grads, **{"dtypes": DTYPES} | options)


def functional() -> Any:
    """Imported late, so that listing targets does not import torch."""
    import torch

    return torch.nn.functional


def in_float32(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Widen the floats, and round the result once. docs/upstream-faults.md says why each use needs it."""

    @functools.wraps(kernel)
    def widened(**inputs: Any) -> Any:
        floats = {name: x for name, x in inputs.items() if getattr(x, "is_floating_point", bool)()}
        result = kernel(**inputs | {name: x.float() for name, x in floats.items()})
        return result.to(next(iter(floats.values())).dtype)

    return widened


def _product(a: Any, b: Any) -> Any:
    import torch

    # On CUDA, 16-bit products may by default be summed in 16 bits. The backward pass reads these too.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return a @ b


stock(ops.matmul, "a", "b", name="torch_matmul")(_product)
stock(ops.batched_matmul, "a", "b", name="torch_batched_matmul")(_product)


@stock(ops.cumsum, "x")
def torch_cumsum(x: Any) -> Any:
    return x.cumsum(-1)


@stock(ops.softmax, "x", nonfinite=True)
def torch_softmax(x: Any) -> Any:
    return x.softmax(-1)


@stock(ops.log_softmax, "x", nonfinite=True)
def torch_log_softmax(x: Any) -> Any:
    return x.log_softmax(-1)


@stock(ops.logsumexp, "x", nonfinite=True)
def torch_logsumexp(x: Any) -> Any:
    return x.logsumexp(-1)


@stock(ops.cross_entropy, "logits")
def torch_cross_entropy(logits: Any, labels: Any) -> Any:
    return functional().cross_entropy(logits, labels, reduction="none")


@stock(ops.layer_norm, "x", "weight", "bias")
def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional().layer_norm(x, weight.shape, weight, bias)


@stock(ops.rms_norm, "x", "weight")
def torch_rms_norm(x: Any, weight: Any) -> Any:
    return functional().rms_norm(x, weight.shape, weight, EPSILON)


@stock(ops.group_norm, "x", "weight", "bias")
def torch_group_norm(x: Any, weight: Any, bias: Any, groups: int) -> Any:
    import torch

    return torch.group_norm(x.contiguous(), groups, weight, bias)


def _activation(name: str, **options: Any) -> Callable[..., Any]:
    return lambda x: getattr(functional(), name)(x, **options)


for _name in ("relu", "leaky_relu", "elu", "sigmoid", "tanh", "softplus", "silu", "gelu"):
    stock(getattr(ops, _name), "x", name=f"torch_{_name}")(_activation(_name))
stock(ops.gelu_tanh, "x", name="torch_gelu_tanh")(_activation("gelu", approximate="tanh"))


@stock(ops.swiglu, "gate", "up")
def torch_swiglu(gate: Any, up: Any) -> Any:
    return functional().silu(gate) * up


@stock(ops.geglu, "gate", "up")
def torch_geglu(gate: Any, up: Any) -> Any:
    return functional().gelu(gate, approximate="tanh") * up


@stock(ops.attention, "q", "k", "v")
def torch_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return functional().scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


@stock(ops.cross_attention, "q", "k", "v")
def torch_cross_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    queries, keys = q.shape[-2], k.shape[-2]
    visible = q.new_ones(queries, keys).tril(keys - queries).bool() if causal else None
    return functional().scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


@stock(ops.varlen_attention, "q", "k", "v")
def torch_varlen_attention(q: Any, k: Any, v: Any, offsets: Any, causal: bool) -> Any:
    import torch

    lengths = [length for length in offsets.diff().tolist() if length]
    sequences = zip(*(x.transpose(0, 1)[None].split(lengths, -2) for x in (q, k, v)), strict=True)
    return torch.cat([torch_attention(*each, causal) for each in sequences], -2)[0].transpose(0, 1)


@stock(ops.rotary, "x")
def torch_rotary(x: Any, cos: Any, sin: Any) -> Any:
    import torch

    first, second = x.chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([-second, first], -1) * sin.repeat(1, 2)


@stock(ops.rotary_interleaved, "x")
def torch_rotary_interleaved(x: Any, cos: Any, sin: Any) -> Any:
    import torch

    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


@stock(ops.embedding, "weight")
def torch_embedding(weight: Any, ids: Any) -> Any:
    return functional().embedding(ids, weight)


@stock(ops.embedding_bag, "weight", requires=lambda scale_grad_by_freq: not scale_grad_by_freq)
def torch_embedding_bag(weight: Any, ids: Any, offsets: Any, mode: str, scale_grad_by_freq: bool) -> Any:
    return functional().embedding_bag(
        ids, weight, offsets, mode=mode, scale_grad_by_freq=scale_grad_by_freq, include_last_offset=True
    )


@stock(ops.gather, "x")
def torch_gather(x: Any, index: Any) -> Any:
    return x.gather(-1, index)


@stock(ops.scatter_add, "table", "updates")
@in_float32
def torch_scatter_add(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_add(0, rows, updates)


@stock(ops.scatter_add, dtypes=["float32"])
def torch_index_put(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_put((rows,), updates, accumulate=True)


def _segmented(reduction: str, initial: float | None) -> Callable[..., Any]:
    def kernel(x: Any, offsets: Any) -> Any:
        import torch

        return torch.segment_reduce(x, reduction, offsets=offsets, initial=initial)

    return kernel


for _name, _initial in (("sum", None), ("mean", 0.0), ("max", None)):
    stock(getattr(ops, f"segment_{_name}"), "x", name=f"torch_segment_{_name}")(_segmented(_name, _initial))


@stock(ops.top_k, "x", nonfinite=True)
def torch_top_k(x: Any, k: int) -> Any:
    return tuple(x.topk(k))


@stock(ops.max_pool2d, "x")
def torch_max_pool2d(x: Any, window: int, stride: int, padding: int) -> Any:
    return functional().max_pool2d(x, window, stride, padding)


@stock(ops.avg_pool2d, "x")
def torch_avg_pool2d(x: Any, window: int, stride: int, padding: int) -> Any:
    return functional().avg_pool2d(x, window, stride, padding)


def _convolution(
    x: Any, weight: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int
) -> Any:
    import torch

    torch.backends.cudnn.allow_tf32 = False
    convolve = functional().conv1d if x.ndim == 3 else functional().conv2d
    return convolve(x, weight, bias, stride, padding, dilation, groups)


stock(ops.conv1d, "x", "weight", "bias", name="torch_conv1d")(_convolution)
stock(ops.conv2d, "x", "weight", "bias", name="torch_conv2d")(_convolution)
