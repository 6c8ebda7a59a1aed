"""Keeping torch.compile from running a function eagerly once it has compiled it eight times.

A program meets a few dtypes and layouts, and a run meets hundreds, so the limit is lifted. Resetting the
compiler instead would return it to static shapes each time, and seldom reach the dynamic programs that
users get from their second shape on.
"""

import collections
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernfuzz.backends.interpreters.imports import when_imported, wrap
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import skip

_NAMES = ("exceeds_recompile_limit", "exceeds_cache_size_limit")  # the second up to torch 2.6
# For each case, how often it has compiled each function.
_compilations: weakref.WeakKeyDictionary[Any, collections.Counter[int]] = weakref.WeakKeyDictionary()


def _exceeds(exceeds: Callable[..., tuple[bool, str]], size: Any, compilation: Any) -> tuple[bool, str]:
    for watch in watches[-1:]:
        counts = _compilations.setdefault(watch, collections.Counter())
        counts[compilation.frame_id] += 1
        # Such a kernel passes the limit in any program, and without one it might compile for ever.
        limit = sys.modules["torch._dynamo.config"].cache_size_limit
        if counts[compilation.frame_id] > limit and exceeds(size, compilation)[0]:
            skip(
                f"one case makes torch.compile compile a function over {limit} times, and then run it eagerly"
            )
    return False, ""


def _hook(convert_frame: ModuleType) -> None:
    for name in _NAMES:
        wrap(convert_frame, name, _exceeds)


def install() -> None:
    when_imported("torch._dynamo.convert_frame", _hook)
