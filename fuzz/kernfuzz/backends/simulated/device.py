"""The GPU that the simulator claims to be."""

from kernfuzz.simulator.multiprocessors import Multiprocessors

WHERE = "simulated GPU"  # in results
# A limit starts so, and goes on with its cause.
THREAD_RACES = "races between the threads of one Triton program"
NO_THREADS = f"{THREAD_RACES}: they show only where its PTX runs"
# Ada has bfloat16 and fp8 but no TMA or wgmma, so libraries choose paths that are modelled.
CAPABILITY = (8, 9)
# Libraries tell the vendor by this word.
NAME = "NVIDIA sm_89 (simulated by kernfuzz)"
WARP_SIZE = 32
# Few, so that a persistent kernel, which starts one program for each, loops at small sizes too.
MULTIPROCESSORS = 4
SHARED_BYTES = 101_376
REGISTERS = 65_536
MEMORY_BYTES = 24 * 2**30
# Only for the queries of cost models: nothing is timed.
CLOCK_KHZ, MEMORY_CLOCK_KHZ, MEMORY_BUS_BITS = 2_000_000, 6_000_000, 192

STATE = Multiprocessors(MULTIPROCESSORS, SHARED_BYTES)
