"""What `check` asks of a worker that has loaded a task and one candidate."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import attrs

from kernfuzz.backends.simulated import launches
from kernfuzz.backends.simulated.device import WHERE
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.declare.options import Skip
from kernfuzz.errors import describe
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.phase import Phase

if TYPE_CHECKING:
    from kernfuzz.backends.tasks.candidate import Candidate

Sizes = dict[str, int]


@attrs.frozen
class Outline:
    """The part of a task's plan that the main process, which has no torch, can hold."""

    full: Sizes
    base: Sizes
    stretches: list[tuple[list[str], Sizes]]
    structured: list[str]  # the inputs that always hold the task's own values


def _candidate(runner: Runner, name: str) -> "Candidate":
    candidate: Any = runner.targets[name].kernel.function
    return candidate


def outline(runner: Runner, name: str) -> Outline:
    plan = _candidate(runner, name).task.plan
    return Outline(plan.full, plan.base, plan.stretches, [a.name for a in plan.arguments if a.axes is None])


def own_call(runner: Runner, name: str, sizes: Sizes, seed: int) -> Call:
    """A call on what `get_inputs` gives at these sizes."""
    target, task = runner.targets[name], _candidate(runner, name).task
    recipe = plain_recipe(space_of(target, NO_MEMORY_LIMIT), task.dtype, sizes, seed)
    drawn = [each.name for each in task.plan.arguments if each.axes is not None]
    with runner.clock.during(Phase.TRUTH):
        arrays = task.own_arrays(sizes, seed)
    return Call(name, Case(recipe, {key: arrays[key] for key in drawn}, pinned=True))


def require_truth(runner: Runner, call: Call) -> None:
    runner.expectation_of(runner.targets[call.target], call.case)


def nearest(runner: Runner, name: str, numbers: set[int]) -> tuple[Sizes, list[int]]:
    from kernfuzz.backends.tasks.scaling import Scaler

    with runner.clock.during(Phase.IMPORT):
        return Scaler(_candidate(runner, name).task.reference).nearest(numbers)


def load(runner: Runner, name: str) -> tuple[str, bool]:
    """Why the candidate does not import, if it does not; and whether that is this machine's doing."""
    backend = runner.backend_of(runner.targets[name])
    try:
        with runner.clock.during(Phase.KERNEL):
            _ = _candidate(runner, name).model_class
    except Skip as reason:
        return str(reason), True
    except BaseException as error:
        excuse = backend.excuse(error)
        return excuse or describe(error), excuse is not None
    return "", False


def other_form(runner: Runner, name: str) -> str:
    """How the latest call's result differs from the task's in its types. A target's may be wider or more."""
    call, task = runner.latest, _candidate(runner, name).task
    if call is None:
        return ""
    with runner.clock.during(Phase.TRUTH):
        got, wanted = map(task.form_of, (call.result, task.result_at(call.recipe.dims)))
    return "" if got == wanted else f"it returns {got}, and the task {wanted}"


def launches_only_decoys(runner: Runner, calls: list[Call]) -> bool:
    """Whether it launches on the simulated GPU, and is right in every call though the launches do nothing."""
    launched = False
    with launches.idling():
        # NaN in what they leave unwritten would show through `0 * out`. One of these may be right.
        for call, poison in itertools.product(calls, ("large", "zero")):
            verdict = runner.run(Call(call.target, call.case.with_recipe(poison=poison)))
            if verdict.outcome not in (Outcome.PASSED, Outcome.DISCARDED, Outcome.SKIPPED):
                return False
            launched |= verdict.where == WHERE and verdict.checked_something
    return launched


def launches_on_a_gpu(runner: Runner, call: Call) -> bool:
    from kernfuzz.backends.tasks.launches import launches_a_kernel

    # Poison is put into shared memory by a kernel of ours, which would count.
    clean = Call(call.target, call.case.with_recipe(poison="zero"))
    return launches_a_kernel(functools.partial(runner.run, clean))
