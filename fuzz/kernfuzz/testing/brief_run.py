"""`kf.fuzz`: a short campaign from an ordinary test."""

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from types import ModuleType

import attrs
import cloudpickle

from kernfuzz import config
from kernfuzz.campaign import fuzz as engine
from kernfuzz.corpus.store import KNOWN, Corpus
from kernfuzz.data.events import SKIPPED, Summary
from kernfuzz.declare.target import DECLARED, Target
from kernfuzz.errors import HarnessError, describe
from kernfuzz.options import Options
from kernfuzz.reports import text
from kernfuzz.testing.patches import unseen_patches
from kernfuzz_oracles import DeclarationError

# About a second for a small kernel.
BRIEF_CASES = 200


def fuzz(
    target: Target | str | os.PathLike[str],
    *,
    cases: int | None = None,
    time: str | float | None = None,
    seed: int = 0,
    device: str | None = None,
    timeout: str | float | None = None,
    corpus: str | os.PathLike[str] | None = None,
    strict: bool | None = None,
) -> None:
    """Fuzz a target, or the TARGETS that a string names, in a worker process.

    Raises AssertionError at a finding, unittest.SkipTest if nothing can run here, and RuntimeError where
    `kernfuzz run` would exit with 2. Findings are kept in `corpus`, or else in a temporary folder.
    The warnings of a pass are issued as UserWarning.
    """
    __tracebackhide__ = True
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "kernfuzz.workers.launcher":
        raise DeclarationError('call kf.fuzz in a test, or under `if __name__ == "__main__"`, not on import')
    if not isinstance(target, Target | str | os.PathLike):
        raise DeclarationError(f"fuzz takes a target, or TARGETS as a string, not {target!r}")
    try:
        options = config.resolve(
            cases=BRIEF_CASES if cases is None and time is None else cases,
            time=time,
            seed=seed,
            device=device,
            timeout=timeout,
            corpus=corpus,
            strict=strict,
        )
    except HarnessError as error:
        raise DeclarationError(str(error).removeprefix("--")) from None
    options = attrs.evolve(
        options,
        specs=(_spec(target) if isinstance(target, Target) else os.fspath(target),),
        import_path=(*options.import_path, *sys.path),
        workers=1,
        max_findings=1,
        state=None,
        scheduler=None,
    )
    sent = isinstance(options.specs[0], bytes)
    if isinstance(target, Target) and (patches := unseen_patches(target, sent=sent)):
        unseen = f"the worker imports afresh, and does not see this test's patch of {', '.join(patches)}"
        if options.strict:
            raise RuntimeError(unseen)
        warnings.warn(unseen, stacklevel=2)
    summary, folder = _run(options, scratch=corpus is None)
    if not options.strict and summary.targets and all(result.status == SKIPPED for result in summary.targets):
        raise unittest.SkipTest(text.printable(f"{summary.targets[0].name} {summary.targets[0].reason}"))
    if summary.exit_code:
        failure = AssertionError if any(result.findings for result in summary.targets) else RuntimeError
        replayable = isinstance(options.specs[0], str)
        raise failure(text.printable("\n".join(_account(summary, folder, replayable=replayable))))
    for result in summary.targets:
        for warning in result.warnings:
            warnings.warn(text.printable(f"{result.name}: {warning}"), stacklevel=2)


def _run(options: Options, *, scratch: bool) -> tuple[Summary, Path]:
    """A test leaves the project's corpus alone, but the findings that are known there count as known."""
    if not scratch:
        return engine.fuzz(options, lambda event: None), options.corpus
    folder, found = Path(tempfile.mkdtemp(prefix="kernfuzz-corpus-")), False
    try:
        for case in (case for case in Corpus(options.corpus).folders() if (case / KNOWN).exists()):
            shutil.copytree(case, folder / case.parent.name / case.name)
        summary = engine.fuzz(attrs.evolve(options, corpus=folder), lambda event: None)
        found = any(result.findings for result in summary.targets)
        return summary, folder
    finally:
        if not found:
            shutil.rmtree(folder)


def _account(summary: Summary, folder: Path, *, replayable: bool) -> list[str]:
    lines = list(summary.problems)
    for result in summary.targets:
        lines += [f"{result.name} {result.status}: {text.result_line(result)}", result.error]
        lines += [f"  {line}" for line in text.remarks(result)]
        for sighting in result.findings:
            body = text.finding_body(
                sighting.finding, f" --corpus {shlex.quote(str(folder))}", replayable=replayable
            )
            body.append(f"found at case {sighting.found_at:,} of seed {summary.seed}, in {sighting.folder}")
            lines += [text.headline(sighting.finding), *(f"  {line}" for line in body)]
    return list(filter(None, lines))


def _spec(target: Target) -> str | bytes:
    """Its file and name, if importing the file gives this target; or else the target itself."""
    homes = [
        module
        for module in list(sys.modules.values())
        if type(module) is ModuleType and target.file and vars(module).get("__file__") == target.file
    ]
    for module in homes:
        namesakes = [each for each in vars(module).get(DECLARED, []) if each.name == target.name]
        on_import = any(value is target for value in vars(module).values())
        if on_import and namesakes[:1] == [target] and module.__name__ != "__main__":
            return f"{target.file}::{target.name}"
    if sys.flags.optimize and (target.checks or target.relations or target.op.checks or target.op.relations):
        raise DeclarationError(
            f"Python runs with -O, which has removed the asserts from the checks of {target.name}: "
            "run without it, or declare the target at a module's top level"
        )
    with contextlib.ExitStack() as stack:
        # A test module is often importable only by pytest, so what it defines travels by value.
        for module in (m for m in homes if m.__name__ not in cloudpickle.list_registry_pickle_by_value()):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(target))
        except Exception as error:
            raise DeclarationError(
                f"{target.name} cannot be sent to a worker: {describe(error)}; "
                "declare it at a module's top level"
            ) from error
