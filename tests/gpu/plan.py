"""The checks. A target whose name begins with `faulty_` must give a finding, and any other must pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sequel:
    """A command on the first finding of a check's run, whose id replaces "ID"."""

    arguments: tuple[str, ...]
    code: int
    prints: tuple[str, ...] = ()  # regular expressions


@dataclass(frozen=True)
class Check:
    name: str
    targets: tuple[str, ...]  # a path starts at the folder that holds kernels/ and examples/
    flags: tuple[str, ...] = ()
    command: str = "run"
    cases: int = 200
    seconds: int = 45  # for drawing cases; shrinking a failure comes on top
    fewest: int = 1  # the cases that each correct target must get through in that time
    device: str = "cuda"
    stand_in: str = "cpu"  # the device of a rehearsal
    kinds: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by faulty target; otherwise any
    needs: Mapping[str, str] = field(default_factory=dict)  # by faulty target: words among its needs
    prints: tuple[str, ...] = ()  # regular expressions
    where: str = "cuda"  # how the place of every case must begin
    whole: bool = False  # no case of a correct target may be left out
    leaves: Mapping[str, int] = field(default_factory=dict)  # at least so many files of each pattern
    sequels: tuple[Sequel, ...] = ()
    program: str | None = None  # it is skipped without this
    release: tuple[str, str] | None = None  # of a library: it is skipped on any other, which may be mended
    hopper: bool = False  # it is skipped on any other GPU


OUT_OF_REACH = [
    "Pallas on a TPU, and the Ascend adapter: they need those devices",
    "a GPU other than the first, as the suite uses one",
    "a kernel that never ends, which could leave the GPU unusable",
    "torch's layer_norm past 2**32 elements, which is beyond the truth's memory",
]
# Shorter than a build, so a build that counted as the kernel's time would show.
IMPATIENT = ("--timeout", "5s")
REDUCED = ("--seeds", "2", "--grid", "batch=1,2", "--timeout", "2m")
AGREEMENT = {"flags": ("--timeout", "3m"), "cases": 1, "seconds": 220, "stand_in": "sim", "whole": True}
TORCH, JAX = ("torch", "2.11"), ("jax", "0.11")
OVERRUN = "kernels/cuda_kernels.py::faulty_overrun"


def _named(file: str, *names: str) -> tuple[str, ...]:
    return tuple(f"kernels/{file}.py::{name}" for name in names)


# The longest come first.
CHECKS = (
    Check(
        "sanitizer",
        (OVERRUN,),
        program="compute-sanitizer",
        sequels=(
            Sequel(
                ("triage", "ID", OVERRUN, "--sanitizer", "--time", "5s"),
                code=1,
                prints=(r"memcheck: [1-9]", r"Invalid __global__ write", r"racecheck: 0 ", r"synccheck: 0 "),
            ),
        ),
    ),
    Check(
        "torch-compile",
        _named("compiled", "many_shapes"),
        IMPATIENT,
        cases=40,
        seconds=180,
        fewest=40,
        whole=True,
    ),
    Check(
        "cuda-graphs", _named("compiled", "graphed*"), IMPATIENT, cases=40, seconds=180, fewest=40, whole=True
    ),
    Check("simulator-extensions", _named("cuda_agreement", "extension_*"), **AGREEMENT),
    Check("simulator-cuda", _named("cuda_agreement", "kernel_*"), **AGREEMENT),
    Check("sweep-cuda", ("ttt_fused_cuda",), REDUCED, command="sweep", stand_in="sim"),
    Check("sweep-triton", ("ttt_fused_triton",), REDUCED, command="sweep"),
    Check(
        "launch-errors",
        _named("extension", "on_the_current_stream", "faulty_block_size"),
        IMPATIENT,
        seconds=120,
        kinds={"faulty_block_size": ("exception",)},
        whole=True,
        leaves={"saw-a-side-stream": 1},
    ),
    Check(
        "side-streams",
        (*_named("extension", "faulty_default_stream"), "kernels/default_stream.py"),
        seconds=120,
        needs={"faulty_default_stream": "side stream"},
    ),
    Check(
        "spoiled-context", _named("cuda_kernels", "faulty_trap", "doubled"), kinds={"faulty_trap": ("crash",)}
    ),
    Check(
        "replay-and-repro",
        (OVERRUN,),
        kinds={"faulty_overrun": ("out-of-bounds",)},
        sequels=(Sequel(("replay", OVERRUN), code=1), Sequel(("repro", "ID", OVERRUN), code=0)),
    ),
    Check("field-attention", _named("field_faults", "faulty_cudnn_attention"), cases=20, release=TORCH),
    Check("field-alignment", _named("field_faults", "faulty_unaligned_attention"), cases=20, release=TORCH),
    Check("field-compiled", _named("compiled", "faulty_compiled_gradient"), cases=20, release=TORCH),
    Check("field-vector", _named("field_faults", "faulty_jax_vector_product"), release=JAX),
    Check("field-pooling", _named("field_faults", "faulty_channels_last_pool"), release=TORCH),
    Check("field-sums", _named("field_faults", "faulty_cumsum", "faulty_gather"), release=TORCH),
    Check("simulator", _named("agreement", "agrees_*"), ("--timeout", "2m"), cases=2, whole=True),
    Check("autotuning", _named("autotuned", "tuned*"), (*IMPATIENT, "--workers", "2"), whole=True),
    Check(
        "autotuning-faults",
        _named("autotuned", "faulty_*"),
        needs={"faulty_accumulating": "trials", "faulty_grid": "tuned to"},
    ),
    Check("stock-torch-a-f", ("torch_[a-f]*",), cases=100),
    Check("stock-torch-g-m", ("torch_[g-m]*",), cases=100),
    Check("stock-torch-n-z", ("torch_[n-z]*",), cases=100),
    Check("stock-jax", ("jax_*", "bev_pool*_jax"), cases=30),
    Check("fast-weight", ("ttt_*",)),
    Check("bev-pooling", ("bev_pool*_torch", "bev_pool*_triton")),
    Check("matmul", ("matmul_*_cuda",), stand_in="sim"),
    Check("scatter-and-bits", ("row_scatter*_triton", "random_bits_philox_triton")),
    Check("faulty-matmul", ("faulty_matmul_reused_cuda",)),
    Check("faulty-scatter", ("faulty_row_scatter_triton",)),
    Check("faulty-bev-pooling", ("faulty_bev_pool_triton",)),
    Check("faulty-fast-weight", ("faulty_ttt_step_triton",)),
    Check("examples", ("examples/fp8_matmul.py", "examples/module.py", "examples/out_buffer.py")),
    Check(
        "shared-memory",
        _named("cuda_kernels", "*_shared_memory", "tensor_cores", "grid_barrier"),
        # The other checks' processes now and then overwrite the poison.
        kinds={"faulty_stale_shared_memory": ("uninitialized", "nondeterministic")},
        prints=("changes with what fresh memory holds",),
    ),
    Check("tensor-cores", _named("tensor_cores", "cores_*"), seconds=90, fewest=100, stand_in="sim"),
    Check("tensor-cores-faults", _named("tensor_cores", "faulty_*"), cases=500, stand_in="sim", hopper=True),
    Check("tensor-cores-model", _named("tensor_cores", "agrees_*"), hopper=True, **AGREEMENT),
    Check("pairs", _named("pairs", "module_*", "table_*"), cases=50, whole=True),
    Check(
        "torch-defaults",
        _named("pairs", "faulty_*"),
        seconds=120,
        prints=("cudnn.allow_tf32 = False", "allow_bf16_reduced_precision_reduction = False"),
    ),
    Check(
        "candidates",
        tuple(f"kernels/task/{name}.py" for name in ("reference", "right", "wrong", "no_kernel")),
        ("--cases", "30", "--seed", "1"),
        command="check",
        stand_in="sim",
    ),
    Check("pallas", _named("pallas_kernels", "pallas_compiled"), cases=30),
    Check(
        "pallas-interpreted", _named("pallas_kernels", "pallas_interpreted"), cases=30, where="Pallas generic"
    ),
    Check(
        "two-workers",
        _named("workers", "*_shares_the_gpu"),
        ("--workers", "2"),
        cases=2000,
        device="cuda:0",
        leaves={"worker-*": 2},
    ),
    Check("lookahead", _named("workers", "keeps_the_gpu_busy"), leaves={"truth-while-busy": 1}),
    Check("precision-flags", _named("workers", "*_tf32")),
)
