"""What each TTIR op computes. Importing a module here adds its entries to the one table."""

from kernfuzz.simulator.ttir.ops import (  # noqa: F401
    arithmetic,
    assembly,
    casts,
    device,
    external,
    matrix,
    memory,
    printing,
    reductions,
    shapes,
)
from kernfuzz.simulator.ttir.ops.table import OPS, Nature

__all__ = ["OPS", "Nature"]
