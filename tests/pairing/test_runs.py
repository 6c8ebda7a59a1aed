"""Pairs under the real command: from an example to a finding and its script."""

import pytest

TORCH = """
import torch
import triton
import triton.language as tl


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return grad


class Narrow(torch.nn.Linear):
    def forward(self, x):
        assert len(x) <= 16
        return x @ self.weight.T + self.bias


def prefix(a, b):
    return a.narrow(0, 0, len(b)) + b


def strict_prefix(a, b):
    assert len(a) >= len(b)
    return prefix(a, b)


@triton.jit
def store(out, rows, updates):
    tl.store(out + tl.load(rows + tl.program_id(0)), tl.load(updates + tl.program_id(0)))


def overwrite(table, rows, updates):
    store[rows.shape](out := table.clone(), rows, updates)
    return out


small = {"max_elements": 256, "contiguous": True}
kf.pair(Scale.apply, lambda x: 2 * x, example=torch.randn(4, requires_grad=True), **small)
narrow = Narrow(8, 3)
kf.pair(narrow, torch.nn.Linear(8, 3), example=torch.randn(20, 8), **small)
kf.pair(strict_prefix, prefix, example=(torch.randn(8), torch.randn(4)), **small)
normed = torch.nn.BatchNorm1d(3).eval()
kf.pair(normed, normed, example=torch.randn(5, 3), dtypes=["float32", "bfloat16"], **small)


def total(x):
    return x.float().sum()


def picky(x):
    assert x.dtype == torch.float32
    return total(x)


kf.pair(total, total, example=torch.randn(5), dtypes=["float32", "float64"], **small)
kf.pair(picky, total, example=torch.randn(5), dtypes=["float32", "bfloat16"], **small)


@triton.jit
def ragged(x):
    tl.store(x + tl.arange(0, 3), 0)


def falling_back(x):
    try:
        ragged[(1,)](x.clone())
    except triton.CompilationError:
        return 2 * x


def rebinding(x, y):
    y.data = x + y


def accumulating(x, y):
    y.add_(x)


def rarely_writing(x):
    return x.mul_(2) if len(x) == 2 else 2 * x


kf.pair(falling_back, lambda x: 2 * x, example=torch.randn(5), **small)
kf.pair(falling_back, lambda x: 2 * x, example=torch.randn(5), requires="cuda", name="on_cuda", **small)
kf.pair(rebinding, accumulating, example=(torch.randn(5), torch.randn(5)), **small)
kf.pair(lambda x: 2 * x, rarely_writing, example=torch.randn(5), name="rarely", dims={"x_0": 2}, **small)
scatter = (torch.randn(5), torch.tensor([4, 1]), torch.randn(2))
kf.pair(overwrite, lambda x, rows, updates: x.index_put([rows], updates), example=scatter, **small)
"""


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(TORCH), "--cases", 30, "--max-findings", 1)


def test_faults_are_found_and_shrunk(run):
    assert run.finding("Scale")["kind"] == "gradient"
    assert run.finding("Narrow")["dims"] == {"input_0": 17}


def test_an_exception_shows_only_the_users_frames(run):
    assert "in forward: assert len(x) <= 16" in run.output and "<kf.pair>" not in run.output


def test_an_exception_that_the_reference_shares_in_that_dtype_is_a_skip(run):
    assert run.target("BatchNorm1d")["status"] != "failed", run.output
    (reason,) = (why for why in run.target("BatchNorm1d")["left_out"] if "bfloat16" in why)
    assert "the reference too raises RuntimeError" in reason and "buffers keep their dtype" in reason
    assert run.finding("picky")["kind"] == "exception"


def test_an_output_may_stay_as_narrow_as_the_references_in_a_wider_dtype(run):
    assert run.target("total")["status"] == "passed", run.output


def test_a_kernel_that_never_compiled_did_not_pass_on_the_simulated_gpu(run):
    assert run.target("on_cuda")["status"] == "skipped", run.output
    assert any(
        gap.startswith("ragged: it does not compile") for gap in run.target("falling_back")["unexamined"]
    )


def test_a_kernel_may_give_a_mutated_input_other_memory(run):
    assert run.target("rebinding")["status"] == "passed", run.output


def test_a_write_that_no_example_showed_is_listed(run):
    assert run.target("rarely")["status"] == "passed", run.output
    assert any(gap.startswith("the reference's write to x") for gap in run.target("rarely")["unexamined"])


def test_stores_may_collide_where_the_reference_overwrites(run):
    assert run.target("overwrite")["status"] == "passed", run.output
    assert any("equal" in met for met in run.target("overwrite")["classes_met"])


def test_the_run_prints_the_declaration_and_counts_what_the_reference_rejects(run):
    assert "@kf.op(a=kf.Tensor(A_0), b=kf.Tensor(B_0))\n@kf.from_torch\n" in run.output
    assert "return strict_prefix(a, b)" in run.output
    assert run.target("strict_prefix")["status"] == "passed", run.output
    assert any("the reference raises RuntimeError" in why for why in run.target("strict_prefix")["left_out"])


@pytest.mark.parametrize("name", ["Scale", "Narrow"])
def test_a_finding_gets_a_script_without_kernfuzz(run, shared_kernfuzz, name):
    made = shared_kernfuzz("repro", run.finding(name)["id"], "kernels.py", "-o", f"{name}.py")
    assert "it was run without kernfuzz, and fails" in made.output
    assert "import kernfuzz" not in (shared_kernfuzz.path / f"{name}.py").read_text()
