"""Triton's own compiler, stopped at TTIR or at PTX. Its cache keeps the text for other processes."""

import functools
import hashlib
import json
import os
import pickle
from typing import Any

import triton
from triton._C import libtriton
from triton.compiler import ASTSource, make_backend
from triton.compiler.compiler import filter_traceback
from triton.runtime.cache import get_cache_manager

from kernfuzz.backends.simulated.coverage import SourceMap
from kernfuzz.backends.simulated.triton_driver import TARGET
from kernfuzz.backends.simulated.triton_probes import fingerprint, with_probes
from kernfuzz.backends.simulated.triton_reach import reached_by
from kernfuzz.simulator.ttir.kernel import Kernel

LIBRARY = os.path.join(os.path.dirname(triton.__file__), "")
# A campaign meets a new specialisation at each new block size, without end.
KEPT_KERNELS = 1024
_FILE = "kernfuzz.ttir.pickle"
# Autotuned configurations often differ only in these. They are for later stages, so all share one TTIR,
# unless the kernel asks for one, as `tl.extra.cuda.num_warps()` does.
_LATE_OPTIONS = frozenset({"num_warps", "num_stages", "maxnreg"})
_PTX_FILE = "kernfuzz.ptx.json"


class _Watched:
    """Triton's options, which note the names that are read."""

    def __init__(self, options: Any) -> None:
        self._options, self.read = options, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._options, name)

    @property
    def sanitize_overflow(self) -> bool:
        """Without `debug`, Triton builds each overflow check and then drops it."""
        return bool(self._options.sanitize_overflow and self._options.debug)


def parsed(options: dict[str, Any] | None) -> Any:
    return make_backend(TARGET).parse_options(dict(options or {}))


def _front_end(source: ASTSource, options: Any) -> tuple[Any, Any, Any]:
    """The backend, the module, and the context that must outlive it."""
    backend, context = make_backend(TARGET), libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    try:
        module = source.make_ir(TARGET, options, functions, backend.get_module_map(), context)
    except Exception as error:
        filter_traceback(error)  # as Triton does, so that the kernel's own lines stand out
        raise
    return backend, module, context


def _ttir(source: ASTSource, options: Any) -> str:
    backend, module, context = _front_end(source, options)
    module = backend.make_ttir(module, {}, options, TARGET.arch)
    # The bindings have no flag for the generic form, but MLIR prints it for a module that does not verify,
    # and a module's attribute must name its dialect.
    module.set_attr("generic", libtriton.ir.builder(context).get_bool_attr(True))
    return str(module.str())


def _key(source: ASTSource, options: dict[str, Any]) -> str:
    """Triton's own key would hash its library, which takes a second in each new process."""
    build = (triton.__version__, LIBRARY, os.stat(libtriton.__file__).st_mtime_ns)
    variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
    parts = (
        build,
        variables,
        triton.knobs.language.fp32_default,
        fingerprint(source.fn),
        source.hash(),
        reached_by(source.fn, source.constants.values()),
        options,
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.lru_cache(maxsize=KEPT_KERNELS)
def kernel_of(text: str) -> Kernel:
    return Kernel(text, LIBRARY)


def _kept(cache: Any) -> tuple[str, SourceMap] | None:
    if not (path := cache.get_file(_FILE)) or triton.knobs.compilation.always_compile:
        return None
    with open(path, "rb") as file:
        text, source_map = pickle.load(file)
    return text, source_map


def compiled(source: ASTSource, options: Any) -> tuple[str, SourceMap]:
    """Raises Triton's own error for a kernel that does not compile."""
    # What is divisible by 16 matters only to later stages, and would multiply the specialisations.
    source = ASTSource(source.fn, source.signature, source.constants)
    early = {name: value for name, value in vars(options).items() if name not in _LATE_OPTIONS}
    shared = get_cache_manager(_key(source, early))
    if kept := _kept(shared) or _kept(own := get_cache_manager(_key(source, vars(options)))):
        return kept
    watched = _Watched(options)
    text, source_map = with_probes(source.fn, functools.partial(_ttir, source, watched))
    cache = own if watched.read & _LATE_OPTIONS else shared
    cache.put(pickle.dumps((text, source_map)), _FILE)
    return text, source_map


def lowered(source: ASTSource, options: Any) -> dict[str, Any]:
    """The PTX, with the kernel's name and the bytes of shared and scratch memory that it needs."""
    cache = get_cache_manager(_key(source, vars(options)))
    if (path := cache.get_file(_PTX_FILE)) and not triton.knobs.compilation.always_compile:
        with open(path, encoding="utf-8") as file:
            return dict(json.load(file))
    backend, module, _context = _front_end(source, options)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    found = {"target": TARGET, **vars(options)}
    for stage in ("ttir", "ttgir", "llir", "ptx"):
        module = stages[stage](module, found)
    kept = {"ptx": module} | {
        key: found[key] for key in ("name", "num_warps", "shared", "global_scratch_size")
    }
    cache.put(json.dumps(kept).encode(), _PTX_FILE)
    return kept
