"""Global memory: every access is checked against its tensor's bounds, and recorded.

A pointer is a host address, with the number of the tensor that it came from in its top bits. An overrun is
therefore seen even where it lands in another tensor. A stray load gives zero, and a stray store is dropped.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from kernfuzz.simulator import atomics, strays
from kernfuzz.simulator.accesses import Access, Site
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.regions import BITS, VAST, Region
from kernfuzz.simulator.report import NotModelled, Report

TAG_SHIFT = 52
_HALF_TAG = 1 << (TAG_SHIFT - 1)
MOST_TENSORS = 2 ** (63 - TAG_SHIFT) - 1
# Addresses below this are null pointers with an offset.
NULL_PAGE = 2**16
# The record takes some 20 bytes a lane.
MOST_RECORDED = 2**25
UNRECORDED = f"races after the first {MOST_RECORDED:,} accesses to written tensors: the simulator's limit"

Mask = np.ndarray | None
Located = list[tuple[Region, np.ndarray, Mask]]
# The tensor that holds an address which the kernel did not get from an argument.
Finder = Callable[[int], Region | None]


class Space(Protocol):
    """A way of reading pointers. `Memory` itself is that of global memory."""

    def locate(self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask) -> Located:
        """Each region that is touched, the cell of every lane (0 if idle), and the lanes that touch it."""


def tags_of(pointers: np.ndarray) -> np.ndarray:
    return (pointers + _HALF_TAG) >> TAG_SHIFT


def addresses_of(pointers: np.ndarray) -> np.ndarray:
    return pointers - (tags_of(pointers) << TAG_SHIFT)


def _shape(programs: np.ndarray, *arrays: np.ndarray | None) -> tuple[int, ...]:
    tiles = [array.shape[1:] for array in arrays if array is not None]
    return (len(programs), *map(max, zip(*tiles, strict=True)))


class Memory:
    def __init__(self, grid: Grid, report: Report, finder: Finder | None = None) -> None:
        self.grid, self.report, self._finder = grid, report, finder
        self.regions: list[Region] = []
        self.record: list[Access] = []
        self.changes = 0  # grows whenever memory may have changed
        self.compares_stores = False  # so that a store of what is already there is no change
        self.checks_alignment = False
        self.time = 0  # of the latest access, or other event
        self._recorded, self._full = 0, False
        self._strayed: set[Site] = set()

    @property
    def elements(self) -> int:
        return sum(math.prod(region.view.shape) for region in self.regions)

    def add(self, region: Region) -> int:
        """A pointer to the tensor's first element."""
        if len(self.regions) == MOST_TENSORS:
            raise NotModelled(f"the launch passes the simulator's limit of {MOST_TENSORS:,} tensors")
        self.regions.append(region)
        self.report.vast |= region.size > VAST * region.view.itemsize
        return (len(self.regions) << TAG_SHIFT) + region.view.address

    def region_of(self, pointer: int) -> Region | None:
        tag = (pointer + _HALF_TAG) >> TAG_SHIFT
        if tag == 0 and self._finder and pointer >= NULL_PAGE:
            return self._finder(pointer)
        return self.regions[tag - 1] if 0 < tag <= len(self.regions) else None

    def untagged(self, words: np.ndarray) -> np.ndarray:
        """For 64 bits that PTX stores, which have no type. In the next launch a tag would mean another."""
        tags = words >> TAG_SHIFT
        for tag in np.unique(tags[tags - 1 < len(self.regions)]).tolist():
            region, addresses = self.regions[tag - 1], words - (tag << TAG_SHIFT)
            words = np.where(addresses - region.start <= region.size, addresses, words)
        return words

    def load(
        self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask, space: Space | None = None
    ) -> np.ndarray:
        """The bits. Those of lanes that are masked off mean nothing."""
        result = None
        for region, index, lanes in (space or self).locate(site, programs, pointers, mask):
            values = region.cells(site.width).take(index)
            if region.written:
                self._note(Access(site, region, programs, _shape(programs, index), index, lanes, values))
            if lanes is mask or lanes is None:
                return values
            result = np.where(lanes, values, 0 if result is None else result)
        return np.zeros((1,) * pointers.ndim, BITS[site.width]) if result is None else result

    def store(
        self,
        site: Site,
        programs: np.ndarray,
        pointers: np.ndarray,
        mask: Mask,
        values: np.ndarray,
        space: Space | None = None,
    ) -> None:
        for region, index, lanes in (space or self).locate(site, programs, pointers, mask):
            access = Access(site, region, programs, _shape(programs, index, values), index, lanes, values)
            cells, flat = region.cells(site.width), access.flat(values)
            self.changes += not self.compares_stores or bool((cells[access.cells] != flat).any())
            cells[access.cells] = flat
            self._note(access)

    def update(
        self,
        site: Site,
        programs: np.ndarray,
        pointers: np.ndarray,
        mask: Mask,
        function: Callable[..., np.ndarray],
        operands: Sequence[np.ndarray],
        tile: tuple[int, ...],
        space: Space | None = None,
    ) -> np.ndarray:
        """Atomically, lane after lane: `cell = function(cell, *operands)`. Gives what each lane found."""
        shape, dtype = (len(programs), *tile), operands[0].dtype
        found = np.zeros(shape if site.observes else (1,) * len(shape), dtype)
        for region, index, lanes in (space or self).locate(site, programs, pointers, mask):
            access = Access(site, region, programs, shape, index, lanes)
            cells, flat = region.cells(site.width).view(dtype), [access.flat(each) for each in operands]
            if isinstance(function, np.ufunc) and not (site.observes or self.compares_stores):
                function.at(cells, access.cells, *flat)
                self.changes += 1
            else:
                old, changed = atomics.in_turn(cells, access.cells, function, flat)
                self.changes += bool(changed.any())
                if site.observes:
                    access.changed = changed
                    found[np.broadcast_to(True if lanes is None else lanes, shape)] = old
            self._note(access)
        return found

    def tick(self) -> int:
        self.time += 1
        return self.time

    def forget(self, since: int, kind: type[Region]) -> list[Access]:
        """Takes the accesses to such regions out of the record, from that position on."""
        latest = self.record[since:]
        self.record[since:] = [access for access in latest if not isinstance(access.region, kind)]
        taken = [access for access in latest if isinstance(access.region, kind)]
        self._recorded -= sum(math.prod(access.shape) for access in taken)
        return taken

    def _note(self, access: Access) -> None:
        if access.region.private:
            return
        if (recorded := self._recorded + math.prod(access.shape)) <= MOST_RECORDED and not self._full:
            self._recorded, access.time = recorded, self.tick()
            self.record.append(access)
        else:  # for good: a record with a hole might lack what orders two accesses
            self._full = True
            self.report.limits.add(UNRECORDED)

    def locate(self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask) -> Located:
        if mask is not None:
            active = np.count_nonzero(mask)
            if not active:
                return []
            if active == mask.size:
                mask = None
        tag, width = (pointers.item(0) + _HALF_TAG) >> TAG_SHIFT, site.width
        if 0 < tag <= len(self.regions):
            region = self.regions[tag - 1]
            index = pointers - ((tag << TAG_SHIFT) + region.origin(width))
            if mask is not None:
                index = index * mask
            if not (self.checks_alignment and (index & (width - 1)).any()):
                index >>= width.bit_length() - 1
                if np.maximum.reduce(index.view(np.uint64), None) < region.count(width) and (
                    region.gapped is None or region.allows(index, width).all()
                ):
                    return [(region, index, mask)]
        return self._locate_lanes(site, programs, pointers, mask)

    def _locate_lanes(self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask) -> Located:
        """Where lanes go to several tensors, or astray."""
        pointers, active = np.broadcast_arrays(pointers, True if mask is None else mask)
        addresses, width, located = addresses_of(pointers), site.width, []
        tags = self._tagged(site, tags_of(pointers), addresses, active)
        for tag in np.unique(tags[active]).tolist():
            lanes, region = active & (tags == tag), None
            allowed = np.zeros_like(lanes)
            if 0 < tag <= len(self.regions):
                region = self.regions[tag - 1]
                index = (addresses - region.origin(width)) // width
                allowed = lanes & region.allows(index, width) & (addresses % width == 0)
                if allowed.any():
                    located.append((region, index * allowed, allowed))
            stray = lanes & ~allowed
            if stray.any() and site not in self._strayed:
                self._strayed.add(site)
                strays.report(self.report, self.grid, site, region, programs, addresses, stray)
        return located

    def _tagged(self, site: Site, tags: np.ndarray, addresses: np.ndarray, active: np.ndarray) -> np.ndarray:
        """Pointers that were made from integers belong to whichever tensor holds their address."""
        unknown = active & (tags == 0) & (addresses >= NULL_PAGE)
        tag, before = 0, np.count_nonzero(unknown)
        while unknown.any():
            if tag == len(self.regions):
                region = self._finder(int(addresses[unknown].min())) if self._finder else None
                if region is None:
                    break
                self.add(region)
            region, tag = self.regions[tag], tag + 1
            inside = unknown & (addresses >= region.start) & (addresses < region.start + region.size)
            tags, unknown = np.where(inside, tag, tags), unknown & ~inside
        if before and np.count_nonzero(unknown) == before:
            raise NotModelled(
                f"the pointer at {site.line} is made from an integer, and is in no known tensor"
            )
        return tags
