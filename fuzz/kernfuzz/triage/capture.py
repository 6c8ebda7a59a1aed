"""Turning calls into a finding that holds their bytes."""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from kernfuzz.checks.paths import unrounded_inputs
from kernfuzz.checks.runner import Runner
from kernfuzz.corpus.format import array_digest
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call, Case, Recipe
from kernfuzz.data.tuning import FIRST_CONFIGURATION
from kernfuzz.data.verdict import Failure
from kernfuzz.declare.sizes import shape_of
from kernfuzz.errors import short_path
from kernfuzz.generate.profile import Profile
from kernfuzz.triage.explain import frozen_case
from kernfuzz.triage.hidden import with_what_it_hides
from kernfuzz.workers.worker import Worker
from kernfuzz_oracles import Discard

# A larger array is kept as its recipe and digest, so that a corpus stays fit for git.
MAX_STORED_BYTES = 2**20
# 40 bits: a corpus of 10,000 cases has a clash with a chance of one in 20,000.
ID_DIGITS = 10
LIBRARIES = ("kernfuzz", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "triton", "torch_npu")


def freeze(runner: Runner, call: Call) -> tuple[Case, dict[str, str]]:
    """In a worker: the case with its small arrays as literals, and the digests of all its arrays."""
    try:
        target = runner.targets[call.target]
        if call.case.swept:
            arrays = unrounded_inputs(runner, target, call.case)
        else:
            arrays = frozen_case(runner.expectation_of(target, call.case), call.case).literals
    except Discard:  # an earlier call that never reached its kernel
        arrays = call.case.literals
    kept = {n: a for n, a in arrays.items() if a.nbytes <= MAX_STORED_BYTES or n in call.case.literals}
    return attrs.evolve(call.case, literals=kept), {
        name: array_digest(array) for name, array in arrays.items()
    }


def as_ordinary(runner: Runner, call: Call) -> Call:
    """In a worker: a sweep's configuration as a case of `kernfuzz run`, with its scaled inputs outright."""
    case, target = call.case, runner.targets[call.target]
    if case.swept is None:
        return call
    literals = unrounded_inputs(runner, target, case) if case.swept.scale != 1 else {}
    return Call(call.target, Case(case.recipe, literals, pinned=True))


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def environment(runner: Runner, target: str) -> dict[str, str]:
    """In a worker: the machine, and the versions of the libraries in use."""
    backend = runner.backend_of(runner.targets[target])
    facts = {
        "device": backend.device,
        "hardware": backend.hardware() or _processor(),
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for name in (name for name in LIBRARIES if name in sys.modules):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return facts


def source_of(profile: Profile) -> str:
    return "" if profile.installed or not profile.file else short_path(profile.file)


def portable(text: str) -> str:
    """A corpus is shared, so its paths start at the project or at the installed package."""
    text = re.sub(r"""[^\s"'(]*/(site|dist)-packages/""", "", text)
    # On a cluster, the project's own path lies below the worker's folder.
    project = rf"""[^\s"'(]*{re.escape(str(Path.cwd()))}/"""
    return text if Path.cwd().parent == Path.cwd() else re.sub(project, "", text)


def _identifying(recipe: Recipe) -> dict[str, Any]:
    """A case that makes no use of a later field keeps the id that the first release gave it."""
    unused = {
        "schedule": recipe.schedule == 0,
        "threads": not recipe.threads,
        "overlooked": not recipe.overlooked,
        "upstream": recipe.upstream is None,
        "tuning": recipe.tuning == FIRST_CONFIGURATION,
    }
    return {name: value for name, value in attrs.asdict(recipe).items() if not unused.get(name)}


def case_id(calls: Sequence[Call], digests: Sequence[dict[str, str]]) -> str:
    content = [[call.target, _identifying(call.case.recipe), call.case.raises] for call in calls]
    content += [[attrs.asdict(call.case.swept)] for call in calls if call.case.swept]
    return hashlib.sha256(json.dumps([content, digests], sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def capture(worker: Worker, profile: Profile, calls: Sequence[Call], failure: Failure, where: str) -> Finding:
    """A finding as first seen: `attrs.evolve` adds what triage learns."""
    cases, digests = zip(*(worker.request(freeze, call) for call in calls), strict=True)
    frozen = tuple(Call(call.target, case) for call, case in zip(calls, cases, strict=True))
    facts = worker.request(environment, profile.name)
    dims = calls[-1].case.recipe.dims
    slots = profile.space.slots.items()
    shapes = {name: list(shape_of(slot.shape, dims)) for name, slot in slots if slot.shape is not None}
    finding = Finding(
        id=case_id(frozen, digests),
        target=profile.name,
        op=profile.op,
        source=source_of(profile),
        signature=profile.signature,
        kind=failure.kind,
        symptom=failure.symptom,
        message=portable(failure.message),
        dims=profile.space.active(dims),
        shapes=shapes | {name: list(a.shape) for name, a in cases[-1].literals.items() if name in shapes},
        log=portable(failure.log),
        fresh=len(calls) > 1,
        where=where or facts["device"],
        environment=facts,
        calls=frozen,
        digests=digests,
    )
    return with_what_it_hides(worker, finding, failure)
