"""How a script calls a candidate of `check`: it imports the file, and needs nothing of the task."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from kernfuzz.backends.references import Inputs
from kernfuzz.backends.references.torch_framework import FRAMEWORK
from kernfuzz.backends.tasks.candidate import Candidate
from kernfuzz.backends.tasks.instance import BUILD_SEED
from kernfuzz.repro.literals import Code, array_source, value_source


def _literal(value: Any) -> Code:
    if isinstance(value, torch.Tensor):
        return Code(array_source(FRAMEWORK.to_numpy(value.detach()), "torch"))
    return value if isinstance(value, Code) else Code(value_source(value))


def caller_of(candidate: Candidate, inputs: Inputs, device: str) -> str:
    """An expression for a function that takes these inputs by name, as the candidate's target does."""
    task = candidate.task
    instance = task.instance(key := task.key(inputs))
    building = (str(candidate.path), key, instance.arguments(), BUILD_SEED, device)
    named = {each.name: Code(f"given[{each.name!r}]") for each in task.plan.arguments}
    built, parameters, arguments = tree_map(
        _literal, (building, dict(instance.model.state_dict()), task.filled(task.arguments(inputs), named))
    )
    model = f"candidate_model({', '.join(map(repr, built))},\n    {parameters})"
    return f"torch.no_grad()(lambda **given: {model}({', '.join(map(repr, arguments))}))"
