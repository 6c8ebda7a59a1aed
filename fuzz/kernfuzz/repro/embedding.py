"""The kernel's source as whole modules, for a kernel that no slice can rebuild."""

import ast
from pathlib import Path

from kernfuzz.backends import JOURNAL_VARIABLE
from kernfuzz.backends.interpreters import imports
from kernfuzz.declare.arguments import Function
from kernfuzz.repro import stand_in
from kernfuzz.repro.literals import quoted
from kernfuzz.repro.modules import (
    LAUNCHER,
    Module,
    file_of,
    is_carried,
    lineage,
    module_named,
    search_folders,
)
from kernfuzz.workers import seeding
from kernfuzz.workers.settings import WorkerSettings

# The stand-in replaces these, except for the seeding of imports and the launcher of CUDA kernels.
_ENGINE = ("kernfuzz", "kernfuzz_oracles")
_KEPT = ("kernfuzz_oracles.truths", seeding.__name__, imports.__name__, *LAUNCHER)
_FORWARDING = "from kernfuzz import *\nfrom kernfuzz import __getattr__\n"
# The simulator is part of the real kernfuzz, which the stand-in would hide.
_LOADING = """\
if {variable!r} in os.environ:  # under `kernfuzz simulate`, kernfuzz itself is at hand
    FOLDER = install({{path: text for path, text in FILES.items() if path.split('/')[0] not in {engine!r}}})
    TARGETS = importlib.import_module('kernfuzz.workers.discover').targets_of({homes!r})
else:
    FOLDER = install(FILES)
    for home in {homes!r}:
        with importlib.import_module('kernfuzz.workers.seeding').seeded():
            importlib.import_module(home)
    TARGETS = importlib.import_module('kernfuzz').TARGETS"""


class Installed:
    """Reaches a target's functions through `TARGETS`, which kernfuzz itself loads."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings

    def name_of(self, function: Function, target: str, path: str) -> str:
        return f"TARGETS[{target!r}].{path}.function"

    def text(self) -> str:
        path, specs = [str(Path.cwd()), *self._settings.import_path], self._settings.specs
        return (
            "import sys\nfrom kernfuzz.workers.discover import load_targets\n"
            f"sys.path += {path!r}\nTARGETS = load_targets({specs!r}).targets"
        )


class Embedding:
    """Reaches a target's functions through the `TARGETS` of the stand-in."""

    def __init__(self, homes: frozenset[str]) -> None:
        self.folders: set[Path] = set()
        self._homes = homes
        self._files = {"kernfuzz/__init__.py": Path(stand_in.__file__).read_text()}
        for name in (*sorted(self._homes), seeding.__name__):
            self._add(name)
        if any("CudaKernel" in text for text in self._files.values()):
            self._add("kernfuzz.backends.cuda.kernel")
            self._files["kernfuzz/__init__.py"] += "\nfrom kernfuzz.backends.cuda.kernel import CudaKernel\n"

    def _add(self, imported: str) -> None:
        # A package is found in one place only, so once it is carried, so are its modules.
        package = f"{imported.partition('.')[0]}/"
        if not (any(path.startswith(package) for path in self._files) or is_carried(imported, self._homes)):
            return
        for name in lineage(imported):
            if (file := file_of(name)) is None:
                continue
            path = name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
            if path in self._files:
                continue
            if name.partition(".")[0] in _ENGINE and not name.startswith(_KEPT):
                self._files[path] = _FORWARDING
                continue
            module = module_named(name)
            self._files[path] = module.text
            self._add_data(module, path)
            self.folders |= search_folders(module, self._homes)
            for other in module.imports():
                self._add(other)

    def _add_data(self, module: Module, path: str) -> None:
        """The files that a module reads from beside itself, such as CUDA sources."""
        named = {node.value for node in ast.walk(module.tree) if isinstance(node, ast.Constant)}
        for file in sorted(module.path.parent.iterdir()) if "__file__" in module.text else ():
            if file.name in named and file.is_file():
                self._files[str(Path(path).with_name(file.name))] = file.read_text(errors="replace")

    def name_of(self, function: Function, target: str, path: str) -> str:
        return f"TARGETS[{target!r}].{path}.function"

    def text(self) -> str:
        files = "".join(f"{path!r}: {quoted(text)},\n" for path, text in self._files.items())
        loading = _LOADING.format(variable=JOURNAL_VARIABLE, engine=_ENGINE, homes=sorted(self._homes))
        return f"FILES = {{\n{files}}}\n{loading}"
