"""Pairs under the real command: from an example to a finding, its replay and its script."""

import subprocess
import sys

import pytest

TORCH = """
import torch


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def fused(a, gain):
    return torch.nn.functional.rms_norm(a, a.shape[-1:], gain, 1e-6)


def short(a, gain):
    return a * torch.rsqrt(a[:, :16].pow(2).mean(-1, keepdim=True) + 1e-6) * gain


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return grad


class Fused(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Unbiased(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def add_rows(table, rows, updates):
    table.index_add_(0, rows, updates)


def put_rows(table, rows, updates):
    table[rows] += updates


def prefix(a, b):
    return a.narrow(0, 0, len(b)) + b


def strict_prefix(a, b):
    assert len(a) >= len(b)
    return prefix(a, b)


small = {"max_elements": 4096}
example = (torch.randn(4, 8), torch.randn(8))
kf.pair(fused, rms_norm, example=example, **small)
kf.pair(short, rms_norm, example=example, **small)
kf.pair(Scale.apply, lambda x: 2 * x, example=torch.randn(4, requires_grad=True), **small)
layer, unbiased = torch.nn.Linear(8, 3), Unbiased(8, 3)
kf.pair(Fused(8, 3), layer, example=example[0], **small)
kf.pair(unbiased, layer, example=example[0], **small)
scatter = (torch.randn(5, 3), torch.tensor([4, 1]), torch.randn(2, 3))
kf.pair(add_rows, add_rows, example=scatter, **small)
kf.pair(put_rows, add_rows, example=scatter, **small)
kf.pair(strict_prefix, prefix, example=(torch.randn(8), torch.randn(4)), **small)
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(TORCH), "--cases", 60, "--max-findings", 1)


@pytest.mark.parametrize("name", ["fused", "Fused", "add_rows", "strict_prefix"])
def test_a_correct_kernel_passes(run, name):
    assert run.target(name)["status"] == "passed", run.output


def test_faults_are_found_and_shrunk(run):
    assert run.finding("short")["dims"] == {"x_0": 1, "x_1": 17}
    assert run.finding("Scale")["kind"] == "gradient"
    assert run.finding("Unbiased")["kind"] == "mismatch"
    assert "duplicates in rows" in run.finding("put_rows")["needs"]


def test_the_run_prints_the_declaration_and_counts_what_the_reference_rejects(run):
    assert "@kf.op(x=kf.Tensor(X_0, X_1), weight=kf.Tensor(X_1))\n@kf.from_torch\n" in run.output
    assert "return short(x, weight)" in run.output
    assert any("the reference raises RuntimeError" in why for why in run.target("strict_prefix")["left_out"])


@pytest.mark.parametrize("name", ["Scale", "Unbiased"])
def test_a_finding_gets_a_script_without_kernfuzz(run, shared_kernfuzz, name):
    script = shared_kernfuzz.path / f"script_{name}.py"
    made = shared_kernfuzz("repro", run.finding(name)["id"], "kernels.py", "-o", script.name)
    assert script.exists(), made.output
    assert "import kernfuzz" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "FAILED" in done.stderr


def test_a_jax_reference_gets_indices_in_range(kernfuzz):
    source = """
        import jax.numpy as jnp

        def gather(table, rows):
            return table[rows]

        example, few = (jnp.ones((10, 4)), jnp.array([0, 2, 1])), {"table_1": 4, "rows_0": 3}
        kf.pair(lambda t, r: jnp.take(t, r, 0), gather, example=example, name="right", dims=few)
        kf.pair(lambda t, r: t[r % 8], gather, example=example, name="wraps", dims=few)
    """
    run = kernfuzz("run", kernfuzz.write(source), "--cases", 20, "--max-findings", 1)
    assert "kf.Indices(ROWS_0, below=TABLE_0, dtype='int32')" in run.output
    assert run.target("right")["status"] == "passed", run.output
    assert run.finding("wraps")["dims"]["table_0"] == 9
