"""Launching a kernel of a PTX module on the simulated GPU, for whichever compiler made it."""

import re
from collections.abc import Sequence

from kernfuzz.backends import poison
from kernfuzz.backends.simulated import device, launches, tensors
from kernfuzz.phase import building
from kernfuzz.simulator.memory import Finder
from kernfuzz.simulator.ptx.kernel import Kernel, Launch, Module
from kernfuzz.simulator.regions import Region
from kernfuzz.simulator.report import Report, Terms

ARCHITECTURE = "compute_{}{}".format(*device.CAPABILITY)
LIMIT = "the machine code, and the last bits of approximate math: the simulator runs PTX"
# The headers of CUDA, of torch and of the C++ compiler.
_LIBRARY = re.compile(r"(site-packages|dist-packages|/cuda[^/]*|^/usr)/(.*/)?include/")
_DECLARED = re.compile(r"(\w+)\s*(?:\[[^\]]*\]\s*)*(?:=[^,]*)?$")


def module_of(ptx: str) -> Module:
    with building(), poison.paused(), launches.ours():
        return Module(ptx, lambda path: bool(_LIBRARY.search(path)))


def kernel_of(module: Module, symbol: str) -> Kernel:
    with building(), poison.paused(), launches.ours():
        return module.kernel(symbol)


def parameter_names(source: str, name: str, count: int) -> list[str]:
    """PTX has none, so they are read from the source, where a macro does not hide them."""
    plain = re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.DOTALL)
    for listed in re.findall(rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^()]*)\)", plain):
        names = [_DECLARED.search(each.strip()) for each in re.sub(r"<[^()]*?>", "", listed).split(",")]
        if len(names) == count and all(names):
            return [match[1] for match in names if match]
    return [f"argument {position}" for position in range(count)]


def among(regions: Sequence[Region]) -> Finder:
    """A pointer just past a tensor's end is that tensor's too, unless it is another's."""

    def find(address: int) -> Region | None:
        holding = [each for each in regions if 0 <= address - each.start <= each.size]
        return min(holding, key=lambda each: each.view.address != address, default=None)

    return find


def launch(
    kernel: Kernel, shape: Launch, parameters: Sequence[bytes], given: Finder, known: Finder | None = None
) -> None:
    """`given` finds the tensor that a word of the parameters points into. The caller has asked `refusal`.

    For any other address, `known` is asked before every tensor is searched.
    """

    def elsewhere(address: int) -> Region | None:
        return (known(address) if known else None) or tensors.region_at(address)

    def simulate(terms: Terms, report: Report) -> None:
        kernel.launch(shape, parameters, (given, elsewhere), device.STATE, terms, report)

    launches.watched(simulate, LIMIT)
