"""Whether a call on a real GPU launched a kernel of its own. The simulator sees that for itself."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def _is_torchs(event: Any) -> bool:
    return event is not None and (event.name.startswith("aten::") or _is_torchs(event.cpu_parent))


def has_own_launch(events: Iterable[Any]) -> bool:
    """Among the profiler's events: a call of the driver or the runtime that no op of torch's encloses."""
    return any(
        "Launch" in event.name and "Kernel" in event.name and not _is_torchs(event) for event in events
    )


def launches_a_kernel(call: Callable[[], object]) -> bool:
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        call()
    return has_own_launch(profile.events())
