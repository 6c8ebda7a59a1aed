"""A script's copy of `kf.CudaKernel` works with no kernfuzz, as far as that can be seen without a GPU."""

import inspect
import os
import subprocess
import sys

import pytest

from kernfuzz.backends.cuda.compiler import has_nvrtc
from kernfuzz.repro import parts
from kernfuzz.repro.embedding import Embedding
from kernfuzz.repro.slicing import Slice
from kernfuzz_targets import matmul

pytestmark = pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")

HOMES = frozenset([matmul.__name__])
COMPILING = """
print(compile_source('extern "C" __global__ void k() {}', 'k', 'sm_90').symbol)
print(hasattr(sys.modules.get('kernfuzz'), '__all__'))
"""


def sliced():
    source, target = Slice(HOMES), matmul.faulty_matmul_reused_cuda
    source.name_of(target.kernel, target.name, "kernel")
    text = source.text()
    imports = [line for line in source.imports_beside("", {}) if line != "import torch"]  # it is slow
    return ["import sys, unittest.mock", *imports, "torch = unittest.mock.Mock()", text]


def whole():
    start = [
        "import importlib, os, sys, tempfile",
        "from typing import Any",
        inspect.getsource(parts.install),
    ]
    return [*start, Embedding(HOMES).text(), "from kernfuzz.backends.cuda.compiler import compile_source"]


@pytest.mark.parametrize("copy", [sliced, whole])
def test_the_copied_launcher_compiles(copy, tmp_path):
    (script := tmp_path / "script.py").write_text("\n".join([*copy(), COMPILING]), encoding="utf-8")
    environment = os.environ | {"KERNFUZZ_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["k", "False"], done.stderr
