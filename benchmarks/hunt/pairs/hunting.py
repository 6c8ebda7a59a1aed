"""What the pairs of this folder share. Each runs forward and backward in bfloat16, on a GPU or the simulator.

pip install --no-deps fla-core==0.6.2 einops
kernfuzz run benchmarks/hunt/pairs --corpus benchmarks/hunt/corpus --device sim
"""

import torch

import kernfuzz as kf

MODERATE, SMALL = kf.Input(low=-4, high=4), kf.Input(low=-0.25, high=0.25)


def normal(*shape, dtype=torch.bfloat16, grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(dtype).requires_grad_(grad)


def span(least, most):
    return kf.Dim("size", least, most)


def among(*sizes):
    """For a size that is a constexpr of the kernel, so that each one is compiled anew."""
    return kf.Dim.of("size", *sizes)


def varied(example, *options):
    """The example with each set of options. Their values are then fuzzed in every combination."""
    return [example | each for each in options]


def hunt(name, kernel, reference, example, dims, **options):
    kf.pair(kernel, reference, example=example, name=name, dims=dims, requires="cuda", **options)
