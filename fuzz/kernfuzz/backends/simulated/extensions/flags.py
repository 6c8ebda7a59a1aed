"""An extension's own flags, less those that are about a real GPU or would hide calls from the linker."""

import re
import shlex
from collections.abc import Iterable, Iterator

from kernfuzz.backends.simulated import device

# Without inlining, each call of `is_cuda` or `data_ptr` goes through a symbol that the linker can replace.
HOST = ("-fPIC", "-O0", "-fno-inline", "-fno-lto", "-g0", "-w")
# In KiB. Until it holds this much, g++ collects no garbage, which took a fifth of its time.
HOST_HEAP = "--param=ggc-min-heapsize=1000000"
_ARCHITECTURES = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_WITH_A_VALUE = (
    *_ARCHITECTURES,
    *(
        "-O",
        "--optimize",
        "-t",
        "--threads",
        "-ccbin",
        "--compiler-bindir",
        "-Xfatbin",
        "-Werror",
        "--Werror",
    ),
    *("-default-stream", "--default-stream", "-rdc", "--relocatable-device-code"),
)
_ALONE = re.compile(r"-O\w+|-t\d+|-[gG]|--(device-)?debug|-dlto|--?keep|--?lineinfo|--generate-line-info")
# What follows is another tool's flag, however much it looks like one of the above.
_HANDS_ON = re.compile(r"-X[a-z]+|--[a-z]+-options")
# The libraries of CUDA and torch's for it. Calls of them become skips.
_LIBRARY = re.compile(r"-l(cu(da|blas|dnn|sparse|solver|fft|rand)|nv|nccl|c10_cuda|torch_cuda)\w*")


def split(flags: Iterable[str] | None) -> list[str]:
    """torch hands them to a shell, so one string may hold several, and quotes."""
    return shlex.split(" ".join(flags or ()))


def _architecture(named: Iterable[str]) -> str:
    """Ours, unless all that are named are later: such a source may hold no code for ours."""
    versions = re.findall(r"(?:sm|compute)_(\d+)([af]?)", " ".join(named))
    ours = "{}{}".format(*device.CAPABILITY)
    number, variant = min(versions, key=lambda version: int(version[0]), default=(ours, ""))
    return f"compute_{number}{variant}" if int(number) > int(ours) else f"compute_{ours}"


def for_nvcc(flags: Iterable[str]) -> Iterator[str]:
    named, rest = [], iter(flags)
    for flag in rest:
        name, equals, value = flag.partition("=")
        if name in _WITH_A_VALUE:
            value = value if equals else next(rest, "")
            if name in _ARCHITECTURES:
                named.append(value)
        elif _HANDS_ON.fullmatch(flag):
            yield from (flag, next(rest, ""))
        elif not _ALONE.fullmatch(flag):
            yield flag
    architecture = _architecture(named)
    # The PTX is read back from the library, so it must be there as text.
    yield from (f"-gencode=arch={architecture},code={architecture}", "-lineinfo", "-Xfatbin=-compress=false")


def for_linker(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if not _LIBRARY.fullmatch(flag)]
