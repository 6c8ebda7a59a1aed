"""Steps that the budget cannot follow, at all or in one case, and where in the truth they are."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType

from ..errors import Unfollowable
from ..graph.node import current

# Their code is never a truth's: it is not redirected, and not blamed.
LIBRARIES = frozenset({"numpy", "scipy", "ml_dtypes", "torch", "jax", "jaxlib", "einops", "attr", "attrs"})

WAYS_OUT = (
    "Wrap the step in kf.opaque(fn, rtol=...) to declare its error, or judge the output by a plain tolerance "
    'with outputs={"out": kf.Output(rtol=..., atol=...)}. Gradients then need a declared vjp.'
)


def is_library(module: str | None) -> bool:
    package, _, rest = (module or "").partition(".")
    if package == "kernfuzz_oracles":
        return not rest.startswith("truths")
    if package == "kernfuzz":
        return rest.startswith("backends.")  # the frameworks' front ends
    return package in LIBRARIES or package in sys.stdlib_module_names


def truth_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def doubt() -> None:
    """The truth acts on something that a kernel may see otherwise."""
    graph = current()
    if not graph.doubt:
        frame = truth_frame()
        graph.doubt = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "its end"


def _refusal(step: str, advice: str, frame: FrameType | None, line: int | None) -> Unfollowable:
    place = "" if frame is None else f" at {frame.f_code.co_filename}:{line}"
    return Unfollowable(
        " ".join(filter(None, (f"the error budget cannot follow {step}{place}.", advice, WAYS_OUT)))
    )


def unfollowable(step: str, advice: str = "") -> Unfollowable:
    frame = truth_frame()
    return _refusal(step, advice, frame, frame.f_lineno if frame else None)


def refused_by_library(error: TypeError) -> Unfollowable:
    """For a call that wanted a real ndarray."""
    return unfollowable_in(error, f"a call that takes only plain arrays ({error})")


def unfollowable_in(error: Exception, step: str, advice: str = "") -> Unfollowable:
    """At the truth's line from which the error came."""
    places = [
        place
        for place in traceback.walk_tb(error.__traceback__)
        if not is_library(place[0].f_globals.get("__name__"))
    ]
    frame, line = places[-1] if places else (None, None)
    return _refusal(step, advice, frame, line)
