"""What a test has patched in its own process, and a worker will therefore not see."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from kernfuzz.backends.code_objects import names_in
from kernfuzz.declare.target import Target

# How many objects are looked at on the way from a kernel.
MOST_REACHED = 5000
_FRAMEWORKS = {"numpy", "torch", "triton", "jax", *sys.stdlib_module_names}


def _in_force() -> Iterator[tuple[Any, str]]:
    """The owner and the name of each patch of pytest's or of unittest's. Neither keeps a list of them."""
    monkeypatch = getattr(sys.modules.get("pytest"), "MonkeyPatch", None)
    patch = getattr(sys.modules.get("unittest.mock"), "_patch", None)
    for each in gc.get_referrers(*filter(None, (monkeypatch, patch))):
        if type(each) is monkeypatch:
            yield from ((owner, name) for owner, name, _ in getattr(each, "_setattr", ()))
        elif type(each) is patch and hasattr(each, "temp_original"):
            yield each.target, each.attribute


def _is_frameworks(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _FRAMEWORKS


def _reads(kernel: Any) -> set[tuple[int, str]]:
    """Each name that the kernel's code spells out, with the id of each owner that it could be read from."""
    reads, found, seen = set[tuple[int, str]](), [(kernel, kernel)], {id(kernel)}
    for thing, holder in found:
        onward: list[Any] = []
        if isinstance(thing, FunctionType) and not _is_frameworks(thing):
            names, space = names_in(thing.__code__), thing.__globals__
            onward = [space[name] for name in names & space.keys()]
            for cell in thing.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is not set yet
                    onward.append(cell.cell_contents)
            for owner in onward:  # which grows, for `package.module.name`
                if isinstance(owner, ModuleType):
                    members = (vars(owner)[name] for name in names & vars(owner).keys())
                    onward += [each for each in members if not any(each is other for other in onward)]
            owners = (sys.modules.get(thing.__module__), holder, type(holder), *onward)
            reads |= {(id(owner), name) for owner in owners for name in names}
        elif callable(thing):  # a partial, a jitted kernel, a module of torch's, a class
            kind = thing if isinstance(thing, type) else type(thing)
            onward = [
                *gc.get_referents(thing),
                *getattr(thing, "__dict__", {}).values(),
                *vars(kind).values(),
            ]
        for each in (getattr(each, "__func__", each) for each in onward if callable(each)):
            if id(each) not in seen and len(found) < MOST_REACHED:
                seen.add(id(each))
                found.append((each, thing))
    return reads


def _is_imported(owner: Any, target: Target) -> bool:
    """Whether a worker has its own even of a target that is sent to it, with what its file holds."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return isinstance(module, ModuleType) and vars(module).get("__file__") != target.file


def unseen_patches(target: Target, *, sent: bool) -> list[str]:
    """Those that the target's kernel may use."""
    if not (patches := [each for each in _in_force() if not sent or _is_imported(each[0], target)]):
        return []
    reads = _reads(target.kernel.function)
    used = ((owner, name) for owner, name in patches if (id(owner), name) in reads)
    return sorted({f"{getattr(owner, '__name__', type(owner).__name__)}.{name}" for owner, name in used})
