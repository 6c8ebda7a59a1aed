"""From a unit of source to an object file, which holds its PTX."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import torch
from torch.utils import cpp_extension

from kernfuzz.backends.simulated.extensions import cache, flags, headers, toolchain
from kernfuzz.backends.simulated.extensions.sources import Unit
from kernfuzz.backends.simulated.extensions.toolchain import ToolFailed

OBJECT, _REFUSAL = "unit.o", "refusal.txt"
# As torch's own builds do.
_STANDARD = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
_LEAN = ("-DKERNFUZZ_LEAN", "-DAT_PER_OPERATOR_HEADERS")
# A message that the same text would get again. A missing header may be installed, and a kill is bad luck.
_LASTING = re.compile(r"[\d)]: error")
_PASSING = re.compile(r"No such file|No space left|Killed|out of memory|internal compiler error")
_WITH_ANY_HEADERS = re.compile(r"No such file|error.*(cublas|cudnn|curand)", re.IGNORECASE)


@attrs.frozen
class Options:
    """What the user gave for one compiler."""

    name: str = "extension"
    flags: Sequence[str] = ()
    folders: Sequence[str] = ()


def _host_options(folders: Sequence[str], lean: bool) -> Iterator[str]:
    ours = headers.folder()
    yield f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    yield flags.HOST_HEAP
    yield from _LEAN if lean else ()
    yield from (f"-I{folder}" for folder in folders)
    for folder in (*([ours / "lean"] if lean else []), ours / "first", *toolchain.found().includes):
        yield from ("-isystem", str(folder))
    yield from ("-idirafter", str(ours / "last"))


def _command(unit: Unit, options: Options, folder: Path, lean: bool) -> list[str]:
    tools = toolchain.found()
    host = [f"-DTORCH_EXTENSION_NAME={options.name}", "-DTORCH_API_INCLUDE_EXTENSION_H", "-I."]
    host += _host_options(options.folders, lean)
    standard = [] if any(re.match("--?std", flag) for flag in options.flags) else [_STANDARD]
    files = ["-MMD", "-MF", "unit.d", "-c", f"unit{unit.suffix}", "-o", OBJECT]
    if unit.suffix != ".cu":
        return [tools.compiler, *host, *standard, *options.flags, *flags.HOST, *files]
    # nvcc runs its steps through a shell, so paths go round it, in a file that g++ reads.
    (folder / "options").write_text(shlex.join([*host, *flags.HOST]))
    given = [*cpp_extension.COMMON_NVCC_FLAGS, *standard, *flags.for_nvcc(options.flags)]
    return [tools.nvcc, "-ccbin", tools.compiler, "-w", *given, "-Xcompiler=@options", *files]


def _included(folder: Path) -> list[str]:
    """The user's headers, from the compiler's rule for make."""
    rule = (folder / "unit.d").read_text(errors="replace").replace("\\\n", " ").partition(":")[2]
    paths = [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in re.findall(r"(?:\\ |\S)+", rule)]
    theirs = (*toolchain.found().includes, str(cache.root()))
    return [
        path for path in paths if path.startswith("/") and not str(Path(path).resolve()).startswith(theirs)
    ]


def compiled(unit: Unit, options: Options) -> Path:
    """Raises ToolFailed only for a unit that does not compile with torch's real headers either."""
    mentioned = headers.mentioned_in(unit.whole)

    def build(folder: Path) -> list[str]:
        (folder / f"unit{unit.suffix}").write_text(unit.text)
        (folder / "kernfuzz_mentioned.h").write_text(mentioned)
        for lean in (True, False) if headers.USES_TORCH.search(unit.whole) else (False,):
            try:
                toolchain.run(_command(unit, options, folder, lean), folder)
                return _included(folder)
            except ToolFailed as error:
                message = str(error)
            if _WITH_ANY_HEADERS.search(message):
                break
        if _PASSING.search(message) or not _LASTING.search(message):
            raise ToolFailed(message)
        # It is kept, since each process that examines the finding would wait as long for it.
        (folder / _REFUSAL).write_text(message)
        return re.findall(r"^(/[^:(\n]+)[:(]\d", message, re.MULTILINE)

    key = (unit, options, mentioned, headers.folder(), flags.HOST, list(flags.for_nvcc(options.flags)))
    folder = cache.folder_of("object", key, build)
    if (folder / _REFUSAL).exists():
        raise ToolFailed((folder / _REFUSAL).read_text())
    return folder / OBJECT


def compiled_of_ours(text: str) -> Path:
    # `from_blob` keeps its device in a private member.
    options = Options(
        flags=["-fno-access-control", "-DAT_PER_OPERATOR_HEADERS"], folders=[str(headers.folder() / "native")]
    )
    return compiled(Unit(text, ".cpp", {}), options)
