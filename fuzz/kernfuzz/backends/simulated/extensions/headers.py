"""The headers that an extension gets in place of torch's and CUDA's, and which of torch's own it needs."""

import functools
import os
import re
import shutil
from pathlib import Path

from kernfuzz.backends.simulated.extensions import cache
from kernfuzz.backends.simulated.extensions.toolchain import NATIVE, TORCH

_UMBRELLAS = ("ATen/ATen.h", "torch/all.h", "torch/extension.h", "torch/torch.h", "torch/types.h")
_OF_C10 = ("CUDAException", "CUDAFunctions", "CUDAGuard", "CUDAStream", "CUDACachingAllocator")
_OF_ATEN = ("CUDAContext", "CUDAContextLight", "Exceptions")
_OF_LIBRARIES = ("cublas_v2", "cublasLt", "cusparse", "cusolverDn", "cudnn", "curand", "curand_kernel")
# By folder: each header, and what it includes instead.
_REPLACED = {
    "lean": dict.fromkeys(_UMBRELLAS, "lean.h"),
    "first": {f"c10/cuda/{name}.h": "torch_cuda.h" for name in _OF_C10}
    | {f"ATen/cuda/{name}.h": "torch_context.h" for name in _OF_ATEN},
    # Where the real ones are missing.
    "last": {f"{name}.h": "libraries.h" for name in _OF_LIBRARIES}
    | {"c10/cuda/impl/cuda_cmake_macros.h": "torch_cuda.h"},
}
# What is in a source that needs one of these parts.
_PARTS = {
    r"PYBIND11|pybind11|\bpy::|\bPy[A-Z_]": ("torch/csrc/Exceptions.h", "torch/csrc/utils/pybind.h"),
    r"TORCH_LIBRARY|torch::Library": ("torch/library.h",),
    # Otherwise `torch::zeros` is `at::zeros`, which is the same.
    r"requires_grad|\btensor\s*\(": ("torch/csrc/autograd/generated/variable_factories.h",),
    r"\bautograd\b": ("torch/csrc/autograd/custom_function.h",),
    r"\bindexing\b|[.>]index(_put_)?\s*\(": ("ATen/TensorIndexing.h",),
    r"globalContext|\bat::(has[A-Z]|manual_seed)": ("ATen/Context.h",),
    r"torch::cuda::": ("torch/cuda.h",),
    r"NoGradGuard|torch::manual_seed": ("torch/utils.h",),
}
_VARIANT = re.compile(r"(_symint)?(_outf?|_)?$")
USES_TORCH = re.compile(rf"include\s*[<\"]({'|'.join(_UMBRELLAS)})")


def _write(folder: Path) -> None:
    shutil.copytree(NATIVE, folder / "native")
    for place, headers in _REPLACED.items():
        for name, ours in headers.items():
            (folder / place / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / place / name).write_text(f'#include "{"../" * (name.count("/") + 1)}native/{ours}"\n')
    for name in ("ATen/Context.h", "ATen/DeviceGuard.h"):
        (folder / "lean" / name).write_text(f"#ifndef KERNFUZZ_OPS_ALONE\n#include_next <{name}>\n#endif\n")
    # `torch::kFloat32` and its kin, without what that header includes.
    aliases = (TORCH / "include/torch/csrc/api/include/torch/types.h").read_text()
    (folder / "lean/kernfuzz_aliases.h").write_text(re.sub(r"#include.*", "", aliases))


def folder() -> Path:
    return cache.folder_of("headers", Path(__file__).read_text(), _write)


@functools.cache
def _ops() -> frozenset[str]:
    return frozenset(name.removesuffix(".h") for name in os.listdir(TORCH / "include/ATen/ops"))


def mentioned_in(source: str) -> str:
    """The includes that the lean header needs beside it. Each of torch's ops has a header of its own."""
    called = set(re.findall(r"(?<![.\w])(\w+)\s*\(", source))
    ops = _ops() & (called | {_VARIANT.sub("", name) for name in called})
    parts = [
        header for pattern, headers in _PARTS.items() if re.search(pattern, source) for header in headers
    ]
    lines = ["#define KERNFUZZ_OPS_ALONE", *(f"#include <ATen/ops/{op}.h>" for op in sorted(ops))]
    return "\n".join([*lines, "#undef KERNFUZZ_OPS_ALONE", *(f"#include <{name}>" for name in parts), ""])
