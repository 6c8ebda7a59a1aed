"""The same random draws wherever a target's file is imported.

Each worker imports it anew. A random example or table would otherwise give each one another target, and a
failure in one would not come back in the next.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from kernfuzz.backends.interpreters.imports import when_imported

# No file would choose it, so a generator that still has it was not seeded by the file.
SEED = 0x6B66_7A7A
# Python's generator keeps one spare normal value, which seeding drops.
SPARE = 0.5


def _seed_numpy() -> None:
    np.random.set_bit_generator(np.random.MT19937(SEED))  # type: ignore[attr-defined]


def _has_our_seed() -> bool:
    """`np.random.seed` leaves its generator no seed sequence."""
    return np.random.get_bit_generator().seed_seq is not None  # type: ignore[attr-defined]


def _after_jax(jax: ModuleType) -> None:
    """Its import draws from numpy's generator, and a later worker finds it imported."""
    if _has_our_seed():
        _seed_numpy()


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Afterwards the generators are random again, for flaky kernels, unless the file seeded them itself."""
    random.setstate((*random.Random(SEED).getstate()[:2], SPARE))
    _seed_numpy()
    earlier = list(sys.meta_path)
    when_imported("torch", lambda torch: torch.manual_seed(SEED))
    when_imported("jax", _after_jax)
    hooks = [finder for finder in sys.meta_path if finder not in earlier]
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in hooks]
        if random.getstate()[2] == SPARE:
            random.seed()
        if _has_our_seed():
            np.random.seed()
        if (torch := sys.modules.get("torch")) and torch.initial_seed() == SEED:
            torch.seed()
