"""`load` and `load_inline` of `torch.utils.cpp_extension`, for extensions that have CUDA in them."""

import importlib.util
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernfuzz.backends import poison
from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.backends.simulated import illusion
from kernfuzz.backends.simulated.extensions import (
    calls,
    compiling,
    diagnosis,
    flags,
    kernels,
    linking,
    operators,
    sources,
)
from kernfuzz.backends.simulated.extensions.toolchain import ToolFailed
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import Skip, skip
from kernfuzz.phase import building

Arguments = Mapping[str, Any]
_CUDA_SUFFIXES = (".cu", ".cuh")
_loaded: dict[Path, Any] = {}


def _arguments(function: Callable[..., Any], args: Sequence[Any], options: Arguments) -> Arguments:
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    return bound.arguments


def _bindings(given: Arguments) -> Iterator[str]:
    functions = given["functions"]
    if functions is None:
        return
    functions = [functions] if isinstance(functions, str) else functions
    yield '#line 1 "functions"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {'
    for name in functions:
        bound = f"torch::wrap_pybind_function({name})" if given["with_pytorch_error_handling"] else name
        text = functions[name] if isinstance(functions, dict) else name
        yield f'm.def("{name}", {bound}, {json.dumps(text, ensure_ascii=False)});'
    yield "}\n"


def _imported(library: Path, given: Arguments) -> Any:
    if not given["is_python_module"]:
        torch.ops.load_library(str(library))
        return str(library)
    # pybind11 hands out the module that it has under a name, even for another library. Only the last part of
    # a name must be the extension's own.
    spec = importlib.util.spec_from_file_location(f"{library.parent.name}.{given['name']}", library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__name__ = given["name"]
    for name, value in list(vars(module).items()):
        if inspect.isbuiltin(value):
            setattr(module, name, calls.guarded(value))
    return module


class _Unbuilt(ModuleType):
    """A skip while a target's file is imported would be an error of the whole file, so it is put off."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **options: skip(self._reason)


def _load_units(texts: Sequence[tuple[str, str]], strings: Mapping[str, str], given: Arguments) -> Any:
    """`texts` has each unit with its suffix, and `strings` those of `load_inline` by their names."""
    folders = [os.path.abspath(each.strip()) for each in given["extra_include_paths"] or ()]
    if strings and given["build_directory"]:  # torch writes the strings there, beside any headers
        folders.append(os.path.abspath(given["build_directory"]))
    with building(), poison.paused():
        units = [sources.unit(text, suffix, folders) for text, suffix in texts]
        try:
            return _build(units, strings, folders, given)
        except Skip as reason:
            # Ops are reached through `torch.ops`, where nothing could stand in for them.
            if (
                watches
                or not given["is_python_module"]
                or any("TORCH_LIBRARY" in each.whole for each in units)
            ):
                raise
            return _Unbuilt(given["name"], str(reason))


def _build(
    units: Sequence[sources.Unit], strings: Mapping[str, str], folders: list[str], given: Arguments
) -> Any:
    name = given["name"]
    if given.get("is_standalone"):
        skip(f"the simulated GPU runs no program of its own, such as {name}")
    objects = []
    try:
        for unit in units:
            own = flags.split(given["extra_cuda_cflags" if unit.suffix == ".cu" else "extra_cflags"])
            objects.append(compiling.compiled(unit, compiling.Options(name, own, folders)))
        library = linking.linked(objects, flags.for_linker(flags.split(given["extra_ldflags"])))
    except ToolFailed as error:
        diagnosis.refuse(name, sources.Origins.of(strings).in_message(str(error)))
    except OSError as error:
        skip(f"the extension {name} cannot be built here; TORCH_EXTENSIONS_DIR names the cache: {error}")
    if library not in _loaded:
        kernels.describe(library, "\n".join(unit.whole for unit in units), sources.Origins.of(strings))
        try:
            with operators.routed():
                _loaded[library] = _imported(library, given)
        except (ImportError, OSError) as error:
            diagnosis.refuse_to_load(name, error.__cause__ if isinstance(error.__cause__, OSError) else error)
        calls.listen_to(str(library))
    return _loaded[library]


def _load(load: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    given = _arguments(load, args, options)
    listed = [given["sources"]] if isinstance(given["sources"], str) else given["sources"]
    paths = [Path(os.path.abspath(each)) for each in listed]
    if not (given["with_cuda"] or any(path.suffix in _CUDA_SUFFIXES for path in paths)):
        return load(*args, **options)
    for path in paths:
        if not path.is_file():
            raise illusion.as_on_a_gpu(FileNotFoundError(f"the extension has no source {path}"))
    texts = [(f'#include "{path}"\n', ".cu" if path.suffix in _CUDA_SUFFIXES else ".cpp") for path in paths]
    return _load_units(texts, {}, given)


def _load_inline(load_inline: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    given = _arguments(load_inline, args, options)
    if not (given["with_cuda"] or given["cuda_sources"]):
        return load_inline(*args, **options)
    cpp, cuda = (sources.named_strings(each, given[each]) for each in ("cpp_sources", "cuda_sources"))

    def implicit(*headers: str) -> str:
        return "" if given.get("no_implicit_headers") else "".join(f"#include <{each}>\n" for each in headers)

    texts = []
    if cuda:  # first, as most mistakes are there
        texts.append((implicit("torch/types.h", "cuda.h", "cuda_runtime.h") + sources.joined(cuda), ".cu"))
    if any(cpp.values()) or given["functions"] is not None:
        texts.append(
            (implicit("torch/extension.h") + sources.joined(cpp) + "\n".join(_bindings(given)), ".cpp")
        )
    return _load_units(texts, cpp | cuda, given)


def install(cpp_extension: ModuleType) -> None:
    wrap(cpp_extension, "load", _load)
    wrap(cpp_extension, "load_inline", _load_inline)
