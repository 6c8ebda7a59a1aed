"""Whose fault it is that an extension does not build: its source's, or that of our stand-ins and tools."""

import re
from typing import NoReturn

import torch

from kernfuzz.backends.cuda.compiler import CudaCompileError
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.extensions import cache, toolchain
from kernfuzz.declare.options import skip

_ERROR = re.compile(r"^(.+?)(?::\d+:\d+|:\d+|\(\d+\)): (?:fatal |catastrophic )?error\b(.*)", re.MULTILINE)
_LIBRARY = re.compile(r"(cublas|cudnn|cusparse|cusolver|cufft|curand|nccl)\w*", re.IGNORECASE)
_NOT_INSTALLED = re.compile(r": ((?:cu|nv|nccl|thrust/|ATen/|c10/|THC/|torch/)\S*): No such file")
_FROM_THE_SOURCE = re.compile(r"required from|detected during|in expansion of macro|requested here")
_MOST_LINES = 40


class ExtensionBuildError(CudaCompileError, RuntimeError):
    """A RuntimeError, as torch's is. The message is the compiler's."""


def _lacks(complaint: str) -> bool:
    """Whether it is about a name that torch's real headers for CUDA declare, and ours may not."""
    if "cuda" not in complaint.lower():
        return False
    quoted = re.findall(r"""["']([^"']+)["']""", complaint.partition("; did you mean")[0])
    names = set(re.findall(r"\w+", " ".join(quoted)))
    folders = [toolchain.TORCH / "include" / each / "cuda" for each in ("c10", "ATen")]
    theirs = "".join(path.read_text(errors="replace") for each in folders for path in each.glob("*.h"))
    return bool(names) and names <= set(re.findall(r"\w+", theirs))


def _excuse(output: str) -> str | None:
    first = _ERROR.search(output)
    if first is None:
        return f"its build failed for a reason outside its source: {output.splitlines()[-1]}"
    if missing := _NOT_INSTALLED.search(first[2]):
        return f"it needs the header {missing[1]}, which is not installed"
    if library := _LIBRARY.search(first[2]):
        return f"the simulated GPU does not model {library[0]}"
    in_a_library = first[1].startswith((*toolchain.found().includes, str(cache.root()), "/usr/"))
    if _lacks(first[2]) or (in_a_library and not _FROM_THE_SOURCE.search(output)):
        return f"it does not build against the simulated GPU's headers: {first[0]}"
    return None


def refuse(name: str, output: str) -> NoReturn:
    if excuse := _excuse(output):
        skip(f"the extension {name}: {excuse}")
    first = _ERROR.search(output)
    assert first is not None
    lines = output[first.start() :].splitlines()[:_MOST_LINES]
    # g++ says before an error which line of the source led to it.
    lines[1:1] = re.findall(r"^.*required from here$", output[: first.start()], re.MULTILINE)
    raise illusion.as_on_a_gpu(ExtensionBuildError("\n".join([f"cannot compile {name}:", *lines])))


def refuse_to_load(name: str, error: Exception) -> NoReturn:
    missing = re.search(r"undefined symbol: (\w+)", str(error))
    if missing is None or re.match(r"_Z\w{0,3}N?K?(2at|3c10|5torch|6caffe2)", missing[1]):
        skip(f"the extension {name} does not load on the simulated GPU: {str(error).rpartition('.so: ')[2]}")
    declared = torch._C._demangle(missing[1])
    raise illusion.as_on_a_gpu(ExtensionBuildError(f"cannot link {name}: nothing defines {declared}"))
