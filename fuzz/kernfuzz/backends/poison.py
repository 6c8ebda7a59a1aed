"""Dirty memory on the host: what a kernel finds in an allocation that it has not written."""

import contextlib
import ctypes
import platform
from collections.abc import Collection, Iterator

import numpy as np

# Repeated, 0xFF is NaN in every float format and 0x7B is large and finite. Both are needed: max and
# comparisons swallow NaN, and a multiplication by zero swallows a finite value.
FILLS = {"nan": 0xFF, "large": 0x7B, "zero": 0x00}
# Around an array that the kernel writes, NaN would hide a stray `+=` or a copy of an input's NaN guard.
WRITABLE_GUARDS = FILLS | {"nan": 0xA5}

_M_PERTURB = -6
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# glibc's per-thread cache hands back small blocks without the fill.
_NO_CACHE = "glibc.malloc.tcache_count=0"
# Otherwise each of a truth's large temporaries is mapped, faulted in and unmapped again.
_KEEP_PAGES = f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**26}"
# A case's temporaries span more small pages than the processor keeps translations for.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": f"{_NO_CACHE}:{_KEEP_PAGES}:{_HUGE_PAGES}"}
# numpy keeps this many freed blocks of each size below this one, and reuses them without calling malloc.
NUMPY_CACHE_DEPTH, NUMPY_CACHE_BYTES = 7, 1024


_perturbation = 0  # as glibc was last told
_fill = FILLS["nan"]  # of the latest call


def _perturb(setting: int) -> None:
    global _perturbation
    _perturbation = setting
    if _LIBC is not None:
        _LIBC.mallopt(_M_PERTURB, setting)


def poison_heap(byte: int, sizes: Collection[int]) -> None:
    """Have malloc fill what it returns. No framework can tell, so each picks its usual kernels."""
    global _fill
    _fill = byte
    for size in sizes:
        if 0 < size < NUMPY_CACHE_BYTES:
            block = np.frombuffer(bytes([byte]) * size, np.uint8)
            cached = [block.copy() for _ in range(NUMPY_CACHE_DEPTH)]
            del cached
    # glibc fills with the complement of the low byte; the high bit keeps a zero from meaning "off".
    _perturb(0x100 | (byte ^ 0xFF))


def unwritten(dtype: np.dtype) -> np.ndarray:
    """One element of the latest call's dirty memory, for an interpreter that fills its own."""
    element = np.full(dtype.itemsize, _fill, np.uint8)
    return (element.astype(bool) if dtype.kind == "b" else element.view(dtype)).reshape(())


def stop_poisoning() -> None:
    _perturb(0)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Around our own work inside a kernel call, whose temporaries would each be filled twice."""
    setting = _perturbation
    _perturb(0)
    try:
        yield
    finally:
        _perturb(setting)
