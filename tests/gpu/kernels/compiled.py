"""torch.compile, past its limit of recompilations and with CUDA graphs."""

import torch
from doubling import DENSE, double

import kernfuzz as kf

SIZES = range(2, 14)


@torch.compile(dynamic=False)
def right_only_if_compiled(x):
    return x * (2 if torch.compiler.is_compiling() else 3)


@torch.compile(dynamic=False, mode="reduce-overhead")
def in_a_graph(x):
    return x + x


@kf.target(
    double,
    dims={"size": kf.Dim.of("size", *SIZES)},
    examples=[kf.Example(dims={"size": size}) for size in SIZES],
    **DENSE,
)
def many_shapes(x):
    return right_only_if_compiled(x)


GRAPHED = DENSE | {"dims": {"size": kf.Dim.of("size", 64, 1000)}}
kf.target(double, name="graphed", **GRAPHED)(lambda x: in_a_graph(x))
# torch 2.11's compiled backward pass faults on an upstream gradient that is not aligned.
ALIGNED = {"grads": ["x"], "inputs": {"grad_out": kf.Input(aligned=True)}}
kf.target(double, name="graphed_backward", **ALIGNED, **GRAPHED)(lambda x: in_a_graph(x))


@kf.target(
    double, grads=["x"], dims={"size": 64}, inputs={"x": kf.Input(aligned=True, values="ones")}, **DENSE
)
def faulty_compiled_gradient(x):
    """Its backward pass takes the upstream gradient to be aligned."""
    return in_a_graph(x)
