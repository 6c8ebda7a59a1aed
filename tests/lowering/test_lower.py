"""`kernfuzz lower`, through the real command."""

from importlib.util import find_spec

import pytest

from kernfuzz.backends.cuda.compiler import has_nvrtc

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs jax")
needs_gpu_compilers = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton") and has_nvrtc()), reason="needs torch, Triton and NVRTC"
)


def lower(project, *arguments):
    return project("lower", *arguments, "--json", "summary.json")


def counts(target, group):
    return target["kernels"][0]["counts"][group]


@pytest.fixture(scope="module")
def tpu(shared_kernfuzz):
    patterns = ["matmul_*", "row_scatter_*", "lane_scatter_*", "random_bits_*"]
    return lower(
        shared_kernfuzz, *patterns, "--for", "tpu", "--listing", "--slope", "rows=64,128", "--per", 8
    )


@needs_jax
def test_every_pallas_target_lowers_as_declared(tpu):
    assert tpu.code == 0, tpu.output
    for target in tpu.json["targets"]:
        assert target["status"] == ("passed" if target["name"].endswith("_pallas") else "skipped")


@needs_jax
def test_lane_scatter_lowers_as_a_gather_and_not_as_a_set(tpu):
    assert tpu.target("lane_scatter_set_pallas")["lowers"] is False
    assert (
        "Unimplemented primitive in Pallas TPU lowering" in tpu.target("lane_scatter_set_pallas")["message"]
    )
    assert "does not lower for tpu, as declared" in tpu.output
    assert counts(tpu.target("lane_scatter_gather_pallas"), "compute")["tpu.dynamic_gather"] == 1


@needs_jax
def test_the_row_scatter_lists_its_dmas_and_waits(tpu):
    assert sorted(counts(tpu.target("row_scatter_pallas"), "dma").values()) == [2, 2]
    assert "tpu.enqueue_dma source(" in tpu.output


@needs_jax
def test_mosaic_slopes_count_registers_and_are_labelled(tpu):
    assert tpu.target("random_bits_hardware_pallas")["slope"]["counts"]["compute"] == 1
    threefry = tpu.target("random_bits_threefry_pallas")
    # 20 rounds of an add, a rotation in three steps and a XOR, and then the keys and the counter.
    assert 100 < threefry["slope"]["counts"]["compute"] < 130
    assert counts(threefry, "store") == {"tpu.vector_store <64x128xi32>": 8}
    assert "before assembly" in threefry["unit"]


PALLAS = """
import jax
from jax.experimental import pallas as pl

ROWS = kf.Dim("rows", 8, 64, multiple_of=8)
same = kf.op(x=kf.Tensor(ROWS, 128))(lambda x: x)

def declare(name, body, **options):
    @kf.target(same, backend="jax", name=name, **options)
    def kernel(x):
        def call(x_ref, out_ref):
            out_ref[...] = body(x_ref[...])
        tpu = pl.pallas_call(call, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
        if jax.default_backend() != "tpu":
            return x
        return np.asarray(jax.lax.platform_dependent(x, tpu=tpu, default=lambda x: x))

declare("sorts", jax.numpy.sort)
declare("repaired", jax.numpy.sign, lowers={"tpu": False})
"""


@needs_jax
def test_a_verdict_other_than_the_declared_one_fails(kernfuzz):
    result = lower(kernfuzz, kernfuzz.write(PALLAS))
    assert result.code == 1, result.output
    assert [(t["status"], t["lowers"]) for t in result.json["targets"]] == [
        ("failed", False),
        ("failed", True),
    ]
    assert "but is declared not to" in result.output


GPU = """
import torch, triton, triton.language as tl

same = kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))(lambda x: x * 1)

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.jit
def copy(x, out, N: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)))

@kf.target(same, backend="torch", requires="cuda")
def odd_range(x):
    copy[(1,)](x, x, len(x))
    return x

@kf.target(same, backend="torch", grads="x", requires=lambda device: device.type == "cuda")
def broken_backward(x):
    copy[(1,)](x, x, 2)
    return x

@broken_backward.backward
def _(grad_out):
    kf.CudaKernel("__global__ void back(float* g) { *g = y; }", "back").launch(1, 1, grad_out)
    return {"x": grad_out}

@triton.autotune([triton.Config({"N": n}) for n in (2, 4, 6)], key=["most"], prune_configs_by={
    "early_config_prune": lambda configs, named, **options: configs[: named["most"]]})
@triton.jit
def tuned(x, most, N: tl.constexpr):
    tl.static_assert(N > 2)
    tl.store(x + tl.arange(0, N), 0)

kf.target(same, backend="torch", name="first_dropped")(lambda x: tuned[(1,)](x, 2) and x)
kf.target(same, backend="torch", name="last_bad")(lambda x: tuned[(1,)](x, 3) and x)

@kf.target(kf.op(x=kf.Tensor(4), fast=kf.Choice(False, True))(lambda x, fast: x * 1), backend="torch")
def by_choice(x, fast):
    copy[(1,)](x, x, 3 if fast and torch.cuda.get_device_capability() == (9, 0) else 2)
    return x

@kf.target(same, backend="torch")
def plain(x):
    return x * 1

@kf.target(same, backend="torch")
def wants_the_device(x):
    assert x.is_cuda

@kf.target(same, backend="torch", lowers={"sm90": False})
def misspelt(x):
    return x
"""


@pytest.fixture(scope="module")
def gpu(shared_kernfuzz):
    patterns = ["*matmul_*_cuda", "faulty_matmul_*_cuda", "row_scatter_*triton", "random_bits_*_triton"]
    patterns += ["ttt_*_cuda", "ttt_*_triton", "bev_pool*_triton"]
    return lower(shared_kernfuzz, *patterns, shared_kernfuzz.write(GPU), "--for", "sm_90", "--dims", "n=3")


@needs_gpu_compilers
def test_every_gpu_target_compiles_to_sass(gpu):
    ours = [target for target in gpu.json["targets"] if target["name"].endswith(("_cuda", "_triton"))]
    assert [target["status"] for target in ours] == ["passed"] * 13, gpu.output
    assert counts(gpu.target("matmul_tiled_cuda"), "compute")["FFMA"] % 16 == 0
    assert counts(gpu.target("matmul_tiled_cuda"), "load")["LDG.E.U16"] % 2 == 0
    assert [kernel["name"] for kernel in gpu.target("bev_pool_triton")["kernels"]] == [
        "forward_kernel",
        "backward_kernel",
    ]
    assert (gpu.target("first_dropped")["status"], len(gpu.target("first_dropped")["kernels"])) == (
        "passed",
        1,
    )
    assert "STG.E" in gpu.target("random_bits_philox_triton")["kernels"][0]["listing"]


@needs_gpu_compilers
@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("odd_range", "failed", "power of 2"),
        ("broken_backward", "failed", 'identifier "y" is undefined'),
        ("last_bad", "failed", "power of 2"),
        ("by_choice", "failed", "with fast=True"),
        ("plain", "skipped", "launches no Triton or CUDA kernel"),
        ("wants_the_device", "inconclusive", "its adapter raised AssertionError"),
        ("misspelt", "inconclusive", "did you mean 'sm_90'"),
    ],
)
def test_what_does_not_compile_says_why(gpu, name, status, message):
    assert gpu.code == 2
    assert gpu.target(name)["status"] == status
    assert message in gpu.target(name)["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--for", "sm_9"], "unknown platform 'sm_9'"),
        (["--dims", "rows"], "--dims takes"),
        (["--dims", "row=8"], "did you mean 'rows'"),
        (["--slope", "rows=8,8"], "two different sizes"),
        ([], "no target was lowered"),
    ],
)
def test_bad_usage_and_lowering_nothing_exit_with_2(kernfuzz, arguments, message):
    result = kernfuzz("lower", "matmul_reused_model", *arguments)
    assert result.code == 2
    assert message in result.output
