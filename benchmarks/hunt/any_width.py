"""jax's vmap fault, from a declaration that leaves the points' width free. It needs a width of 3."""

import kernfuzz as kf
from kernfuzz_targets.upstream_faults import POINTS, faulty_jax_squared_norms, squared_norms

WIDTH = kf.Dim("width", 1, 8)
op = kf.op(matrix=kf.Tensor(WIDTH, WIDTH), points=kf.Tensor(POINTS, WIDTH))(squared_norms.truth.function)
any_width = kf.target(op, backend="jax", name="jax_squared_norms_any_width")(
    faulty_jax_squared_norms.kernel.function
)
del faulty_jax_squared_norms  # or it would be a target of this file too
