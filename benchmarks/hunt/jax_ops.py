"""More of jax's own operators than are installed as targets, each as it comes and in float32.

kernfuzz run benchmarks/hunt/jax_ops.py
"""

import jax
import jax.numpy as jnp

import kernfuzz as kf
from kernfuzz_targets import ops


def pool(x, window, stride, padding, start, combine):
    paddings = [(0, 0)] * 2 + [(padding, padding)] * 2
    return jax.lax.reduce_window(x, start, combine, (1, 1, window, window), (1, 1, stride, stride), paddings)


def conv2d(x, weight, bias, stride, padding, dilation, groups):
    options = {"rhs_dilation": (dilation,) * 2, "feature_group_count": groups, "precision": "highest"}
    sums = jax.lax.conv_general_dilated(x, weight, (stride,) * 2, [(padding, padding)] * 2, **options)
    return sums + bias[:, None, None]


def segmented(reduce):
    def kernel(x, offsets):
        segments = len(offsets) - 1
        ids = jnp.repeat(jnp.arange(segments), jnp.diff(offsets), total_repeat_length=len(x))
        return reduce(x, ids, segments, indices_are_sorted=True)

    return kernel


KERNELS = {
    "batched_matmul": lambda a, b: jnp.matmul(a, b, precision="highest"),
    "log_softmax": lambda x: jax.nn.log_softmax(x),
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
    "cumsum": lambda x: x.cumsum(-1),
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu_tanh": lambda x: jax.nn.gelu(x),
    "softplus": lambda x: jax.nn.softplus(x),
    "elu": lambda x: jax.nn.elu(x),
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "embedding": lambda weight, ids: weight[ids],
    "gather": lambda x, index: jnp.take_along_axis(x, index, -1),
    "segment_sum": segmented(jax.ops.segment_sum),
    "segment_max": segmented(jax.ops.segment_max),
    "max_pool2d": lambda x, window, stride, padding: pool(x, window, stride, padding, -jnp.inf, jax.lax.max),
    "conv2d": conv2d,
}

for name, kernel in KERNELS.items():
    op = getattr(ops, name)
    floats = [key for key, spec in op.inputs.items() if isinstance(spec, kf.Tensor)]
    sizes = [key for key, spec in op.inputs.items() if isinstance(spec, kf.Dim)]
    kf.target(op, backend="jax", name=f"xla_{name}", grads=floats)(jax.jit(kernel, static_argnames=sizes))
