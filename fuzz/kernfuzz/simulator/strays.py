"""Putting an access outside its tensor into words."""

import numpy as np

from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.regions import VAST, Region
from kernfuzz.simulator.report import Report, Stopped

# Symptoms. A stray store shares the first with one that a guard band caught.
OVERRUN, STRAY_LOAD, MISALIGNED, WRAP = "overrun", "stray load", "misaligned", "wrap"


def _unwrapped(region: Region, address: int) -> int | None:
    """The element that a whole number of 32-bit wraps leads back to."""
    view = region.gapped or region.view
    span = view.span() // view.itemsize
    if span < VAST:
        return None
    offset = (address - view.address) // view.itemsize
    candidates = np.arange(offset % 2**32, span, 2**32)
    meant = candidates[view.holds(candidates)]
    return view.address + int(meant[0]) * view.itemsize if len(meant) else None


def _where(region: Region, address: int, width: int) -> str:
    size, end = region.view.itemsize, region.start + region.size
    if address < region.start:
        return f"{-((address - region.start) // size)} before its start"
    if address + width > end:
        return f"{max(address - end, 0) // size + 1} past its last element"
    return "in a gap between its elements"


def report(
    to: Report,
    grid: Grid,
    site: Site,
    region: Region | None,
    programs: np.ndarray,
    addresses: np.ndarray,
    stray: np.ndarray,
) -> None:
    """Names the first stray lane of the lowest program. Raises Stopped for an offset that wrapped."""
    rows = np.flatnonzero(np.broadcast_to(stray.reshape(len(stray), -1).any(1), len(programs)))
    row = rows[programs[rows].argmin()]
    who, row = grid.name(int(programs[row])), min(row, len(stray) - 1)
    address = int(addresses[row].reshape(-1)[stray[row].argmax()])
    act = f"{who} {site.action.value}"
    symptom = STRAY_LOAD if site.action in (Action.LOAD, Action.ATOMIC_LOAD) else OVERRUN
    if region is None:
        message = f"{act} through a pointer to no tensor at {site.where}"
    elif region.unreachable:
        message = f"{act} {region.element(address)} at {site.where}, but {region.name} {region.unreachable}"
    elif address % site.width:
        symptom = MISALIGNED
        message = f"{act} {site.width} bytes of {region.name} at {site.where}, at no multiple of {site.width}"
    elif (meant := _unwrapped(region, address)) is not None:
        symptom = WRAP
        message = (
            f"{act} {region.element(address)} at {site.where}, for {region.element(meant)}:"
            " a 32-bit offset has wrapped"
        )
    else:
        shape = list(region.view.shape)
        message = (
            f"{act} {region.element(address)} at {site.where}, {_where(region, address, site.width)};"
            f" {region.name} is {shape}"
        )
    to.faults.append(Failure(Kind.OUT_OF_BOUNDS, symptom, message, place=str(site.line)))
    if symptom == WRAP:  # what the wrapper then makes of the result says nothing more
        raise Stopped(message)
