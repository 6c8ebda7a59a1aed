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
ALIGNED = dict.fromkeys(("x", "grad_out"), kf.Input(aligned=True))
kf.target(double, name="graphed_backward", grads=["x"], inputs=ALIGNED, **GRAPHED)(lambda x: in_a_graph(x))


@kf.target(
    double,
    backend="torch",
    grads=["x"],
    dims={"size": 64},
    inputs={"x": kf.Input(layouts="dense"), "grad_out": kf.Input(layouts="unaligned")},
)
def faulty_compiled_gradient(x):
    """torch 2.11 compiles for an aligned upstream gradient, and faults if the first that it gets is not."""
    return in_a_graph(x)
