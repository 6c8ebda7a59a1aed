"""Whether a GPU's failure comes from torch's defaults, which trade accuracy for speed. For the worker."""

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Outcome


def cured_by_flags(runner: Runner, call: Call) -> list[str]:
    """A line for the finding, if the call passes with one of them off and fails again with it on."""
    target = runner.targets[call.target]
    backend = runner.backend_of(target)
    if target.backend != "torch" or backend.simulated or not backend.has_device("cuda"):
        return []
    from kernfuzz.backends import torch_flags

    for name, effect in torch_flags.SHORTCUTS.get(call.case.recipe.dtype, {}).items():
        with torch_flags.without(name):
            cured = runner.run(call).outcome is Outcome.PASSED
        if cured and runner.run(call).failure:
            return [f"it passes with torch.backends.{name} = False: otherwise {effect}"]
    return []
