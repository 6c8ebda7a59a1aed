"""Finding nvcc, the C++ compiler and torch's headers, and running the tools."""

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import torch

from kernfuzz.backends import poison
from kernfuzz.declare.options import skip

TORCH = Path(torch.__file__).parent
NATIVE = Path(__file__).parent / "native"
GET_NVCC = "pip install 'kernfuzz[extensions]', or install a CUDA toolkit and set CUDA_HOME"
GET_COMPILER = "install g++ (apt install g++), or set CXX"


class ToolFailed(Exception):
    """The message is what the tool printed."""


@attrs.frozen
class Toolchain:
    nvcc: str
    compiler: str
    nm: str
    includes: tuple[str, ...]  # of torch, Python and CUDA
    identity: str  # changes whenever any of this, or our own C++, would build something else


def run(command: Sequence[str], folder: Path | None = None) -> str:
    # Messages are read, so they must be in plain English. Temporary files go when `folder` does.
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": "."} if folder else {})
    for name in poison.WORKER_ENVIRONMENT:  # it slows malloc, which is what compilers do most
        environment.pop(name, None)
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        raise ToolFailed(done.stdout.strip() or f"{command[0]} ended with the code {done.returncode}")
    return done.stdout


def _places_of_nvcc() -> Iterator[str]:
    """The user's choice, then the wheel of this environment, then the machine's."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield os.path.join(home, "bin", "nvcc")
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from map(str, sorted(Path(folder).glob("cu[0-9]*/bin/nvcc"), reverse=True))
    yield from ("nvcc", "/usr/local/cuda/bin/nvcc")


def _cuda_includes(nvcc: str, compiler: str) -> list[str]:
    """nvcc lists its settings before the steps that it would take."""
    steps = run([nvcc, "--dryrun", "-ccbin", compiler, "-c", "any.cu"])
    words = shlex.split(" ".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", steps, re.MULTILINE)))
    return [os.path.normpath(word.removeprefix("-I")) for word in words if word != "-isystem"]


@functools.cache
def found() -> Toolchain:
    nvcc = next(filter(None, map(shutil.which, _places_of_nvcc())), None)
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("c++")
    nm, python = shutil.which("nm"), sysconfig.get_path("include")
    needs = {
        f"nvcc: {GET_NVCC}": nvcc,
        f"a C++ compiler: {GET_COMPILER}": compiler and nm,
        "Python's headers: install them (apt install python3-dev)": Path(python, "Python.h").exists(),
    }
    if missing := [need for need, present in needs.items() if not present]:
        skip(f"a CUDA extension needs {'; and '.join(missing)}")
    assert nvcc and compiler and nm
    try:
        versions = [run([tool, "--version"]) for tool in (nvcc, compiler)]
        cuda = _cuda_includes(nvcc, compiler)
    except (ToolFailed, OSError) as error:
        skip(f"the compilers for a CUDA extension do not run: {error}")
    includes = (str(TORCH / "include"), str(TORCH / "include/torch/csrc/api/include"), python, *cuda)
    ours = [path.read_text() for path in sorted(NATIVE.iterdir())]
    # Installing cuBLAS's header, say, changes what a source means.
    installed = [sorted(os.listdir(folder)) for folder in cuda if os.path.isdir(folder)]
    facts = (
        versions,
        installed,
        nvcc,
        compiler,
        includes,
        torch.__version__,
        torch.version.git_version,
        ours,
    )
    return Toolchain(nvcc, compiler, nm, includes, repr(facts))
