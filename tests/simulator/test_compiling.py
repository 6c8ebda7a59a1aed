"""Configurations share one compilation, unless the kernel can tell them apart."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def store_seven(out):
    tl.store(out, 7)


@triton.jit
def store_warps(out):
    tl.store(out, tl.extra.cuda.num_warps())


@pytest.mark.parametrize(
    ("kernel", "stored", "compilations"), [(store_seven, [7, 7, 7], 1), (store_warps, [1, 8, 2], 3)]
)
def test_warps_cost_a_compilation_only_if_the_kernel_reads_them(
    launch, monkeypatch, kernel, stored, compilations
):
    from kernfuzz.backends.simulated import triton_compiler

    compile_it, compiled = triton_compiler._ttir, []
    monkeypatch.setattr(triton_compiler, "_ttir", lambda *each: compiled.append(each) or compile_it(*each))
    out = torch.zeros(3, dtype=torch.int32)
    for index, warps in enumerate([1, 8, 2]):
        launch(kernel, 1, out[index:], num_warps=warps, num_stages=index + 1)
    assert out.tolist() == stored
    assert len(compiled) == compilations


@triton.jit
def store_given(out, VALUE: tl.constexpr, count, LAST: tl.constexpr):
    tl.store(out, VALUE * count + LAST)


def test_a_compiled_kernel_may_be_launched_without_its_last_constexprs_only(simulated_triton):
    out = torch.zeros(1, dtype=torch.int32)
    compiled = store_given[(1,)](out, 2, 3, 1)[1, 1, 1]
    compiled(out, 2, 5)
    assert out.item() == 11
    with pytest.raises(TypeError, match="has no count"):
        compiled(out, 5)


def test_a_benchmark_calls_its_function_once(simulated_triton):
    calls = []
    assert triton.testing.do_bench(lambda: calls.append(1), 5, 5, quantiles=[0.2, 0.8]) == [1.0, 1.0]
    assert calls == [1]
