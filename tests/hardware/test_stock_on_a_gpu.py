"""The stock targets, on a torch that says its tensors are on CUDA and has that device's known faults."""

import pytest

torch = pytest.importorskip("torch")

from kernfuzz.backends import torch_flags  # noqa: E402
from kernfuzz_targets import stock_torch  # noqa: E402

ONES = 1000  # a running sum of ones in bfloat16 stops at 256


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)


def running_sums(x, dim):
    total = torch.zeros_like(x[..., 0])
    return torch.stack([total := total + column for column in x.unbind(dim)], dim)


class Gather(torch.autograd.Function):
    """From one column, with a gradient that is summed in the input's own dtype."""

    forward = staticmethod(lambda context, x, index: torch.gather(x, -1, index))
    backward = staticmethod(lambda context, grad: (running_sums(grad, -1)[:, -1:], None))


def test_cumsum_is_not_summed_in_16_bits(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cumsum", running_sums)
    x = torch.ones(1, ONES, dtype=torch.bfloat16)
    out = stock_torch.torch_cumsum(x)
    assert (x.cumsum(-1)[0, -1], out[0, -1], out.dtype) == (256, ONES, x.dtype)


def test_the_gradient_of_gather_is_not_summed_in_16_bits(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "gather", lambda x, dim, index: Gather.apply(x, index))
    x, index = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1, ONES).long()
    outputs = [x.gather(-1, index), stock_torch.torch_gather(x, index)]
    assert [torch.autograd.grad(out, x, torch.ones_like(out))[0].item() for out in outputs] == [256, ONES]


def test_attention_gets_aligned_arrays_both_ways_and_not_cudnn(monkeypatch):
    attend, offsets, cudnn = torch.nn.functional.scaled_dot_product_attention, [], []

    def noting(*tensors, **options):
        offsets.extend(tensor.data_ptr() % 16 for tensor in tensors)
        cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        out = attend(*tensors, **options)
        out.grad_fn.register_prehook(lambda grads: offsets.append(grads[0].data_ptr() % 16))
        return out

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    x, before = torch.arange(33.0).sin()[1:].view(1, 1, 4, 8).requires_grad_(), torch_flags.current()
    out = stock_torch.torch_attention(x, x, x, causal=True)
    out.backward(x.detach())
    assert (x.data_ptr() % 16, offsets, cudnn) == (4, [0] * 4, [False])
    torch.testing.assert_close(out, attend(x, x, x, is_causal=True))
    assert torch_flags.current() == before


def reduced_precision():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    tf32 = cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return {
        tf32,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    }


@pytest.mark.parametrize(
    ("owner", "name", "shapes", "kernel"),
    [
        (torch.Tensor, "__matmul__", [(2, 3), (3, 4)], stock_torch._product),
        (
            torch.nn.functional,
            "conv1d",
            [(1, 2, 5), (3, 2, 2), (3,)],
            lambda *tensors: stock_torch.convolution(*tensors, 1, 0, 1, 1),
        ),
    ],
)
def test_precision_flags_hold_in_both_passes_and_nowhere_else(owner, name, shapes, kernel, monkeypatch):
    operator, flags, before = getattr(owner, name), [], torch_flags.current()

    def noting(*arguments):
        flags.append(reduced_precision())
        out = operator(*arguments)
        out.register_hook(lambda _: flags.append(reduced_precision()))
        return out

    monkeypatch.setattr(owner, name, noting)
    first, *others = (torch.arange(float(torch.Size(shape).numel())).view(shape) for shape in shapes)
    out = kernel(first.requires_grad_(), *others)
    flags.append(reduced_precision())
    gradient = torch.autograd.grad(out.sum(), first)
    assert flags == [{False}, {True}, {False}]
    assert torch_flags.current() == before
    torch.testing.assert_close(gradient, torch.autograd.grad(operator(first, *others).sum(), first))
