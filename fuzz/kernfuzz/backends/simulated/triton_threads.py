"""A second opinion on a Triton launch: the same launch again, thread by thread, from its PTX.

Triton gives one element to several threads where a tile is small, and all but one drop what they loaded. So
a race between threads counts only if it changes the result when the warps run one by one.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from kernfuzz.backends.simulated import device, ptx_launch, tensors, triton_compiler
from kernfuzz.data.verdict import Failure, Kind, ThreadRisk
from kernfuzz.phase import building
from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.memory import Memory
from kernfuzz.simulator.ptx.kernel import Kernel, Launch, Module
from kernfuzz.simulator.regions import Region
from kernfuzz.simulator.report import RAN_AS_PTX, NotModelled, Report, Terms
from kernfuzz.simulator.ttir import kernel as ttir
from kernfuzz_oracles import is_float

# Each tensor that a launch writes is copied several times.
MOST_BYTES = 2**28
# About the instructions of one thread. Triton's later stages take some twenty seconds over so many, for each
# specialisation, which is most of a default run. Only a launch that works in place is worth that.
MOST_THREAD_OPS = 2**14
_ORDERS = {1: "first to last", -1: "last to first"}  # by skew

Contents = list[tuple[Region, np.ndarray]]


def _now(regions: Sequence[Region]) -> Contents:
    return [(region, region.cells(1).copy()) for region in regions]


def _restore(contents: Contents) -> None:
    for region, content in contents:
        region.cells(1)[:] = content


@functools.lru_cache(maxsize=64)
def _kernel_of(ptx: str, name: str) -> Kernel:
    return Module(ptx, lambda path: path.startswith(triton_compiler.LIBRARY)).kernel(name)


@attrs.define(slots=False)
class SecondOpinion:
    _source: Any
    _options: Any
    _first: ttir.Kernel

    @functools.cached_property
    def _lowered(self) -> dict[str, Any] | None:
        """None for what would not launch on this GPU, whatever the cause. `kernfuzz lower` reports that."""
        try:
            with building():
                found = triton_compiler.lowered(self._source, self._options)
        except RuntimeError:
            return None
        return None if found["global_scratch_size"] or found["shared"] > device.SHARED_BYTES else found

    def risk(self, first: Memory) -> ThreadRisk:
        sites: dict[int, set[Site]] = collections.defaultdict(set)
        for access in first.record:
            sites[access.region.allocation].add(access.site)
        shared = [{site.action for site in each} for each in sites.values() if len(each) > 1]
        if any(
            Action.STORE in actions and actions & {Action.LOAD, Action.ATOMIC_UPDATE} for actions in shared
        ):
            return ThreadRisk.HIGH
        return ThreadRisk.SOME if shared or self._first.has_hints else ThreadRisk.LOW

    def snapshot(self, arguments: Sequence[Any]) -> Contents | None:
        regions = [each for each in arguments if isinstance(each, Region)]
        return _now(regions) if sum(region.size for region in regions) <= MOST_BYTES else None

    def _obstacle(self, first: Memory, before: Contents) -> str | None:
        threads = self._options.num_warps * device.WARP_SIZE
        if first.report.faults:
            return "a launch had another fault"
        if self._first.element_ops > MOST_THREAD_OPS * threads and self.risk(first) is not ThreadRisk.HIGH:
            return "a launch's tiles would take too long to compile to PTX"
        if len(first.regions) > len(before):
            return "a launch reaches tensors that are not among its arguments"
        return None

    def give(
        self, first: Memory, arguments: Sequence[Any], before: Contents | None, terms: Terms
    ) -> str | None:
        """Why races between threads are still not examined, if so. A run from PTX leaves its own results."""
        if before is None:
            return f"a launch's tensors take over {MOST_BYTES // 2**20} MiB"
        if obstacle := self._obstacle(first, before):
            return obstacle
        if (found := self._lowered) is None:
            return (
                "a launch does not compile for this GPU, or needs scratch or more shared memory than it has"
            )
        before = [(region, content) for region, content in before if region.written]
        regions = [region for region, _ in before]
        shape = Launch(
            first.grid.sizes,
            (found["num_warps"] * device.WARP_SIZE, 1, 1),
            found["shared"],
            in_step=True,
            noun="program",
        )
        finders, after = (ptx_launch.among(first.regions), tensors.region_at), _now(regions)

        def run(report: Report, skew: int = 0) -> Contents:
            with building():
                kernel = _kernel_of(found["ptx"], found["name"])
            given = iter(self._first.as_bytes(arguments))  # the rest are pointers to scratch memory
            parameters = [next(given, b"").ljust(size, b"\0")[:size] for size in kernel.parameter_sizes]
            _restore(before)
            kernel.launch(shape, parameters, finders, device.STATE, terms, report, skew)
            return _now(regions)

        report, own, hint = first.report, Report(), RAN_AS_PTX
        try:
            results = run(own)
            races = [fault for fault in own.faults if fault.kind is Kind.RACE]
            # Where programs take turns, or any store may win, another order gives other results by right.
            unsure = bool(races) and (terms.any_order or any(each.site.observes for each in first.record))
            if races and not terms.any_order:
                skewed = {order: run(Report(), skew) for skew, order in _ORDERS.items()}
                if not unsure and (race := _shown(races[-1], results, skewed, _summed(first))):
                    report.faults.append(race)
                else:  # a GPU may take either order, so the judge gets the one that changes most
                    order = max(skewed, key=lambda order: _distance(results, skewed[order]))
                    results, hint = skewed[order], f"{RAN_AS_PTX}, warp by warp, {order}: {_pair(races[-1])}"
        except NotModelled as lacking:
            _restore(after)
            return f"a launch's PTX did not run, as {lacking}"
        finally:
            report.faults += [fault for fault in own.faults if fault.kind is not Kind.RACE]
        _restore(results)
        report.hints.append(hint)
        return "its programs take turns, or any store may win, so results may differ" if unsure else None


def _summed(first: Memory) -> set[int]:
    """Allocations where the order of atomics changes a float's rounding, or the winner of an exchange."""
    updates = (each for each in first.record if each.site.action is Action.ATOMIC_UPDATE)
    return {each.region.allocation for each in updates if is_float(each.region.dtype) or each.site.overwrites}


def _pair(race: Failure) -> str:
    return race.message.partition("\n")[0]


def _distance(usual: Contents, skewed: Contents) -> float:
    """The largest change of an element."""
    largest = 0.0
    for (region, one), (_, other) in zip(usual, skewed, strict=True):
        size = region.dtype.itemsize
        changed = np.flatnonzero(one != other)[:, None] // size * size + np.arange(size)
        with np.errstate(all="ignore"):
            old, new = (each[changed].view(region.dtype).astype(np.float64) for each in (one, other))
            largest = max(largest, np.nan_to_num(abs(old - new), nan=np.inf).max(initial=0))
    return largest


def _shown(race: Failure, usual: Contents, skewed: dict[str, Contents], summed: set[int]) -> Failure | None:
    for order, contents in skewed.items():
        for (region, one), (_, other) in zip(usual, contents, strict=True):
            if region.allocation not in summed and len(changed := np.flatnonzero(one != other)):
                address = region.start + int(changed[0]) // region.view.itemsize * region.view.itemsize
                ending = f"{region.element(address)} ends otherwise when the warps run one by one, {order}"
                return attrs.evolve(race, message=f"{_pair(race)}\n{ending}")
    return None
