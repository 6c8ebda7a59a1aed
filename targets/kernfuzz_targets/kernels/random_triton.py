"""Philox bits for a GPU, in Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


# By default Triton makes a constant of an argument that equals 1, and compiles again for a multiple of 16.
@triton.jit(do_not_specialize=["key"])
def philox_kernel(bits, key: tl.uint64, quarter, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    counter = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b, c, d = tl.randint4x(key, counter)
    tl.store(bits + counter, a, counter < quarter)
    tl.store(bits + quarter + counter, b, counter < quarter)
    tl.store(bits + 2 * quarter + counter, c, counter < quarter)
    tl.store(bits + 3 * quarter + counter, d, counter < quarter)


def philox(bits: torch.Tensor, seed: int, stream: int) -> None:
    """Fill dense uint32 `bits`. Triton's key is the low and the high word of its 64-bit seed."""
    quarter = bits.numel() // 4
    philox_kernel[(triton.cdiv(quarter, BLOCK),)](bits, stream << 32 | seed, quarter, BLOCK)
