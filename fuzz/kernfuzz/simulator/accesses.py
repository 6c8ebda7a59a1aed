"""The record of what programs did to memory, from which races are found afterwards."""

import enum
import functools

import attrs
import numpy as np

from kernfuzz.simulator.regions import Region
from kernfuzz.simulator.report import Line


class Action(enum.Enum):
    LOAD = "loads"
    STORE = "stores"
    ATOMIC_LOAD = "atomically loads"  # or a volatile load
    ATOMIC_UPDATE = "atomically updates"


@attrs.frozen(eq=False)
class Site:
    """An instruction that touches memory."""

    action: Action
    line: Line
    width: int  # in bytes
    # Between programs, so an atomic whose scope is one program does neither.
    acquires: bool = False
    releases: bool = False
    observes: bool = False  # an atomic whose result is used, and so may be what a program waits on
    overwrites: bool = False  # an atomic that makes no use of what was there
    callers: tuple[Line, ...] = ()  # the calls that led to it, from the nearest
    local: bool = False  # an atomic whose scope is one block, or one of Triton's programs

    @property
    def where(self) -> str:
        calls = ", from ".join(map(str, self.callers))
        return f"{self.line} (called from {calls})" if calls else str(self.line)


@attrs.define(eq=False, slots=False)
class Access:
    """One instruction, run by a group on one region. The arrays broadcast to `shape`."""

    site: Site
    region: Region
    programs: np.ndarray
    shape: tuple[int, ...]  # programs, then lanes
    index: np.ndarray  # into the region's cells
    mask: np.ndarray | None
    values: np.ndarray | None = None  # the bits that a plain access loaded or stored
    changed: np.ndarray | None = None  # flat: the lanes of an update that changed memory, where that is known
    time: int = 0

    def flat(self, array: np.ndarray) -> np.ndarray:
        """A value for each active lane, program by program."""
        array = self._whole(array)
        if self.mask is None:
            return array.reshape(-1)
        self.mask = self._whole(self.mask)
        return array[self.mask]

    def _whole(self, array: np.ndarray) -> np.ndarray:
        if array.shape == self.shape:
            return array
        whole = np.empty(self.shape, array.dtype)
        whole[...] = array
        return whole

    @functools.cached_property
    def cells(self) -> np.ndarray:
        return self.flat(self.index)

    @functools.cached_property
    def actors(self) -> np.ndarray:
        """The program of each active lane."""
        return self.flat(self.programs.reshape(-1, *[1] * (len(self.shape) - 1)))

    def addresses(self) -> np.ndarray:
        return self.cells * self.site.width + self.region.origin(self.site.width)
