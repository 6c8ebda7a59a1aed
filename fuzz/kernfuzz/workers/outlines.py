"""A kernel's source crosses from a worker once, and not with every verdict."""

import attrs

from kernfuzz.data.trace import Outline
from kernfuzz.data.verdict import Verdict


@attrs.define
class Outlines:
    """Those that have crossed. Each end of a connection has one, and every verdict goes through both."""

    _known: dict[str, Outline] = attrs.field(factory=dict)

    def strip(self, verdict: Verdict) -> None:
        if trace := verdict.trace:
            new = {key: outline for key, outline in trace.outlines.items() if key not in self._known}
            self._known |= new
            verdict.trace = attrs.evolve(trace, outlines=new)

    def restore(self, verdict: Verdict) -> None:
        if trace := verdict.trace:
            self._known |= trace.outlines
            trace.outlines = {key: self._known[key] for key in trace.ran}
