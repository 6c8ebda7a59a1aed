"""More ways of writing an extension than the tests have time to build.

kernfuzz simulate -m pytest benchmarks/extensions/idioms.py
"""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load

from kernfuzz.declare.options import Skip

SOURCES = [str(Path(__file__).with_name(name)) for name in ("binding.cpp", "plain.cu", "libraries.cu")]


@pytest.fixture(scope="module")
def extension():
    flags = ["-O3", "-arch=sm_80", "-DFACTOR=2", "-Xptxas", "-v", "--threads", "4", "-Xcompiler", "-O3"]
    return load("idioms", SOURCES, extra_cflags=["-O3"], extra_cuda_cflags=flags, extra_ldflags=["-lcublas"])


@pytest.fixture
def x():
    return torch.arange(20.0, device="cuda")


@pytest.mark.parametrize("name", ["twice", "wrapped", "through_a_dead_temporary"])
def test_doubling(extension, x, name):
    x = x[::2] if name == "through_a_dead_temporary" else x
    y = getattr(extension, name)(x)
    assert y.is_cuda and y.equal(2 * x)


def test_a_method(extension, x):
    assert extension.Doubler().run(x).equal(2 * x)


def test_a_cooperative_launch(extension, x):
    assert extension.grid_sum(x).item() == x.sum().item()


def test_a_scan_of_cub(extension):
    x = torch.ones(9000, dtype=torch.int32, device="cuda")
    assert extension.prefix_sums(x).equal(x.cumsum(0).int())


def test_a_table_of_pointers(extension, x):
    assert extension.add_all([x, x + 1, x]).equal(3 * x + 1)


def test_a_variable_outlasts_its_launch(extension):
    assert extension.counted(3).item() == 3


def test_new_tensors_are_where_they_were_asked_for(extension, x):
    made = extension.made(x)
    assert [each.is_cuda for each in made] == [True] * 9 + [False] * 3
    assert made[-1].is_pinned()


def test_an_op_has_a_kernel_for_each_device(extension, x):
    assert torch.ops.idioms.twice(x).equal(2 * x)
    assert torch.ops.idioms.twice(x.cpu()).equal(3 * x.cpu())


@pytest.mark.parametrize("as_an_op", [False, True])
def test_a_backward_pass_in_cpp(extension, x, as_an_op):
    (torch.ops.idioms if as_an_op else extension).differentiable(x.requires_grad_()).sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [2] * 20


def test_a_launch_from_another_thread_is_a_skip(extension, x):
    with pytest.raises(Skip, match="thread"):
        extension.from_a_thread(x)
