"""Launches that the CUDA runtime refused, such as one with too many threads.

The runtime keeps that error until someone asks. `synchronize` does not, and torch does after each launch of
its own, so it would be raised by whatever ran next.
"""

import ctypes


class LaunchError(RuntimeError):
    """A kernel was never started. The device's context is still good."""


class Runtime:
    """The copy of the runtime that a shared library is linked to. Another copy has errors of its own."""

    def __init__(self, library: str, prefix: str) -> None:
        """`prefix` is "cuda" or "hip". Raises AttributeError if the library does not show its runtime."""
        symbols = ctypes.CDLL(library)
        self._take, self._text = symbols[f"{prefix}GetLastError"], symbols[f"{prefix}GetErrorString"]
        self._text.restype = ctypes.c_char_p

    def forget(self) -> None:
        self._take()

    def check(self) -> None:
        if code := self._take():
            raise LaunchError(f"CUDA error: {self._text(code).decode()}, from a launch that was not checked")
