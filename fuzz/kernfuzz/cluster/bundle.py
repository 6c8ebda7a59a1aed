"""The project's files that a run needs on another machine, found without importing any of them."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

import attrs

from kernfuzz.errors import HarnessError, short_path
from kernfuzz.options import Options
from kernfuzz.workers.discover import files_in, is_source

# They pass through the scheduler's memory, once for each worker.
MAX_BYTES = 64 * 2**20
# Their includes are not followed, so each brings the others beside it.
NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".ptx")
# Longer strings are not names of files or modules.
MAX_NAME = 200


@attrs.frozen
class Bundle:
    directory: Path  # the run's working directory
    files: dict[Path, bytes]  # by absolute path
    options: Options  # with paths relative to the directory

    def unpack(self, root: Path) -> Path:
        """Each file goes to its own path below `root`. Gives the working directory there."""
        for path, content in self.files.items():
            copy = root / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        directory = root / self.directory.relative_to(self.directory.anchor)
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def _below(folder: Path) -> Iterator[Path]:
    for path in filter(is_source, sorted(folder.iterdir())):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _below(path)


def _module_files(root: Path, name: str) -> Iterator[Path]:
    """A module; or the whole of the package that it is in."""
    parts = name.split(".")
    for part in parts if all(map(str.isidentifier, parts)) else ():
        root /= part
        if (root / "__init__.py").is_file():
            yield from _below(root)
            return
        if root.with_suffix(".py").is_file():
            yield root.with_suffix(".py")
            return


def _mentions(source: bytes) -> tuple[set[str], set[str]]:
    """The modules that it imports, wherever it does, and its short strings."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # the worker will say so
        return set(), set()
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules |= {f"{node.module}.{alias.name.replace('*', '_')}" for alias in node.names}
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return modules, {
        text for text in strings if 0 < len(text.encode(errors="replace")) < MAX_NAME and text.isprintable()
    }


def _needs(path: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    if path.suffix in NATIVE:
        yield from (other for other in _below(path.parent) if other.suffix in NATIVE)
    if path.suffix != ".py":
        return
    home = path.parent
    while (home / "__init__.py").is_file() and home.name.isidentifier():
        home, package = home.parent, home
        if not (home / "__init__.py").is_file():
            yield from _below(package)
    roots, (modules, strings) = [home, *roots], _mentions(source)
    yield from (file for root in roots for name in modules for file in _module_files(root, name))

    def named(folders: list[Path]) -> Iterator[Path]:
        for other in {Path(os.path.normpath(folder / text)) for folder in folders for text in strings}:
            parts = next((other.relative_to(root).parts for root in roots if root in other.parents), ())
            if parts and not any(part.startswith(".") for part in parts) and os.path.exists(other):
                yield other

    folders = [other for other in named([path.parent, *roots]) if other.is_dir() and is_source(other)]
    yield from (other for other in named([path.parent, *roots, *folders]) if other.is_file())
    yield from (other for folder in folders for other in _below(folder) if other.suffix in (".py", *NATIVE))


def pack(options: Options) -> Bundle:
    directory = Path.cwd()
    roots = list(dict.fromkeys([directory, *(Path(path).resolve() for path in options.import_path)]))
    specs: list[str | bytes] = []
    waiting: list[Path] = []
    files: dict[Path, bytes] = {}
    try:
        for spec in options.specs:
            source = spec.partition("::")[0] if isinstance(spec, str) else ""
            if source and os.path.exists(source) and isinstance(spec, str):
                path = Path(source).resolve()
                waiting += files_in(path) if path.is_dir() else [path]
                spec = os.path.relpath(path) + spec[len(source) :]
            else:
                waiting += (file for root in roots for file in _module_files(root, source))
            specs.append(spec)
        room = MAX_BYTES
        while waiting:
            if (path := waiting.pop()) not in files:
                if (room := room - path.stat().st_size) < 0:
                    largest = max([path, *files], key=lambda file: file.stat().st_size)
                    raise HarnessError(
                        f"the targets' files pass the {MAX_BYTES // 2**20} MiB that a run sends to a cluster "
                        f"(the largest is {short_path(largest)}): install their package there instead"
                    )
                files[path] = path.read_bytes()
                waiting += _needs(path, files[path], roots)
    except OSError as error:
        raise HarnessError(
            f"cannot send {short_path(error.filename)} to the cluster: {error.strerror}"
        ) from error
    import_path = tuple(map(os.path.relpath, roots[1:]))
    return Bundle(directory, files, attrs.evolve(options, specs=tuple(specs), import_path=import_path))
