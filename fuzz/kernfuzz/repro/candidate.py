"""How a script calls a candidate of `check`: it imports the file, and needs nothing of the task."""

from typing import Any

from kernfuzz.backends.references import Inputs
from kernfuzz.backends.tasks.candidate import Candidate
from kernfuzz.backends.tasks.instance import BUILD_SEED
from kernfuzz.repro.literals import Code, value_source


def _literal(value: Any) -> Code:
    return value if isinstance(value, Code) else Code(value_source(value, "torch"))


def caller_of(candidate: Candidate, inputs: Inputs, device: str) -> str:
    """An expression for a function that takes these inputs by name, as the candidate's target does."""
    task = candidate.task
    named = {each.name: Code(f"given[{each.name!r}]") for each in task.plan.arguments}
    built, parameters, arguments = task.spelled({**inputs, **named}, _literal)
    which = f"{str(candidate.path)!r}, {task.key(inputs)}"
    model = f"candidate_model({which}, {built}, {BUILD_SEED}, {device!r},\n    {parameters})"
    return f"torch.no_grad()(lambda **given: {model}({', '.join(map(repr, arguments))}))"
