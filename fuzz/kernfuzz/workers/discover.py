"""From TARGETS on the command line to loaded targets. This runs in a worker, never in the main process."""

import fnmatch
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import pickle
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import attrs

from kernfuzz.backends.tasks.source import CANDIDATE, INPUTS, is_written_with
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.target import DECLARED, Target
from kernfuzz.errors import HarnessError, describe, short_path, user_line
from kernfuzz.generate.profile import Profile, profile_of
from kernfuzz.workers.seeding import seeded
from kernfuzz_oracles import DeclarationError

if TYPE_CHECKING:
    from kernfuzz.backends.tasks.task import Task

ENTRY_POINTS = "kernfuzz.targets"
FAULTY = "faulty_"
_NOT_SOURCE = {"__pycache__", "site-packages", "node_modules", "build", "dist"}


@attrs.frozen
class Catalog:
    """Every target that was loaded, and which of them were asked for."""

    profiles: dict[str, Profile]
    selected: list[str]
    broken: dict[str, str]  # targets whose declaration cannot be used, and why
    problems: list[str]  # TARGETS that could not be loaded
    whole_files: list[str]  # files of which every target was asked for
    apart: frozenset[str] = frozenset()  # targets that run in a process of their own, on the simulated GPU


@attrs.define
class Loaded:
    targets: dict[str, Target] = attrs.field(factory=dict)
    selected: list[str] = attrs.field(factory=list)
    installed: list[Target] = attrs.field(factory=list)
    problems: list[str] = attrs.field(factory=list)
    whole_files: list[str] = attrs.field(factory=list)
    task: "Task | None" = None  # the latest reference among the TARGETS, which candidates may follow
    fork_safe: list[str] = attrs.field(factory=list)  # installed modules that imported no framework

    def add(self, available: Sequence[Target], chosen: Sequence[Target]) -> None:
        for target in chosen:
            other = self.targets.get(target.name)
            if target.name in self.selected and other is not None and other is not target:
                files = " and ".join(sorted({short_path(t.file) for t in (other, target)}))
                raise HarnessError(f"two targets are named {target.name!r}, in {files}: give one a name=")
            self.targets[target.name] = target
            if target.name not in self.selected:
                self.selected.append(target.name)
        for target in (*available, *(e.after for each in available for e in each.examples if e.after)):
            self.targets.setdefault(target.name, target)


def _import(name: str, label: str, path: Path | None = None) -> ModuleType:
    try:
        if path is None:
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except DeclarationError as error:
        raise HarnessError(f"{user_line(error) or label}: {error}") from error
    except BaseException as error:
        utf16 = isinstance(error, SyntaxError | ValueError) and "null bytes" in str(error)
        cause = "it has null bytes; if it is UTF-16, save it as UTF-8" if utf16 else describe(error)
        raise HarnessError(f"cannot import {label}: {cause}") from error


@seeded()
def _import_file(path: Path) -> ModuleType:
    """As `python file.py` would see its neighbours, and under its usual name, so that it is loaded once."""
    path, label = path.resolve(), short_path(path)
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if str(root) in sys.path:
        sys.path.remove(str(root))
    sys.path.insert(0, str(root))
    name = ".".join(parts)
    try:
        spec = importlib.util.find_spec(name) if "." not in path.stem else None
    except BaseException:  # a broken package shows again, with its cause, in the import below
        return _import(name, label)
    if spec is not None and spec.origin and Path(spec.origin).resolve() == path:
        return _import(name, label)
    name = f"kernfuzz_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    return sys.modules.get(name) or _import(name, label, path)


def _targets_in(modules: Sequence[ModuleType]) -> list[Target]:
    found = [target for module in modules for target in getattr(module, DECLARED, [])]
    found += [value for module in modules for value in vars(module).values() if type(value) is Target]
    return list(dict.fromkeys(found))


def targets_of(modules: Sequence[str]) -> dict[str, Target]:
    """By name. Scripts that `kernfuzz repro` wrote call this, so its name and its module must stay."""
    found = _targets_in([seeded()(importlib.import_module)(name) for name in modules])
    return {target.name: target for target in found}


def _with_submodules(name: str) -> list[ModuleType]:
    module = _import(name, name)
    children = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")
    names = [child.name for child in children if not child.ispkg and "._" not in child.name]
    return [module, *(_import(child, child) for child in names)]


def is_source(path: Path) -> bool:
    """Not hidden, built or installed."""
    return not (path.name.startswith(".") or path.name in _NOT_SOURCE or (path / "pyvenv.cfg").exists())


def files_in(folder: Path) -> Iterator[Path]:
    """Only files that mention kernfuzz: importing a project's every script would run them."""
    for path in filter(is_source, sorted(folder.iterdir())):
        if path.is_dir() and not path.is_symlink():
            yield from files_in(path)
        elif (
            path.suffix == ".py"
            and path.name not in ("setup.py", "conftest.py")
            and b"kernfuzz" in path.read_bytes()
        ):
            yield path


def _matching(targets: Sequence[Target], pattern: str, installed: Sequence[Target]) -> list[Target]:
    if exact := [target for target in targets if target.name == pattern]:
        return exact
    return [
        target
        for target in targets
        if fnmatch.fnmatchcase(target.name, pattern)
        and (pattern.startswith(FAULTY) or not target.name.startswith(FAULTY) or target not in installed)
    ]


@functools.cache
def entry_modules() -> list[str]:
    return sorted({point.module for point in importlib.metadata.entry_points(group=ENTRY_POINTS)})


def _installed(loaded: Loaded) -> list[Target]:
    if not loaded.installed:
        modules = [module for name in entry_modules() for module in _with_submodules(name)]
        loaded.installed = _targets_in(modules)
        if not sys.modules.keys() & {"torch", "jax", "triton"}:
            loaded.fork_safe = [module.__name__ for module in modules]
    return loaded.installed


def _is_module(name: str) -> bool:
    return all(part.isidentifier() for part in name.split(".")) and bool(
        importlib.util.find_spec(name.partition(".")[0])
    )


def _load_task(loaded: Loaded, path: Path) -> bool:
    """Whether the file is a reference or a candidate in KernelBench's form. Neither is simply imported."""
    if loaded.task and is_written_with(path, CANDIDATE):
        from kernfuzz.backends.tasks.candidate import candidate_target

        candidate = candidate_target(loaded.task, path)
        loaded.add([candidate], [candidate])
    elif is_written_with(path, INPUTS):
        from kernfuzz.backends.tasks.task import Task

        loaded.task = Task(path)
    else:
        return False
    return True


def _load(loaded: Loaded, spec: str) -> None:
    if _load_task(loaded, Path(spec)):
        return None
    source, _, pattern = spec.partition("::")
    path = Path(source)
    if source and path.is_dir():
        modules = [_import_file(file) for file in files_in(path)]
    elif path.suffix == ".py" and path.is_file():
        modules = [_import_file(path)]
    elif path.suffix == ".py" or "/" in source or path.is_file():
        raise HarnessError(
            f"{source} is not a Python file" if path.exists() else f"no such file or folder: {source}"
        )
    elif chosen := [] if pattern else _matching(_installed(loaded), source, loaded.installed):
        return loaded.add(loaded.installed, chosen)
    elif _is_module(source):
        with seeded():
            modules = _with_submodules(source)
    else:
        names = [target.name for target in _installed(loaded)]
        raise HarnessError(f"{unknown('target', source, names)}; it is no file or module either")
    targets = _targets_in(modules)
    if not targets:
        raise HarnessError(
            f"{source} declares no target: put a kernel under @kf.target(...), or call kf.pair"
        )
    chosen = _matching(targets, pattern or "*", loaded.installed)
    if not chosen:
        raise HarnessError(f"{source}: {unknown('target', pattern, [target.name for target in targets])}")
    loaded.add(targets, chosen)
    if not pattern:
        loaded.whole_files += [str(module.__file__) for module in modules if module.__file__]
    return None


def load_targets(specs: Sequence[str | bytes], also: Sequence[str] = ()) -> Loaded:
    """A spec in bytes is a target that the calling program pickled for this worker."""
    loaded = Loaded()
    for spec in specs:
        try:
            if isinstance(spec, bytes):
                with seeded():
                    target = pickle.loads(spec)
                loaded.add([target], [target])
            else:
                _load(loaded, spec)
        except HarnessError as error:
            loaded.problems.append(str(error))
        except Exception as error:
            loaded.problems.append(
                f"cannot load {spec if isinstance(spec, str) else 'the target'}: {describe(error)}"
            )
    if missing := [spec for spec in also if spec not in loaded.targets]:
        others = load_targets(missing)
        loaded.add(list(others.targets.values()), [])
        loaded.problems += others.problems
    return loaded


def catalog_of(loaded: Loaded, memory_limit: int) -> Catalog:
    profiles, broken = {}, {}
    for name, target in loaded.targets.items():
        try:
            profiles[name] = attrs.evolve(
                profile_of(target, memory_limit), installed=target in loaded.installed
            )
        except (ValueError, TypeError) as error:
            broken[name] = f"{short_path(target.file)}: {error}"
    return Catalog(profiles, loaded.selected, broken, loaded.problems, loaded.whole_files)
