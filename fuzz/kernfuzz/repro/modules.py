"""Which modules a script must carry, because they cannot be imported without kernfuzz."""

import ast
import functools
import importlib.util
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

import attrs

from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError

PACKAGES = ("kernfuzz", "kernfuzz_targets", "kernfuzz_oracles")
# `kf.CudaKernel`, and all that it needs to launch on a GPU. Of the engine, scripts carry only these.
LAUNCHER = ("kernfuzz.backends.cuda", "kernfuzz.backends.disk_cache")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@attrs.frozen(eq=False)
class Module:
    name: str
    path: Path
    text: str
    tree: ast.Module

    def origin_of(self, node: ast.ImportFrom) -> str:
        package = self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return ""

    def imports(self, within: ast.AST | None = None) -> Iterator[str]:
        """Every name that may be a module which it imports, in functions too."""
        for node in ast.walk(within or self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (origin := self.origin_of(node)):
                yield origin
                yield from (f"{origin}.{alias.name}" for alias in node.names)


@functools.cache
def file_of(name: str) -> Path | None:
    try:
        file = getattr(sys.modules.get(name), "__file__", None)
        file = file or getattr(importlib.util.find_spec(name), "origin", None)
    except Exception:  # the kernel meets the same error, if it ever imports this
        return None
    return Path(file) if file and file.endswith(".py") else None


@functools.cache
def module_named(name: str) -> Module:
    if (path := file_of(name)) is None:
        raise HarnessError(f"cannot find the source of the module {name}")
    with path.open("rb") as file:
        encoding = tokenize.detect_encoding(file.readline)[0]
    text = path.read_text(encoding, errors="replace")  # Python itself lets a comment hold any bytes
    return Module(name, path, text, ast.parse(text))


def home_of(target: Target) -> str:
    """The name of the module that declares the target."""
    for name, module in list(sys.modules.items()):
        if target.file and getattr(module, "__dict__", {}).get("__file__") == target.file:
            return name
    raise HarnessError(f"{target.name} is not declared in a file, so its source cannot be copied")


def lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def is_local(name: str, homes: frozenset[str]) -> bool:
    """Whether it belongs to the user's project or to ours, as opposed to a library."""
    top = name.partition(".")[0]
    if top in PACKAGES or any(top == home.partition(".")[0] for home in homes):
        return True
    return top not in sys.stdlib_module_names and not str(file_of(top)).startswith(_LIBRARIES)


@functools.cache
def is_carried(name: str, homes: frozenset[str]) -> bool:
    pending, seen = lineage(name), set()
    while pending:
        current = pending.pop()
        if current.partition(".")[0] in PACKAGES or current in homes:
            return True
        if current not in seen and is_local(current, homes) and file_of(current):
            seen.add(current)
            pending += [each for imported in module_named(current).imports() for each in lineage(imported)]
    return False


@functools.cache
def search_folders(source: Module, homes: frozenset[str]) -> set[Path]:
    """The folders in which a worker finds the project's files that a carried module imports."""
    theirs = [name for name in source.imports() if name.partition(".")[0] not in PACKAGES]
    names = [name for name in theirs if is_local(name, homes) and file_of(name)]
    return {_root(name) for name in names if not is_carried(name, homes)}


def _root(name: str) -> Path:
    path = module_named(name).path
    return path.parents[name.count(".") + (path.stem == "__init__")]
