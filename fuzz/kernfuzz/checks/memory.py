"""Checks on memory that is not an output: guard bands, inputs, and the results of the call before."""

from kernfuzz.checks.trial import Trial
from kernfuzz.data.recipe import slot_of
from kernfuzz.data.verdict import Failure, Kind


def check_buffers(trial: Trial) -> Failure | None:
    overlooked = trial.case.recipe.overlooked
    for name, buffer in trial.call.buffers.items():
        if not buffer.intact():
            if overrun := buffer.overrun():
                if "overrun" not in overlooked:
                    return Failure(Kind.OUT_OF_BOUNDS, "overrun", f"{name}: {overrun}", (name,))
            elif slot_of(name) not in trial.call.writable and "mutation" not in overlooked:
                advice = f'; if that is intended, add mutates=["{slot_of(name)}"]'
                message = f"{name}: {buffer.changed()}{advice}"
                return Failure(Kind.INPUT_MUTATED, "mutation", message, (name,), advice=advice)
    return None


def check_earlier_results(trial: Trial) -> Failure | None:
    if trial.before is not None and (name := trial.before.overwritten()):
        message = f"this call overwrote {name} of the call before it"
        return Failure(Kind.STALE_STATE, "overwrite", message, (name,))
    return None
