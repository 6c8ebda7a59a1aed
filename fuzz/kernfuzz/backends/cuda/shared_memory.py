"""Dirty shared memory: it is not cleared between launches, so a kernel finds what the last one left."""

from kernfuzz.backends.cuda.compiler import has_nvrtc
from kernfuzz.backends.cuda.kernel import CudaKernel
from kernfuzz.declare.options import Skip

# The stores are volatile because nothing reads them, and the compiler would otherwise drop them.
FILL = CudaKernel(
    """
__global__ void fill_shared_memory(unsigned word, int words) {
    extern __shared__ unsigned memory[];
    volatile unsigned* kept = memory;
    for (int i = threadIdx.x; i < words; i += blockDim.x) kept[i] = word;
}
""",
    "fill_shared_memory",
)
THREADS = 256
# What a block may have on any GPU, for a torch that does not say how much more this one allows.
DEFAULT_SHARED_LIMIT = 48 * 2**10
# A block that takes all the shared memory has its multiprocessor to itself. CUDA promises no placement,
# so there are spare blocks for those that are busy at first.
BLOCKS_PER_MULTIPROCESSOR = 4

_beyond_nvrtc: set[int] = set()  # devices that FILL cannot be built for, which is no reason to skip a target


def dirty_shared_memory(byte: int) -> bool:
    """Fill every multiprocessor's shared memory, or give False if that cannot be done.

    A zero byte leaves it as the previous kernel did.
    """
    if byte == 0:
        return True
    import torch

    if torch.version.hip or not has_nvrtc() or (device := torch.cuda.current_device()) in _beyond_nvrtc:
        return False
    properties = torch.cuda.get_device_properties(device)
    size = getattr(properties, "shared_memory_per_block_optin", DEFAULT_SHARED_LIMIT)
    blocks = BLOCKS_PER_MULTIPROCESSOR * properties.multi_processor_count
    try:
        FILL.launch(blocks, THREADS, byte * 0x01010101, size // 4, shared=size)
    except Skip:
        _beyond_nvrtc.add(device)
        return False
    return True
