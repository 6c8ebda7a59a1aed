"""Slow truths of pinned cases, kept on disk by their inputs and their code. Any trouble is only a miss."""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import ml_dtypes
import numpy as np

import kernfuzz_oracles
from kernfuzz.backends import disk_cache
from kernfuzz.checks.fingerprint import Unhashable, fingerprint
from kernfuzz.checks.truth import Expectation, expect
from kernfuzz.data.recipe import GRAD_OUT, Case, slot_of
from kernfuzz.declare.target import Target
from kernfuzz_oracles import Expected, numpy_dtype
from kernfuzz_oracles.expected import ask

MAX_BYTES = 2**29
# A truth is kept if it took longer than this, and longer than a slow disk would take to read it back.
LEAST_SECONDS, BYTES_PER_SECOND = 0.1, 300e6
_GROUPS = ("outputs", "gradients")


@functools.cache
def _versions() -> str:
    """By their sources, as a checkout changes under one version number. That also versions the files."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {ml_dtypes.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(kernfuzz_oracles.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _key(target: Target, case: Case, inputs: dict[str, Any]) -> str:
    """Of all that `expect` reads. Targets that differ only in their kernels share an entry."""
    op, recipe = target.op, case.recipe
    rules = (target.precision, target.grads, target.mutates, target.buffers, target.output_rules)
    upstream = (recipe.arrays.get(GRAD_OUT), recipe.upstream, target.input_rules.get(GRAD_OUT))
    literals = {name: array for name, array in case.literals.items() if slot_of(name) == GRAD_OUT}
    code = (op.truth.function, op.declared_vjp and op.declared_vjp.function)
    return fingerprint([_versions(), code, recipe.dtype, repr((rules, upstream)), literals, inputs])


def _store(path: Path, expectation: Expectation, seconds: float) -> None:
    arrays: list[np.ndarray] = []

    def kept(thing: Any) -> Any:
        """An array becomes its place in the file."""
        if thing is None:
            return None
        arrays.append(thing.view(f"u{thing.itemsize}"))
        return [len(arrays) - 1, thing.dtype.name]

    index: dict[str, Any] = {
        group: {
            name: [kept(array) for array in (expected.value, expected.radius, expected.unspecified)]
            for name, expected in getattr(expectation, group).items()
        }
        for group in _GROUPS
    }
    index |= {"form": expectation.form, GRAD_OUT: {name: kept(a) for name, a in expectation.grad_out.items()}}
    size = sum(array.nbytes for array in arrays)
    if size > min(seconds * BYTES_PER_SECOND, MAX_BYTES / 2):
        return
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=path.suffix, delete=False) as file:
        np.savez(file, *arrays, index=json.dumps(index))
    os.replace(file.name, path)
    disk_cache.trim(path, MAX_BYTES)


def _load(path: Path, bare: Expectation, afresh: Callable[[], Expectation]) -> Expectation:
    """The zip format's checksums catch a damaged file."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        index = json.loads(stored["index"].item())

        def array(entry: list[Any]) -> np.ndarray:
            return stored[f"arr_{entry[0]}"].view(numpy_dtype(entry[1]))

        def expected(value: list[Any], radius: list[Any] | None, unspecified: list[Any] | None) -> Expected:
            return Expected(
                array(value), array(radius) if radius else None, array(unspecified) if unspecified else None
            )

        groups: dict[str, Any] = {
            group: {name: expected(*fields) for name, fields in index[group].items()} for group in _GROUPS
        }
        grad_out = {name: array(entry) for name, entry in index[GRAD_OUT].items()}
    with contextlib.suppress(OSError):
        os.utime(path)
    return attrs.evolve(bare, form=index["form"], grad_out=grad_out, afresh=afresh, **groups)


def expect_cached(target: Target, case: Case, inputs: dict[str, Any], *, quick: bool = False) -> Expectation:
    """As `expect`. Only a pinned case is sure to come again, and it need not be quick."""
    if not case.pinned or (folder := disk_cache.folder_of("truths")) is None:
        return expect(target, case, inputs, quick=quick and not case.pinned)
    try:
        path = folder / f"{_key(target, case, inputs)}.npz"
    except (Unhashable, OSError):
        return expect(target, case, inputs)
    afresh = functools.cache(lambda: expect(target, case, inputs))
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return _load(path, Expectation(target, case.recipe.dtype, inputs, "", {}), afresh)
    start = time.process_time()
    expectation = afresh()
    results = expectation.everything.values()
    # Other right answers, and the groups of tied maxima, are not arrays.
    plain = all(each.alternatives is None and ask(each, "tied") is None for each in results)
    for each in results:
        _ = each.radius  # working it out is part of the time that the cache saves
    if plain and not expectation.any_order and (seconds := time.process_time() - start) > LEAST_SECONDS:
        with contextlib.suppress(OSError):
            _store(path, expectation, seconds)
    return expectation
