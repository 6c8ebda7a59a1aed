"""Scripts for torch and jax kernels."""

import pytest

KERNELS = {
    "torch": """
import os
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return 2 * (grad if "FIXED" in os.environ else grad.as_strided(grad.shape, (2, 1)))

@kf.target(
    kf.op(x=kf.Tensor(2, 2))(lambda x: 2 * x),
    backend="torch",
    dtypes=["bfloat16"],
    grads=["x"],
    inputs={"grad_out": kf.Input(layouts=["transposed"])},
)
def kernel(x):
    return Double.apply(x)
""",
    "jax": """
import os
import jax

@kf.target(kf.op(x=kf.Tensor(2))(lambda x: x / 3), backend="jax", dtypes=["float64"], grads=["x"])
def kernel(x):
    return x / 3 if "FIXED" in os.environ else jax.lax.stop_gradient(x) / 3
""",
}


@pytest.mark.parametrize("backend", KERNELS)
def test_a_wrong_gradient_fails_its_script_until_it_is_fixed(backend, kernfuzz, run_alone):
    pytest.importorskip(backend)
    file = kernfuzz.write(KERNELS[backend])
    run = kernfuzz("run", file, "--max-findings", 1, "--engine", "sampler", "--device", "cpu")
    written = kernfuzz("repro", run.finding("kernel")["id"], file, "--device", "cpu", "-o", "script.py")
    assert written.code == 0 and "whole modules" not in written.output, written.output
    assert "FAILED (gradients): grad_x" in run_alone(kernfuzz.path / "script.py").stdout
    assert run_alone(kernfuzz.path / "script.py", FIXED="1").returncode == 0
