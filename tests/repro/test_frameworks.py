"""Scripts for torch, Triton and jax kernels."""

import importlib.util
import threading

import pytest

from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.repro.verify import failing_script
from kernfuzz.triage.capture import capture
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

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

@kf.target(kf.op(x=kf.Tensor(2, 2))(lambda x: 2 * x), backend="torch", dtypes=["bfloat16"], grads=["x"])
def kernel(x):
    return Double.apply(x)
""",
    "triton": """
import os
import torch, triton, triton.language as tl
from triton.language.extra.libdevice import tanh

@triton.jit
def apply(x, out):
    tl.store(out, tanh(tl.load(x)))

@kf.target(kf.op(x=kf.Tensor(1))(lambda x: np.tanh(x)), backend="torch", grads=["x"])
def kernel(x):
    apply[(1,)](x, out := torch.empty(1))
    return out

@kernel.backward
def _(grad_out, result):
    return {"x": grad_out * (1 - result ** (2 if "FIXED" in os.environ else 1))}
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
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    file = kernfuzz.path / kernfuzz.write(KERNELS[backend])
    with Worker(WorkerSettings((str(file),), device="cpu")) as worker:
        profile = worker.catalog().profiles["kernel"]
        case = Case(plain_recipe(profile.space, profile.space.dtypes[0], {}))
        call = Call(
            "kernel", case.with_array("grad_out", layout="transposed") if backend == "torch" else case
        )
        (verdict,) = worker.run([call])
        finding = capture(worker, profile, [call], verdict.failure, verdict.where)
        draft = failing_script(worker, finding, kernfuzz.path, threading.Event())
    assert not draft.whole_modules and not draft.command
    assert "dirty_heap" not in draft.text
    (script := kernfuzz.path / "script.py").write_text(draft.text, encoding="utf-8")
    assert "FAILED (gradients): grad_x" in run_alone(script).stdout
    assert run_alone(script, FIXED="1").returncode == 0
