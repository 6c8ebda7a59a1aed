"""Instrumenting a target's own Python, in the worker that has loaded it."""

import gc
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

from kernfuzz.declare.target import Target

# Coverage of these says nothing about a kernel, and costs a hundredfold, wherever they are installed.
_FRAMEWORKS = {
    *("kernfuzz", "kernfuzz_oracles", "hypothesis", "atheris", "numpy", "ml_dtypes"),
    *("torch", "torch_npu", "jax", "jaxlib", "triton"),
}


def library_folders() -> tuple[str, ...]:
    paths = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple({f"{form}/" for path in paths for form in (path, Path(path).resolve())})


def _integers(constants: tuple[object, ...] | frozenset[object]) -> Iterator[int]:
    for constant in constants:
        if type(constant) is int:
            yield constant
        elif isinstance(constant, CodeType):
            yield from _integers(constant.co_consts)
        elif isinstance(constant, tuple | frozenset):
            yield from _integers(constant)


class Instrumentation:
    """Of the target's package, and of every module that is not an installed library."""

    def __init__(self, target: Target) -> None:
        self.numbers: list[int] = []  # that the code mentions, and so may compare sizes with
        self._package = str(getattr(target.kernel.function, "__module__", "")).partition(".")[0]
        self._truth = target.op.truth.function
        self._libraries = ("<", *library_folders())
        self._modules = 0
        self._done: set[FunctionType] = set()

    def _is_own(self, function: FunctionType) -> bool:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package in _FRAMEWORKS or function is self._truth or function in self._done:
            return False
        file = function.__code__.co_filename
        return not file.startswith(self._libraries) or (package == self._package and file[0] != "<")

    def extend(self) -> None:
        """Take in what has been imported since the last time: a kernel may import as it runs."""
        import atheris

        if len(sys.modules) == self._modules:
            return
        self._modules, numbers = len(sys.modules), set(self.numbers)
        for function in [f for f in gc.get_objects() if type(f) is FunctionType and self._is_own(f)]:
            self._done.add(function)
            code = function.__code__
            named = tuple(function.__globals__.get(name) for name in code.co_names)
            numbers.update(_integers((code, named, function.__defaults__ or ())))
            try:
                function.__code__ = atheris.patch_code(code, trace_dataflow=False, nested=True)
            except Exception:  # bytecode that Atheris cannot rewrite goes unseen
                continue
        self.numbers = sorted(number for number in numbers if number > 1)
