"""torch's own operators, for every ready-made op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops

DTYPES = ("float32", "bfloat16", "float16")
Kernel = Callable[..., Any]


def stock(op: Any, *grads: str, dtypes: Sequence[str] = DTYPES, **options: Any) -> Callable[..., Any]:
    return kf.target(op, backend="torch", grads=grads, dtypes=dtypes, **options)


def functional() -> Any:
    """Imported late, so that listing targets does not import torch."""
    import torch

    return torch.nn.functional


def in_float32(op: Any, *grads: str, **options: Any) -> Callable[[Kernel], Kernel]:
    """Declare `torch_<name>`, which gives the kernel dense float32 copies and rounds its result once.

    The bare kernel is returned. It has a fault or an accuracy limit: see docs/upstream-faults.md.
    """

    def declare(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def widened(**inputs: Any) -> Any:
            import torch

            floats = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
            copies = {
                name: x.float().clone(memory_format=torch.contiguous_format) for name, x in floats.items()
            }
            return kernel(**inputs | copies).to(next(iter(floats.values())).dtype)

        stock(op, *grads, name=f"torch_{op.name}", **options)(widened)
        return kernel

    return declare


def _in_full_precision(kernel: Kernel, *tensors: Any) -> Any:
    if not tensors[0].is_cuda:
        return kernel(*tensors)
    from kernfuzz_targets.kernels.stock_cuda import FullPrecision

    return FullPrecision.apply(kernel, *tensors)


def _wide_on_cuda(x: Any) -> Any:
    """For operators whose CUDA kernels alone keep a running sum in 16 bits."""
    return x.float() if x.is_cuda else x


def _product(a: Any, b: Any) -> Any:
    return _in_full_precision(lambda a, b: a @ b, a, b)


stock(ops.matmul, "a", "b", name="torch_matmul")(_product)
stock(ops.batched_matmul, "a", "b", name="torch_batched_matmul")(_product)


@stock(ops.cumsum, "x")
def torch_cumsum(x: Any) -> Any:
    return _wide_on_cuda(x).cumsum(-1).to(x.dtype)


@stock(ops.softmax, "x", nonfinite=True)
def torch_softmax(x: Any) -> Any:
    return x.softmax(-1)


@stock(ops.log_softmax, "x", nonfinite=True)
def torch_log_softmax(x: Any) -> Any:
    return x.log_softmax(-1)


@stock(ops.logsumexp, "x", nonfinite=True)
def torch_logsumexp(x: Any) -> Any:
    return x.logsumexp(-1)


@in_float32(ops.cross_entropy, "logits")
def cross_entropy(logits: Any, labels: Any) -> Any:
    return functional().cross_entropy(logits, labels, reduction="none")


@in_float32(ops.layer_norm, "x", "weight", "bias")
def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional().layer_norm(x, weight.shape, weight, bias)


@stock(ops.rms_norm, "x", "weight")
def torch_rms_norm(x: Any, weight: Any) -> Any:
    return functional().rms_norm(x, weight.shape, weight, EPSILON)


@in_float32(ops.group_norm, "x", "weight", "bias")
def group_norm(x: Any, weight: Any, bias: Any, groups: int) -> Any:
    import torch

    return torch.group_norm(x, groups, weight, bias)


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


QUERY_BLOCK = 32


def _attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
    if not q.is_cuda:
        # The backward pass rounds its sums after each block of queries: see faulty_torch_attention.
        wide = (x.float() if x.itemsize == 2 and q.shape[-2] > QUERY_BLOCK else x for x in (q, k, v))
        return functional().scaled_dot_product_attention(*wide, enable_gqa=True, **options).to(q.dtype)
    from kernfuzz_targets.kernels.stock_cuda import attention

    return attention(q, k, v, enable_gqa=True, **options)


@stock(ops.attention, "q", "k", "v")
def torch_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return _attend(q, k, v, is_causal=causal)


@stock(ops.cross_attention, "q", "k", "v")
def torch_cross_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    queries, keys = q.shape[-2], k.shape[-2]
    visible = q.new_ones(queries, keys).tril(keys - queries).bool() if causal else None
    return _attend(q, k, v, attn_mask=visible)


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


@in_float32(ops.embedding, "weight")
def embedding(weight: Any, ids: Any) -> Any:
    return functional().embedding(ids, weight)


@in_float32(ops.embedding_bag, "weight")
def embedding_bag(weight: Any, ids: Any, offsets: Any, mode: str, scale_grad_by_freq: bool) -> Any:
    import torch

    if scale_grad_by_freq:  # embedding_bag's own scaling is wrong: see faulty_torch_embedding_bag
        weight = functional().embedding(ids, weight, scale_grad_by_freq=True)
        ids = torch.arange(len(ids), device=ids.device)
    return functional().embedding_bag(ids, weight, offsets, mode=mode, include_last_offset=True)


@stock(ops.gather, "x")
def torch_gather(x: Any, index: Any) -> Any:
    return _wide_on_cuda(x).gather(-1, index).to(x.dtype)  # the sum is its gradient's


@in_float32(ops.scatter_add, "table", "updates")
def index_add(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_add(0, rows, updates)


@stock(ops.scatter_add, dtypes=["float32"])
def torch_index_put(table: Any, rows: Any, updates: Any) -> Any:
    return table.index_put((rows,), updates, accumulate=True)


def _segmented(reduction: str, initial: float | None = None) -> Kernel:
    def kernel(x: Any, offsets: Any) -> Any:
        import torch

        return torch.segment_reduce(x, reduction, offsets=offsets, initial=initial)

    return kernel


segment_sum = in_float32(ops.segment_sum, "x")(_segmented("sum"))
in_float32(ops.segment_mean, "x")(_segmented("mean", 0.0))
# Ties do not share a negative gradient either.
segment_max = in_float32(ops.segment_max, "x", inputs={"grad_out": kf.Input(low=0)})(_segmented("max"))


@stock(ops.top_k, "x", nonfinite=True)
def torch_top_k(x: Any, k: int) -> Any:
    return tuple(x.topk(k))


@in_float32(ops.max_pool2d, "x")
def max_pool2d(x: Any, window: int, stride: int, padding: int) -> Any:
    return functional().max_pool2d(x, window, stride, padding)


@in_float32(ops.avg_pool2d, "x")
def avg_pool2d(x: Any, window: int, stride: int, padding: int) -> Any:
    return functional().avg_pool2d(x, window, stride, padding)


@in_float32(ops.conv2d, "x", "weight", "bias")
@in_float32(ops.conv1d, "x", "weight", "bias")
def convolution(x: Any, weight: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    convolve = functional().conv1d if x.ndim == 3 else functional().conv2d
    return _in_full_precision(
        lambda *tensors: convolve(*tensors, stride, padding, dilation, groups), x, weight, bias
    )
