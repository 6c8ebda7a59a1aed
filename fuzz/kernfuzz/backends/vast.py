"""Memory for an array in the vast layout: addresses by the gigabyte, and pages only under its rows."""

import contextlib
import mmap
import resource
from collections.abc import Iterator

import numpy as np
import psutil

# Linux's flag, which Python names only from 3.13 on. Without it the span must fit the machine's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
# Half the least that a span takes.
HEADROOM_BYTES = 2**30


def untouched(size: int) -> np.ndarray:
    """Bytes that cost nothing until they are written. malloc would fill them with poison."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:  # the system does not overcommit, or limits addresses
        raise MemoryError from error
    with contextlib.suppress(AttributeError, OSError):  # or each row would take 2 MiB
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


@contextlib.contextmanager
def no_second_span() -> Iterator[None]:
    """An allocation of the span, as by `empty_strided` or a deep copy, fails at once and is never filled."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    least = getattr(psutil.Process().memory_info(), "data", None)
    if least is not None and not 0 <= limits[0] <= least + HEADROOM_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (least + HEADROOM_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
