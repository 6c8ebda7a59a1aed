"""Checks on memory that is not an output: guard bands, inputs, and the results of the call before."""

import attrs
import numpy as np

from kernfuzz.backends.interface import Arrays, Backend
from kernfuzz.checks.call import KernelCall
from kernfuzz.data.recipe import slot_of
from kernfuzz.data.verdict import Failure


def check_buffers(call: KernelCall) -> Failure | None:
    for name, buffer in call.buffers.items():
        if not buffer.intact():
            if overrun := buffer.overrun():
                return Failure("out-of-bounds", "overrun", f"{name}: {overrun}", (name,))
            if slot_of(name) not in call.writable:
                advice = f'if that is intended, add mutates=["{slot_of(name)}"]'
                return Failure("input-mutated", "mutation", f"{name}: {buffer.changed()}; {advice}", (name,))
    return None


@attrs.frozen(eq=False)
class HeldResults:
    """A call's results, kept alive as a user would keep them, with what they held."""

    target: str
    backend: Backend
    arrays: Arrays
    contents: dict[str, np.ndarray]

    def refreshed(self) -> "HeldResults":
        """After new inputs went into old buffers, of which a result may be a view."""
        return attrs.evolve(
            self, contents={name: self.backend.to_numpy(a) for name, a in self.arrays.items()}
        )

    def check(self) -> Failure | None:
        for name, array in self.arrays.items():
            if self.backend.to_numpy(array).tobytes() != self.contents[name].tobytes():
                message = f"this call overwrote {name} of the call before it"
                return Failure("stale-state", "overwrite", message, (name,))
        return None
