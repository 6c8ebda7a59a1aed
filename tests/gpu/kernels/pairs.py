"""kf.pair with modules and tables on either device, and torch's defaults that cost accuracy."""

import copy

import torch
from torch import nn

import kernfuzz as kf

GPU = "cuda" if torch.cuda.is_available() else "cpu"
FEW = {"dims": {"x_0": kf.Dim("x_0", 2, 24)}, "contiguous": True}
TABLE = torch.linspace(1, 2, 12, device=GPU)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 12)
        self.register_buffer("gate", torch.linspace(-1, 1, 12))

    def forward(self, x):
        return self.linear(x) * self.gate


def with_a_table(x):
    return (x * TABLE + torch.arange(12, device=GPU)).softmax(-1)


def rows(device):
    return torch.randn(5, 12, device=device, requires_grad=True)


for name, device in (("module_on_the_host", "cpu"), ("module_on_the_gpu", GPU)):
    module = Gated().to(device)
    kf.pair(copy.deepcopy(module), module, example=rows(device), name=name, **FEW)
kf.pair(with_a_table, with_a_table, example=rows(GPU), name="table_on_the_gpu", **FEW)


def convolved(x, weight):
    return nn.functional.conv2d(x, weight)


def multiplied(a, b):
    return a @ b


def faulty(function, name, dtype, *shapes):
    """At sizes for which the library takes the shortcut."""
    example = tuple(torch.randn(shape, dtype=dtype) for shape in shapes)
    kf.pair(function, function, example=example, name=name, contiguous=True)


faulty(convolved, "faulty_default_convolution", torch.float32, (4, 32, 12, 14), (48, 32, 3, 3))
faulty(multiplied, "faulty_default_product", torch.bfloat16, (6, 2000), (2000, 3))
