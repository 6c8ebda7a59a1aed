"""Whether the user's own reference, run as a kernel, goes wrong as the kernel did. For the worker."""

import attrs
import numpy as np

from kernfuzz.backends.references import Native, native_of, open_framework
from kernfuzz.checks.call import KernelRaised, Malformed
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.declare.options import Skip
from kernfuzz.declare.target import Target
from kernfuzz.generate.expand import widened
from kernfuzz.triage.explain import wrong_elements

# Two results are wrong alike if they differ by at most this share of the error.
ALIKE = 0.25


def _native(target: Target) -> Native | None:
    """A declared numpy truth is written for float64. A paired one is somebody's reference."""
    truth = target.op.truth.function
    return native_of(truth) or (Native("numpy", truth) if target.paired else None)


def _reference_gives(runner: Runner, case: Case, output: str) -> np.ndarray | None:
    """For the latest call's inputs. None if the truth is no reference, or that cannot run so."""
    assert runner.latest is not None
    expectation = runner.latest.expectation
    target, is_gradient = expectation.target, output in expectation.gradients
    native = _native(target)
    if native is None or (is_gradient and (target.op.declared_vjp or native.backend == "numpy")):
        return None
    twin = attrs.evolve(
        target,
        backend=native.backend,
        kernel=attrs.evolve(target.op.truth, function=native.function),
        declared_backward=None,
        setup=None,
        buffers={},
        requires=(),
    )
    try:
        with runner.watching(twin, case), open_framework(native.backend).vocabulary():
            call = runner.placed(attrs.evolve(expectation, target=twin), case.dense())
            call.run(twin.kernel, backward=is_gradient)
    except (KernelRaised, Malformed, Skip):
        return None
    return call.outputs.get(output)


def shared_with_reference(runner: Runner, call: Call) -> list[str]:
    """A line for the finding if so. Of the call that the worker has just run."""
    if (found := wrong_elements(runner, call)) is None or (latest := runner.latest) is None:
        return []
    output, wrong = found
    if (theirs := _reference_gives(runner, call.case, output)) is None or theirs.shape != wrong.shape:
        return []
    true = latest.expectation.everything[output].value
    own, other, true = (
        widened(np.asarray(each))[wrong].astype(np.float64) for each in (latest.outputs[output], theirs, true)
    )
    with np.errstate(all="ignore"):
        near = (own == other) | (abs(own - other) <= ALIKE * abs(own - true)) & np.isfinite(true)
    if not np.where(np.isfinite(own), near, ~np.isfinite(other)).all():
        return []
    return [
        f"the reference itself, run in {call.case.recipe.dtype}, goes wrong in the same way: "
        "look for the cause in its formula"
    ]
