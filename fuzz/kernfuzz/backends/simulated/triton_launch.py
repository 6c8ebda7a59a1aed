"""What Triton's compiler gives its caller, when the kernel is to run on the simulated GPU."""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from triton.compiler import ASTSource, CompilationError
from triton.runtime.errors import OutOfResources

from kernfuzz.backends import poison
from kernfuzz.backends.simulated import device, illusion, launches, tensors, triton_compiler
from kernfuzz.backends.simulated.coverage import Tracer
from kernfuzz.backends.simulated.triton_driver import TARGET
from kernfuzz.backends.simulated.triton_threads import SecondOpinion
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import skip
from kernfuzz.phase import building
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.ptx.kernel import LARGEST_GRID, MOST_THREADS
from kernfuzz.simulator.report import Report, Terms

LIMIT = "the machine code: the simulator runs the compiler's earlier stages"


def _flattened(name: str, kind: Any, value: Any) -> Iterator[Any]:
    """An argument as the compiled function takes it."""
    if isinstance(kind, tuple):
        for position, (each, part) in enumerate(zip(kind, value, strict=True)):
            yield from _flattened(f"{name}[{position}]", each, part)
    elif kind.startswith("tensordesc"):
        rounding = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []  # since 3.7
        yield tensors.region_of(name, value.base)
        yield from (*value.shape, *value.strides, value.padding == "nan", *rounding)
        yield from (*value.shape, *value.strides)
    elif kind.startswith("*") and not (value is None or isinstance(value, int)):
        yield tensors.region_of(name, value)
    elif kind != "constexpr":
        yield value


class SimulatedKernel:
    """Stands in for Triton's `CompiledKernel`."""

    function = packed_metadata = None
    # Libraries size their grids by these.
    n_regs, n_spills, n_max_threads = 32, 0, MOST_THREADS

    def __init__(self, source: Any, options: Any, compile_for_real: Callable[[], Any]) -> None:
        if type(source) is not ASTSource:
            skip("the simulator does not model kernels in Gluon, or those that are given as IR")
        self.src, self._for_real = source, functools.cache(compile_for_real)
        options = triton_compiler.parsed(options)
        with building(), poison.paused():
            try:
                text, source_map = triton_compiler.compiled(source, options)
            except CompilationError:
                for watch in watches:
                    watch.uncompiled = (device.WHERE, source.name)
                raise
            self._tracer = Tracer(source_map)
            with launches.ours():
                self._kernel = triton_compiler.kernel_of(text)
        self.name, self._opinion = self._kernel.name, SecondOpinion(source, options, self._kernel)
        self.metadata = types.SimpleNamespace(**vars(options), name=self.name, target=TARGET, shared=0)

    @property
    def asm(self) -> Any:
        """The whole compiler needs no GPU either, and runs only for those who ask what it made."""
        return self._for_real().asm

    @property
    def hash(self) -> str:
        return str(self._for_real().hash)

    def _init_handles(self) -> None:
        if (threads := self.metadata.num_warps * device.WARP_SIZE) > MOST_THREADS:
            raise OutOfResources(threads, MOST_THREADS, "threads")

    def launch_metadata(self, *details: Any) -> None:
        self._init_handles()

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._launch(grid, arguments)

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        self._launch((x, y, z), rest[6:])  # after the stream, the function, metadata and hooks

    def _launch(self, sizes: tuple[Any, Any, Any], values: tuple[Any, ...]) -> None:
        x, y, z = map(operator.index, sizes)
        if min(x, y, z) <= 0:  # Triton's launcher does nothing
            return
        # Triton 3.9's launcher does not count its arguments, and never reads a constexpr.
        if lacking := [
            name for name, kind in [*self.src.signature.items()][len(values) :] if kind != "constexpr"
        ]:
            raise TypeError(
                f"the launch of {self.name} has no {lacking[0]}: constexprs keep their places too"
            )
        if any(size > most for size, most in zip((x, y, z), LARGEST_GRID, strict=True)):
            refusal = f"Triton Error [CUDA]: invalid argument: a grid is at most {LARGEST_GRID}"
            raise illusion.as_on_a_gpu(RuntimeError(refusal))
        for (name, kind), value in zip(self.src.signature.items(), values, strict=False):
            if kind != "constexpr":
                tensors.require_reachable(name, value)

        def simulate(terms: Terms, report: Report) -> None:
            named = zip(self.src.signature.items(), values, strict=False)
            arguments = [each for (name, kind), value in named for each in _flattened(name, kind, value)]
            before = self._opinion.snapshot(arguments) if terms.threads else None
            try:
                memory = self._kernel.launch(Grid((x, y, z)), arguments, terms, report, tensors.region_at)
            finally:
                for watch in watches:
                    self._tracer.add_launch(watch.trace, report.readings)
            for watch in watches:
                watch.thread_risk = max(watch.thread_risk, self._opinion.risk(memory))
            if not terms.threads:
                report.limits.add(device.NO_THREADS)
            elif obstacle := self._opinion.give(memory, arguments, before, terms):
                report.limits.add(f"{device.THREAD_RACES}: {obstacle}")

        launches.watched(simulate, LIMIT)
