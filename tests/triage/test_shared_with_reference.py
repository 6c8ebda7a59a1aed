"""A finding says so where the user's own reference goes wrong as the kernel does, and only there."""

import pytest

KERNELS = """
import torch

X = torch.randn(24)

def naive(x):
    kf.assume(abs(x) < 1e4)
    return x * x / 1024

def wide(x):
    return (x.float() * x.float() / 1024).to(x.dtype)

def pair(name, kernel, reference, example, **options):
    kf.pair(kernel, reference, example=example, name=name, **options)

pair("shared_overflow", lambda x: x * x / 1024, naive, X.half())
pair("own_overflow", lambda x: x * x / 1024, wide, X.half())
pair("own_constant", lambda x: x * x / 1000, naive, X)
pair("shared_in_numpy", lambda x: x * x / 1024, lambda x: x * x / 1024, X.half().numpy())

@kf.op(x=kf.Tensor(8, low=300, high=400))
@kf.from_jax
def squared(x):
    return x * x / 1024

kf.target(squared, backend="torch", dtypes=["float16"], name="shared_across")(lambda x: x * x / 1024)

pair("own_large_integer", lambda x: (x > 0) + 2**60 + 1, lambda x: (x > 0) + 2**60, X)

def cancelling(x):
    return x * 65 - x * 64

LOOSE_OUTPUT = {"precision": kf.Precision(compute="float32"), "outputs": {"out": kf.Output(atol=1e30)}}
for name, reference in ("shared_gradient", cancelling), ("own_gradient", lambda x: x * 1):
    pair(name, cancelling, reference, X.bfloat16().requires_grad_(), **LOOSE_OUTPUT)

@kf.op(x=kf.Tensor(8, low=300, high=400))
def declared(x):
    return x * x / 1024

kf.target(declared, backend="numpy", dtypes=["float16"], name="own_declared")(lambda x: x * x / 1024)
"""
NAMES = ["shared_overflow", "shared_in_numpy", "shared_across", "shared_gradient"]
NAMES += ["own_overflow", "own_constant", "own_gradient", "own_declared", "own_large_integer"]


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 200, "--max-findings", 1)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_is_named_only_where_it_shares_the_fault(run, name):
    finding = run.finding(name)
    said = any(line.startswith("the reference itself") for line in finding["explanation"])
    assert said == name.startswith("shared"), run.output
    assert ("compute= rules out" in " ".join(finding["explanation"])) == (name == "shared_gradient")
    assert finding["message"].startswith("grad_x") == name.endswith("gradient")
