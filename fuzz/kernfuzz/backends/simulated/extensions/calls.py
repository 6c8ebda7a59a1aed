"""What went wrong inside a call of an extension, and how it reaches the caller.

A skip or a stop is thrown through the extension's C++, which may catch it. So it is also kept here, and
raised when the call is over. The same goes for an error of the runtime that nobody asked for.
"""

import collections
import ctypes
import enum
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from kernfuzz.backends.launch_errors import LaunchError
from kernfuzz.backends.simulated import illusion
from kernfuzz.declare.options import Skip

# Enough for the temporaries of one call, and few enough for a long loop in C++.
MOST_HELD = 256
# A tensor of unknown place claims the GPU, so a check for the host may fail through our doing.
_WANTS_HOST = re.compile(r"\b(is_)?(cpu|host)\b", re.IGNORECASE)


class Error(enum.IntEnum):
    """As `cudaError_t` numbers them."""

    NONE = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_SYMBOL = 13
    INVALID_FUNCTION = 98


class _State(threading.local):
    def __init__(self) -> None:
        self.ending: BaseException | None = None
        self.error = Error.NONE  # until it is asked for
        self.reason = ""  # for the last error, which outlasts the asking
        self.threw = False  # the extension's own code did, as opposed to one of torch's ops
        self.depth = 0
        # A GPU's allocator keeps a dead temporary's memory as it is, and extensions get away with using it.
        self.held: collections.deque[Any] = collections.deque(maxlen=MOST_HELD)


state = _State()
_thread_flags: list[ctypes.c_bool] = []  # one for each library


def listen_to(library: str) -> None:
    _thread_flags.append(ctypes.c_bool.in_dll(ctypes.CDLL(library), "kernfuzz_refused_a_thread"))


def _ending() -> BaseException | None:
    for flag in filter(None, _thread_flags):
        flag.value = False
        state.ending = Skip("the simulated GPU takes no CUDA calls from a thread that C++ started")
    return state.ending


def fail(error: Error, reason: str) -> Error:
    state.error, state.reason = error, reason
    return error


def forget() -> None:
    state.ending, state.error, state.reason, state.threw = None, Error.NONE, "", False
    state.held.clear()


def finish() -> None:
    """Raises what a call left behind."""
    ending, error, reason = _ending(), state.error, state.reason
    forget()
    if ending:
        raise ending from None
    if error:
        raise illusion.as_on_a_gpu(LaunchError(f"{reason}, and the error was not checked"))


def explained(error: BaseException, name: str) -> BaseException:
    """What to raise in place of an exception that came out of an extension."""
    if ending := _ending():
        return ending
    if state.reason and isinstance(error, RuntimeError):
        return illusion.as_on_a_gpu(LaunchError(f"{state.reason}; {name} then raised: {error}"))
    if state.threw and not _WANTS_HOST.search(str(error)):
        return illusion.as_on_a_gpu(error)
    return error


def guarded(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if state.depth:
            return function(*args, **options)
        finish()
        state.depth += 1
        try:
            result = function(*args, **options)
            finish()
            return result
        except Exception as error:
            cause = explained(error, name or function.__name__)
            if isinstance(cause, RuntimeError):
                illusion.skip_if_the_cpu_lacks_it(cause, f"op inside {name or function.__name__}")
            raise cause from None
        finally:
            state.depth -= 1
            forget()

    return call
