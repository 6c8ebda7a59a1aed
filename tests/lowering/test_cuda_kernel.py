"""kf.CudaKernel without a GPU: compiling, packing arguments, and what it sends to a stand-in driver."""

import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.backends.cuda.arguments import pack
from kernfuzz.backends.cuda.compiler import CudaCompileError, compile_source, has_nvrtc
from kernfuzz.backends.interpreters import kind_of
from kernfuzz.declare.options import Skip

pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")

SOURCE = """
#include <cuda_fp16.h>
template <typename T> __global__ void mixed(T* x, int count, long long stride, float scale, __half bias) {}
"""


def packed(*arguments):
    return pack("mixed", arguments, compile_source(SOURCE, "mixed<double>", "sm_90").parameters)


def test_numbers_take_the_width_of_their_parameter():
    expected = struct.pack("<Qiqfe", 0, -2, 3, 4, 0.5)
    assert b"".join(packed(None, np.int64(-2), 3, 4, np.float16(0.5))) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, 1), "takes 5 arguments, not 2"),
        ((None, 2**32, 1, 1.0, np.float16(0)), "argument 1 of mixed is a 32-bit integer, not 4294967296"),
        ((None, 1.5, 1, 1.0, np.float16(0)), "argument 1 of mixed is a 32-bit integer, not 1.5"),
        ((np.ones(2), 1, 1, 1.0, np.float16(0)), "argument 0"),
    ],
)
def test_an_argument_that_does_not_fit_is_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        packed(*arguments)


def test_a_compile_error_is_a_lowering_finding_with_the_compilers_words():
    with pytest.raises(CudaCompileError, match='identifier "y" is undefined') as caught:
        compile_source("__global__ void broken() { y = 1; }", "broken", "sm_90")
    assert kind_of(caught.value) == "lowering"
    assert kind_of(ValueError("y is undefined")) == "exception"


def test_a_gpu_that_nvrtc_does_not_know_is_a_skip_and_no_finding():
    with pytest.raises(Skip, match="does not compile for sm_20"):
        compile_source(SOURCE, "mixed<float>", "sm_20")


def test_an_instruction_of_one_architecture_compiles_for_that_one_alone():
    source = '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert compile_source(source, "fence", "sm_90").cubin.startswith(b"\x7fELF")
    with pytest.raises(CudaCompileError, match="wgmma"):
        compile_source(source, "fence", "sm_80")


def test_tensor_core_fragments_compile():
    source = """
    #include <mma.h>
    __global__ void clear(float* out) {
        nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sum;
        nvcuda::wmma::fill_fragment(sum, 0.0f);
        nvcuda::wmma::store_matrix_sync(out, sum, 16, nvcuda::wmma::mem_row_major);
    }
    """
    assert compile_source(source, "clear", "sm_90").cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("grid", [(), (1, 1, 1, 1), -1])
def test_a_bad_grid_is_refused(grid):
    with pytest.raises(ValueError, match="grid must be"):
        kf.CudaKernel(SOURCE, "mixed<float>").launch(grid, 1)


# It prints what NVIDIA's real bindings hand to it.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
int load(void** module, const char* image) { printf("load %.3s\n", image + 1); return 0; }
int find(void** function, void* module, const char* name) { printf("find %s\n", name); return 0; }
int allow(void* function, int attribute, int value) { printf("allow %d %d\n", attribute, value); return 0; }
int launch(void* function, int gx, int gy, int gz, int bx, int by, int bz, int shared, long stream,
           unsigned** arguments, void* extra) {
    printf("launch %d %d %d, %d %d %d, %d, %ld, ", gx, gy, gz, bx, by, bz, shared, stream);
    printf("%x %u\n", *arguments[0], *arguments[1]);
    return 0;
}
int together(void* function, int gx, int gy, int gz, int bx, int by, int bz, int shared, long stream,
             unsigned** arguments) {
    printf("cooperative ");
    return launch(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, 0);
}
int cuGetProcAddress_v2(const char* name, void** address, int version, long flags, int* status) {
    *address = 0;
    if (!strcmp(name, "cuGetProcAddress")) *address = cuGetProcAddress_v2;
    if (!strcmp(name, "cuModuleLoadData")) *address = load;
    if (!strcmp(name, "cuModuleGetFunction")) *address = find;
    if (!strcmp(name, "cuFuncSetAttribute")) *address = allow;
    if (!strcmp(name, "cuLaunchKernel")) *address = launch;
    if (!strcmp(name, "cuLaunchCooperativeKernel")) *address = together;
    return 0;
}
"""
DIRTYING = """
import ctypes, sys
from unittest import mock
ctypes.CDLL(sys.argv[1])
torch = sys.modules["torch"] = mock.MagicMock(Tensor=type("Tensor", (), {}))
torch.version.hip = None
torch.cuda.get_device_capability.return_value = (9, 0)
torch.cuda.current_stream().cuda_stream = 77
properties = torch.cuda.get_device_properties()
properties.shared_memory_per_block_optin, properties.multi_processor_count = 232448, 132
from kernfuzz.backends.cuda.shared_memory import FILL, dirty_shared_memory
for byte in (0x7B, 0x00, 0xFF):
    assert dirty_shared_memory(byte)
for shared in (40_000, 0):  # static memory may take the first past 48 KiB
    FILL.launch(1, 1, 0, 0, shared=shared)
FILL.launch(2, 32, 5, 6, cooperative=True)
torch.cuda.current_device.return_value = 1
torch.cuda.get_device_capability.return_value = (2, 0)  # too old for NVRTC, so it is left alone
assert not dirty_shared_memory(0xFF)
"""


@pytest.mark.skipif(
    not shutil.which("gcc") or os.path.exists("/dev/nvidiactl"), reason="needs gcc and no real driver"
)
def test_shared_memory_is_dirtied_on_the_current_stream_except_by_zero(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    done = subprocess.run(
        [sys.executable, "-c", DIRTYING, library], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "load ELF",
        "find _Z18fill_shared_memoryji",
        "allow 8 232448",
        "launch 528 1 1, 256 1 1, 232448, 77, 7b7b7b7b 58112",
        "allow 8 232448",
        "launch 528 1 1, 256 1 1, 232448, 77, ffffffff 58112",
        "allow 8 40000",
        "launch 1 1 1, 1 1 1, 40000, 77, 0 0",
        "launch 1 1 1, 1 1 1, 0, 77, 0 0",
        "cooperative launch 2 1 1, 32 1 1, 0, 77, 5 6",
    ], done.stderr
