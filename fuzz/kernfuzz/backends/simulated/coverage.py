"""From the probes that a launch met to the statements that it ran."""

import attrs

from kernfuzz.data.trace import Operands, Outline, Trace
from kernfuzz.errors import short_path
from kernfuzz.simulator.probes import Readings

# A kernel with many branches has a great many combinations of them.
REMEMBERED_PATHS = 256

Ways = frozenset[tuple[int, bool]]


@attrs.define(eq=False)
class Stretch:
    """Source that runs whole or not at all, once the compiler has settled what is constant."""

    ran: dict[str, int] = attrs.field(factory=dict)  # as in a Trace
    constants: list[tuple[str, int, Operands]] = attrs.field(factory=list)  # comparisons of two of them
    calls: list[str] = attrs.field(factory=list)


@attrs.define(eq=False)
class SourceMap:
    """What one compilation's probes stand for. It is kept with the TTIR."""

    outlines: dict[str, Outline] = attrs.field(factory=dict)
    functions: dict[str, Stretch] = attrs.field(factory=dict)  # where each starts, the kernel first
    # By the number of a probe: what follows it, for False and for True; or the comparison that it reads.
    follows: dict[int, tuple[Stretch, Stretch]] = attrs.field(factory=dict)
    reads: dict[int, tuple[str, int]] = attrs.field(factory=dict)


class Tracer:
    """Of one compiled kernel."""

    def __init__(self, source_map: SourceMap) -> None:
        self._map, self._paths = source_map, dict[Ways, Trace]()
        self._outlines = {
            key: attrs.evolve(outline, file=short_path(outline.file))
            for key, outline in source_map.outlines.items()
        }

    def _path(self, ways: Ways) -> Trace:
        trace = Trace(dict.fromkeys(self._outlines, 0), outlines=self._outlines)
        waiting = list(self._map.functions.values())[:1]
        waiting += [self._map.follows[number][way] for number, way in sorted(ways)]
        called: set[str] = set()
        while waiting:
            stretch = waiting.pop()
            trace.add(Trace(stretch.ran))
            for key, number, operands in stretch.constants:
                trace.note((key, number), operands)
            waiting += [self._map.functions[name] for name in stretch.calls if name not in called]
            called.update(stretch.calls)
        return trace

    def add_launch(self, trace: Trace, readings: Readings) -> None:
        """Some program must have started."""
        if (ways := frozenset(readings.ways)) not in self._paths:
            if len(self._paths) >= REMEMBERED_PATHS:
                self._paths.clear()
            self._paths[ways] = self._path(ways)
        trace.add(self._paths[ways])
        for number, operands in readings.nearest.items():
            trace.note(self._map.reads[number], operands)
