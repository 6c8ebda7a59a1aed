"""The text of a script for a finding. This runs in a worker."""

import ast
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import attrs
import numpy as np

from kernfuzz.backends.builds import configurations
from kernfuzz.backends.interpreters import pallas_interpreter, triton_interpreter, triton_libdevice
from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.checks.runner import Runner
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import CRASH, GRADIENTS, VALUES, VARIES, Failure, Kind
from kernfuzz.errors import HarnessError
from kernfuzz.phase import Phase
from kernfuzz.reports import text
from kernfuzz.repro import parts
from kernfuzz.repro.assertions import Assertion, assertion_of, simulated_assertion
from kernfuzz.repro.calls import CallWriter, Observed, Source, indented, jax_device
from kernfuzz.repro.embedding import Embedding, Installed
from kernfuzz.repro.literals import docstring, with_data_last
from kernfuzz.repro.modules import home_of
from kernfuzz.repro.slicing import Slice, Unsliceable, global_names
from kernfuzz.simulator.strays import WRAP
from kernfuzz_oracles import Discard

_FRAMEWORKS = ("jax", "ml_dtypes", "numpy", "torch", "triton")
_IMPORTS = {"np": "import numpy as np", "jnp": "import jax.numpy as jnp"} | {
    name: f"import {name}"
    for name in (
        *_FRAMEWORKS,
        *("base64", "contextlib", "copy", "ctypes", "faulthandler", "importlib", "itertools"),
        *("mmap", "os", "re", "subprocess", "sys", "tempfile", "zlib"),
    )
}
_LIBRARIES_OF = {"torch": ("torch", "triton", "torch_npu"), "jax": ("jax", "jaxlib")}
_WITHOUT_MALLOC_CACHE = """\
if 'tcache_count' not in os.environ.get('GLIBC_TUNABLES', ''):  # that cache would get round dirty_heap
    os.environ['GLIBC_TUNABLES'] = 'glibc.malloc.tcache_count=0'
    os.execv(sys.executable, sys.orig_argv)"""
_LIBDEVICE = "compute_libdevice(importlib.import_module('triton.language.extra.libdevice'), sys.exit, set())"
_LEGEND = "`truth` was computed in float64 with numpy, and `allowed` bounds what rounding can explain."


@attrs.frozen(eq=False)
class Seen:
    returned: type
    outputs: dict[str, np.ndarray]
    libdevice: bool  # whether the Triton interpreter needed it


@attrs.frozen
class Order:
    """What a script is wanted for."""

    finding: Finding
    failure: Failure  # as it shows today
    seen: Seen | None
    where: str
    timeout: float
    folder: Path  # where the script will lie
    sees_gpu: bool = False  # its host code saw the simulated CUDA device
    any_order: bool = False  # its truth lets plain stores collide

    @property
    def command(self) -> tuple[str, ...]:
        """What runs the script without a GPU, where Python alone does not."""
        if self.where != SIMULATED and not self.sees_gpu:
            return ()
        recipe = self.finding.victim.case.recipe
        seed = ("--seed", str(recipe.schedule)) if recipe.schedule else ()
        flags = {"--any-order": self.any_order, "--threads": recipe.threads}
        return ("kernfuzz", "simulate", *seed, *(flag for flag, given in flags.items() if given))


@attrs.frozen
class Draft:
    text: str
    sign: str
    exact_sign: str
    whole_modules: bool
    command: tuple[str, ...]  # its order's


def _observed(runner: Runner, calls: Sequence[Call], seen: Seen | None = None) -> list[Observed]:
    found = []
    for number, call in enumerate(calls, 1):
        target = runner.targets[call.target]
        with contextlib.suppress(Discard):  # an earlier call that never reached its kernel
            found.append(
                Observed(
                    expectation=runner.expectation_of(target, call.case),
                    case=call.case,
                    device=runner.backend_of(target).device,
                    returned=seen.returned if seen and call.target == calls[-1].target else None,
                    outputs=seen.outputs if seen and number == len(calls) else {},
                )
            )
    return found


def _writers(observed: list[Observed], source: Source, *, guards: bool, dirty: bool) -> list[CallWriter]:
    autotuned = any(each.case.recipe.tuning.chosen for each in observed)
    return [CallWriter(each, source, guards, dirty, autotuned) for each in observed]


def _state(writer: CallWriter, states: dict[str, str]) -> tuple[str, list[str]]:
    """Its name, and the line that builds it unless a call of the same shape has, as in a worker."""
    if not writer.target.setup:
        return "", []
    setup, recipe = writer.setup(), writer.observed.case.recipe
    if (key := repr((writer.target.name, recipe.dtype, recipe.dims, setup))) in states:
        return states[key], []
    states[key] = f"state{len(states) + 1}"
    return states[key], [f"{states[key]} = {setup}"]


def _history(writers: list[CallWriter], states: dict[str, str], *, tolerant: bool) -> list[str]:
    blocks = []
    for earlier, writer in zip([None, *writers], writers, strict=False):
        run = writer.run(backward=True)
        if tolerant or writer.observed.case.raises:
            run = ["with contextlib.suppress(Exception):", *indented(run)]
        state, setup = _state(writer, states)
        blocks.append([*setup, *writer.inputs(state, earlier), *run])
    lines = []
    for block, same in itertools.groupby(blocks):
        count = len(list(same))
        repeated = [f"for _ in range({count}):", *indented(block)] if count > 1 else block
        lines += ["# An earlier call.", *repeated, ""]
    return [*lines, "# The call that fails."] if lines else []


def _surroundings(order: Order, writers: list[CallWriter]) -> list[str]:
    """What a worker arranges around every call."""
    lines, last = [], writers[-1].observed
    for observed in [writer.observed for writer in writers if writer.target.backend == "jax"][-1:]:
        if observed.case.recipe.dtype == "float64" or sys.modules["jax"].config.jax_enable_x64:
            lines.append("jax.config.update('jax_enable_x64', True)")
        lines.append(f"jax.config.update('jax_default_device', {jax_device(observed.device)})")
    if order.where == pallas_interpreter.TPU_NAME:
        lines.append(f"interpret_for_tpu({'eager' if last.case.recipe.stress else 'on_wait'!r})")
    elif order.where == pallas_interpreter.GENERIC_NAME:
        lines.append("interpret_generically()")
    elif order.command:
        lines.append(f"require_gpu({' '.join(order.command)!r})")
        if not order.sees_gpu:  # a wrapper that was fuzzed on the host need not name a device
            lines.append("torch.set_default_device('cuda')")
    return [*lines, "faulthandler.enable()"] if order.failure.symptom in (CRASH, WRAP) else lines


def _main(order: Order, writers: list[CallWriter], *, careful: bool) -> tuple[list[str], Assertion]:
    finding, failure, victim = order.finding, order.failure, writers[-1]
    steady = finding.repeats == 1 and finding.kind not in (Kind.UNINITIALIZED, Kind.OUT_OF_BOUNDS)
    assertion = (
        simulated_assertion(victim, failure)
        if failure.place
        else assertion_of(victim, failure, steady=steady)
    )
    states: dict[str, str] = {}
    wrong = set(failure.outputs)
    backward = not wrong or not wrong & victim.observed.expectation.outputs.keys()
    run = victim.run(backward=backward and not failure.symptom.startswith(("check ", "relation ")))
    if failure.kind is Kind.HANG:
        run = [f"faulthandler.dump_traceback_later({order.timeout}, exit=True)", *run]
        run.append("faulthandler.cancel_dump_traceback_later()")
    if raises := victim.observed.case.raises:
        run = [f"with expect_raises({raises!r}):", *indented(run)]
    lines = _history(writers[:-1], states, tolerant=careful)
    state, setup = _state(victim, states)
    attempt = [*victim.inputs(state, *writers[-2:-1]), *assertion.before, *run, *assertion.lines]
    repeats = max(finding.repeats, 1 + (failure.symptom == VARIES))
    start = _surroundings(order, writers)
    if failure.symptom == VARIES:
        start.append("first = {}")
    if finding.fresh and finding.repeats > 1:
        start.insert(0, f"in_fresh_processes({repeats})")
    elif repeats > 1:
        loop = f"for _ in range({repeats}):  # it failed {finding.failures:,} of {finding.runs:,} runs"
        attempt = [loop, *indented(attempt)]
    return [*start, *lines, *setup, *attempt], assertion


@functools.cache
def _parts(module: ModuleType = parts) -> dict[str, str]:
    """Each function of a module, without its annotations."""
    found = {}
    for function in ast.parse(inspect.getsource(module)).body:
        if isinstance(function, ast.FunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.FunctionDef):
                    node.returns = None
                elif isinstance(node, ast.arg):
                    node.annotation = None
            found[function.name] = ast.unparse(function)
    return found


def _with_parts(code: str, *wanted: str) -> str:
    known = _parts() | _parts(configurations)
    while missing := ((names := global_names(code))[1].union(wanted) - names[0]) & known.keys():
        code = "\n\n\n".join([code, *(known[name] for name in sorted(missing))])
    return code


def _imports_for(code: str) -> dict[str, str]:
    return {name: _IMPORTS[name] for name in sorted(global_names(code)[1] & _IMPORTS.keys())}


def _how_to_run(order: Order) -> list[str]:
    if order.command:
        lines = [f"It needs a GPU, or the simulator: `{' '.join(order.command)} SCRIPT`."]
        if order.failure.kind is Kind.HANG:
            lines.append("On a GPU the launch may never end.")
        elif order.failure.place:
            lines.append("A GPU shows the fault only if it changes the result or raises an error.")
        return lines
    if order.failure.symptom == WRAP:
        return ["In Triton's interpreter the wrapped offset ends the process with a segmentation fault."]
    return []


def _header(order: Order, backend: str) -> str:
    finding = order.finding
    needs = ", ".join(need for trigger in finding.triggers[:1] for need in trigger.stated)
    # The worker that found it may have had other targets' frameworks loaded.
    unused = (
        "device",
        *(name for owner, names in _LIBRARIES_OF.items() if owner != backend for name in names),
    )
    facts = [f"{name} {value}" for name, value in finding.environment.items() if name not in unused]
    lines = [
        f"{finding.target}: {finding.kind}, on {order.where}, in {finding.victim.case.recipe.dtype}.",
        "",
        text.inputs_line(finding),
        order.failure.message.removesuffix(order.failure.advice),
        *finding.explanation.lines,
        *([f"needs: {needs}"] if needs else []),
        "",
        *([_LEGEND] if order.failure.symptom in (VALUES, GRADIENTS) else []),
        *_how_to_run(order),
        f"Exits with 0 once the fault is fixed. Found by kernfuzz as {finding.id}, with:",
        *(", ".join(facts[part]) for part in (slice(3), slice(3, None))),
    ]
    return docstring("\n".join(lines))


def _import_order(line: str) -> tuple[int, bool, str]:
    """The frameworks come before other libraries, as a compiled extension needs."""
    package = line.split()[1].partition(".")[0]
    groups = [package == "__future__", package in sys.stdlib_module_names, package in _FRAMEWORKS, True]
    return groups.index(True), line.startswith("from"), line


def _draft(order: Order, observed: list[Observed], source: Slice | Embedding, *, careful: bool) -> Draft:
    kind, whole = order.finding.kind, isinstance(source, Embedding)
    guards, dirty = careful or kind is Kind.OUT_OF_BOUNDS, careful or kind is Kind.UNINITIALIZED
    if any(each.case.recipe.vast for each in observed):  # the fill would touch every byte of its span
        dirty = False
    # The simulator lets a kernel touch all of a storage, so bands would hide from it what it is to report.
    writers = _writers(observed, source, guards=guards and not order.failure.place, dirty=dirty)
    lines, assertion = _main(order, writers, careful=careful)
    ending = "the values are right" if order.command and order.failure.place else "passed"
    main = "\n".join(
        line.rstrip() for line in ["def reproduce():", *indented([*lines, f"print({ending!r})"])]
    )
    main, kernel = _with_parts(with_data_last(main), *["install"] * whole), source.text()
    preamble = (
        ["os.environ.setdefault('TRITON_INTERPRET', '1')"] if order.where == triton_interpreter.NAME else []
    )
    if preamble and (order.seen.libdevice if order.seen else careful):
        preamble += ["\n", _parts(triton_libdevice)["compute_libdevice"], "\n", _LIBDEVICE]
    preamble += [f"sys.path.append({str(folder)!r})" for folder in sorted(source.folders - {order.folder})]
    if "dirty_heap(" in main:
        preamble.append(_WITHOUT_MALLOC_CACHE)
    imports = list(_imports_for("\n".join([*preamble, main, kernel * whole])).values())
    if isinstance(source, Slice):
        preamble += source.environment
        imports = source.imports_beside(ours := "\n".join([*preamble, main]), _imports_for(ours))
    device, backend = observed[-1].device, observed[-1].expectation.target.backend
    if backend == "torch" and device.partition(":")[0] == "cuda" and device not in ("cuda", "cuda:0"):
        # The script sees every GPU, and "cuda" in the user's imports must mean the case's own.
        preamble += ["import torch", f"torch.cuda.set_device({device!r})"]
    imports.sort(key=_import_order)
    standard = "\n".join(line for line in imports if _import_order(line)[0] < 2)
    libraries = "\n".join(line for line in imports if _import_order(line)[0] >= 2)
    # Whole modules run first, as in a worker: they may set variables that a framework reads on import.
    head = "\n\n".join(
        filter(
            None,
            [
                _header(order, backend),
                standard,
                "\n".join(preamble),
                libraries * (not whole),
            ],
        )
    )
    body = [main, kernel, libraries] if whole else [kernel, main]
    script = "\n\n\n".join(filter(None, [head, *body, "if __name__ == '__main__':\n    reproduce()\n"]))
    return Draft(script, assertion.sign, assertion.exact_sign, whole, order.command)


def observed_outputs(runner: Runner, victim: Call) -> Seen | None:
    """Of the victim's latest call, if it returned."""
    latest = runner.latest
    if latest is None or (latest.expectation.target.name, latest.recipe) != (
        victim.target,
        victim.case.recipe,
    ):
        return None
    kinds = (type(None), Mapping, tuple, list, object)
    returned = next(kind for kind in kinds if isinstance(latest.result, kind))
    return Seen(returned, latest.outputs, bool(triton_libdevice.called))


def simulator_terms(runner: Runner, victim: Call) -> tuple[bool, bool]:
    """An order's `sees_gpu` and `any_order`."""
    target = runner.targets[victim.target]
    return runner.backend_of(target).simulated, runner.expectation_of(target, victim.case).any_order


def draft(runner: Runner, order: Order, whole_modules: bool, careful: bool) -> Draft | None:
    """With a slice of the kernel's source or all of it; plain, or with guard bands and dirty memory."""
    observed = _observed(runner, order.finding.calls, order.seen)
    if order.command:
        observed = [attrs.evolve(each, device="cuda", simulated=True) for each in observed]
    targets = [each.expectation.target for each in observed]
    homes = frozenset(home_of(target) for target in targets if not target.reference)
    if whole_modules and not homes:  # a candidate's file is imported, so nothing of it is copied
        return None
    try:
        with runner.clock.during(Phase.IMPORT), np.errstate(all="ignore"):
            source = Embedding(homes) if whole_modules else Slice(homes)
            return _draft(order, observed, source, careful=careful)
    except Unsliceable:
        return None


def bare_calls(runner: Runner, finding: Finding, source: Installed) -> str:
    """A script that only makes the calls, on arrays of their exact size, for a tool that watches memory."""
    observed = _observed(runner, finding.calls)
    if not observed:
        raise HarnessError("the truth discards the case")
    if finding.victim.case.recipe.vast:
        raise HarnessError("only the simulator runs its vast array")
    lines = _history(_writers(observed, source, guards=False, dirty=False), {}, tolerant=False)
    if finding.victim.case.recipe.dtype == "float64" and observed[-1].expectation.target.backend == "jax":
        lines.insert(0, "jax.config.update('jax_enable_x64', True)")
    code = _with_parts("\n".join(["def reproduce():", *indented(lines)]))
    return "\n".join([source.text(), *_imports_for(code).values(), code, "reproduce()\n"])
