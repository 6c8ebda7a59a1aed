"""From a cubin to its SASS, and the counts of its instructions."""

import contextlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernfuzz.backends.offline.result import Listing, Lowered, no_counts

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
# Loads and stores keep their suffixes, which give their width.
_GROUPS = {
    "dma": re.compile(r"UTMA|UBLK|LDGSTS|LDGDEPBAR"),
    "load": re.compile(r"LD(?!C)"),
    "store": re.compile(r"ST|ATOM|RED(?!UX)"),
    "other": re.compile(
        r"U?LDC|BRA|BRX|EXIT|BAR|BSSY|BSYNC|BREAK|CALL|RET|WARPSYNC|DEPBAR|MEMBAR|C?S2U?R|YIELD"
    ),
}


def _disassemblers() -> Iterator[str | None]:
    """NVIDIA's wheel, Triton's own copy, and the toolkit's. An old one may not read a new cubin."""
    with contextlib.suppress(ImportError):
        from cuda.pathfinder import find_nvidia_binary_utility

        yield find_nvidia_binary_utility("nvdisasm")
    with contextlib.suppress(ImportError, RuntimeError):
        from triton import knobs

        yield knobs.nvidia.nvdisasm.path
    yield shutil.which("nvdisasm")


def _disassemble(cubin: bytes) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        for program in filter(None, _disassemblers()):
            done = subprocess.run(
                [program, "--print-code", path], capture_output=True, text=True, check=False
            )
            if done.returncode == 0:
                return done.stdout
    return None


def add_cubin(lowered: Lowered, name: str, symbol: str, cubin: bytes) -> None:
    """A cubin has a section for each kernel of its source; only that of `symbol` is listed."""
    sections = re.split(r"^\.text\.(\S+):\n", _disassemble(cubin) or "", flags=re.MULTILINE)
    code = dict(zip(sections[1::2], sections[2::2], strict=True)).get(symbol, "")
    if not code:
        lowered.note = "no listing or counts without a working nvdisasm: pip install 'kernfuzz[cuda]'"
    lines = [line for line in code.splitlines() if _INSTRUCTION.match(line) or re.fullmatch(r"\.L\w+:", line)]
    text, counts = "\n".join(line for line in lines if not re.search(r"\bNOP\b", line)), no_counts()
    for instruction in _INSTRUCTION.findall(text):
        group = next((group for group, pattern in _GROUPS.items() if pattern.match(instruction)), "compute")
        counts[group][instruction if group in ("load", "store") else instruction.partition(".")[0]] += 1
    lowered.add(Listing(name, text, counts))
