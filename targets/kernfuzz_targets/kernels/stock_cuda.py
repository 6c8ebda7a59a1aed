"""What torch's own operators need on CUDA to be as accurate as on a CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's is left out: with a mask and very negative scores, its gradient of q is not finite.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """By default cuBLAS may sum 16-bit products in 16 bits, and cuDNN convolves float32 as tf32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    flags: list[tuple[Any, str, Any]] = [
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (matmul, "allow_bf16_reduced_precision_reduction", False),
        # Where there is a flag for convolutions alone, reading the older one may raise.
        (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in flags:
            if (before := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, value)
        yield


class FullPrecision(torch.autograd.Function):
    """`apply(kernel, *tensors)`. The flags are global, and the backward pass reads them again."""

    @staticmethod
    def forward(context: Any, kernel: Callable[..., Any], *tensors: Any) -> Any:
        context.inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with torch.enable_grad(), _full_precision():
            context.output = kernel(*context.inputs)
        return context.output.detach()

    @staticmethod
    def backward(context: Any, grad_out: Any) -> tuple[Any, ...]:
        varied = [tensor for tensor in context.inputs if tensor.requires_grad]
        with _full_precision():
            gradients = iter(torch.autograd.grad(context.output, varied, grad_out))
        return None, *(next(gradients) if tensor.requires_grad else None for tensor in context.inputs)


def _aligned(tensor: Any) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format)


def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """torch 2.11 picks kernels that read 16 bytes at a time without looking at the addresses."""
    with sdpa_kernel(ATTENTION_KERNELS):
        out = torch.nn.functional.scaled_dot_product_attention(*map(_aligned, (q, k, v)), **options)
    if out.requires_grad:
        out.register_hook(_aligned)
    return out
