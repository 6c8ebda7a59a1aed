"""Instrumenting the Python around a kernel, function by function, as calls to the kernel reach it.

Rewriting every function of a project would take seconds, and the numbers in those that never run mislead.
"""

import contextlib
import gc
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType

from kernfuzz.declare.target import Target
from kernfuzz.phase import Phase, PhaseClock

# Coverage of these says nothing about a kernel, and costs a hundredfold, wherever they are installed.
_FRAMEWORKS = {
    *("kernfuzz", "kernfuzz_oracles", "hypothesis", "atheris", "numpy", "ml_dtypes", "scipy"),
    *("torch", "torch_npu", "jax", "jaxlib", "triton"),
}


def _folders(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple({f"{form}/" for path in paths for form in (path, Path(path).resolve())})


def _package(names: dict[str, object]) -> str:
    return str(names.get("__name__")).partition(".")[0]


def integers(constants: Iterable[object]) -> Iterator[int]:
    for constant in constants:
        if type(constant) is int:
            yield constant
        elif isinstance(constant, CodeType):
            yield from integers(constant.co_consts)
        elif type(constant) is tuple or type(constant) is frozenset:
            yield from integers(constant)


def _mentioned(function: FunctionType) -> Iterator[object]:
    yield from (function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values())
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


class Instrumentation(PhaseClock):
    """It takes the place of the runner's clock, and so knows when the kernel runs and not the truth.

    It covers the project's own code, and an installed library once that code has called it.
    """

    def __init__(self, target: Target, clock: PhaseClock) -> None:
        self.numbers: list[int] = []  # that the code mentions, and so may compare sizes with
        self.watching = True
        self.clock = clock
        self._packages = {str(getattr(target.kernel.function, "__module__", "")).partition(".")[0]}
        self._libraries = _folders([*site.getsitepackages(), site.getusersitepackages()])
        self._standard = _folders([sysconfig.get_path("stdlib")])
        self._seen: dict[int, CodeType] = {}  # by id, since hashing code is slow
        self._reached: list[CodeType] = []

    def read(self) -> tuple[Phase, float]:
        return self.clock.read()

    def set_tiny(self, tiny: bool) -> None:
        self.clock.set_tiny(tiny)

    def set(self, phase: Phase, elapsed: float = 0.0) -> None:
        self.clock.set(phase, elapsed)
        if self.watching:
            sys.setprofile(self._notice if phase is Phase.KERNEL else None)

    def _notice(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and id(code := frame.f_code) not in self._seen:
            self._seen[id(code)] = code
            if self._is_own(frame):
                self._packages.add(_package(frame.f_globals))
                self.reach(frame)

    def reach(self, frame: FrameType) -> None:
        """The first call of a function that is worth covering."""
        self._reached.append(frame.f_code)

    def _is_own(self, frame: FrameType) -> bool:
        file, package = frame.f_code.co_filename, _package(frame.f_globals)
        if package in _FRAMEWORKS or file.startswith("<"):
            return False
        if file.startswith(self._libraries):
            caller = frame.f_back and _package(frame.f_back.f_globals)
            return not self._packages.isdisjoint((package, caller))
        return not file.startswith(self._standard)

    def extend(self) -> bool:
        """Instrument what has run since the last time. Says whether there was any."""
        import atheris

        reached, self._reached = self._reached, []
        gc.unfreeze()  # a frozen function would not be found
        holders = gc.get_referrers(*reached) if reached else []
        # In the order of their calls, so that a seed gives the same counters in every process.
        functions = [
            holder
            for code in reached
            for holder in holders
            if type(holder) is FunctionType and holder.__code__ is code
        ]
        numbers, extended = {*self.numbers, *integers(reached)}, False
        for function in functions:
            numbers.update(integers(_mentioned(function)))
            plain = function.__code__
            with contextlib.suppress(Exception):  # bytecode that Atheris cannot rewrite goes unseen
                function.__code__ = atheris.patch_code(plain, trace_dataflow=False, nested=True)
            self._seen[id(function.__code__)] = function.__code__
            extended |= function.__code__ is not plain
        self.numbers = sorted(number for number in numbers if number > 1)
        return extended
