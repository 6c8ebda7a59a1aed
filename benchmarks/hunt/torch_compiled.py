"""torch's operators under torch.compile, against the ready-made ops. On a CPU this needs a C++ compiler.

kernfuzz run benchmarks/hunt/torch_compiled.py --timeout 5m
"""

import functools

import kernfuzz as kf
from kernfuzz_targets import ops, stock_torch

KERNELS = {
    "softmax": (lambda x: x.softmax(-1), ["x"]),
    "layer_norm": (stock_torch.layer_norm, ["x", "weight", "bias"]),
    "log_softmax": (lambda x: x.log_softmax(-1), ["x"]),
    "logsumexp": (lambda x: x.logsumexp(-1), ["x"]),
    "softplus": (lambda x: stock_torch.functional().softplus(x), ["x"]),
    "elu": (lambda x: stock_torch.functional().elu(x), ["x"]),
    "cumsum": (lambda x: x.cumsum(-1), ["x"]),
    "swiglu": (lambda gate, up: stock_torch.functional().silu(gate) * up, ["gate", "up"]),
    "gelu_tanh": (lambda x: stock_torch.functional().gelu(x, approximate="tanh"), ["x"]),
}
# Sizes of 0 and 1 would each be compiled apart, as would every layout.
DIMS = {"rows": kf.Dim("rows", 2, 256), "cols": kf.Dim("cols", 2, 8192)}


def compiled(kernel):
    @functools.cache
    def program():
        import torch

        # Past its limit of recompilations, torch.compile would run the eager operator in silence.
        torch._dynamo.config.recompile_limit = 256
        return torch.compile(kernel, dynamic=True, fullgraph=True)

    return functools.wraps(kernel)(lambda **inputs: program()(**inputs))


for name, (kernel, grads) in KERNELS.items():
    options = {"backend": "torch", "dims": DIMS, "grads": grads, "contiguous": True}
    kf.target(getattr(ops, name), name=f"compiled_{name}", **options)(compiled(kernel))
