"""What a whole case costs at ten times the size: inputs, truth, budget, call and checks.

python benchmarks/scaling.py

Memory is the peak that tracemalloc sees, which is numpy's and Python's, and not the kernel's own.
"""

import time
import tracemalloc

from threadpoolctl import threadpool_limits

from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import profile_of
from kernfuzz.phase import PhaseClock
from kernfuzz.workers.discover import load_targets

REPEATS = 5
# The dim that grows, and the sizes of the smallest case. Every target checks its gradients too.
CASES = (
    ("torch_softmax", "cols", {"rows": 128, "cols": 80}),
    ("torch_layer_norm", "rows", {"rows": 2, "cols": 4096}),
    ("torch_matmul", "k", {"m": 64, "k": 80, "n": 64}),
    ("torch_cross_entropy", "classes", {"rows": 16, "classes": 640}),
    ("torch_segment_sum", "total", {"total": 640, "width": 16, "segments": 32}),
    ("torch_embedding", "ids", {"rows": 16, "width": 256, "ids": 40}),
    ("torch_cross_attention", "keys", {"queries": 64, "keys": 40, "head_dim": 64}),
)


def cost(runner, name, dims):
    """The least CPU seconds of a case, and its peak bytes."""
    space = profile_of(runner.targets[name]).space
    dims = space.smallest | dims

    def seconds(seed):
        call, start = Call(name, Case(plain_recipe(space, "float32", dims, seed))), time.process_time()
        verdict = runner.run(call)
        assert verdict.outcome is Outcome.PASSED, verdict
        return time.process_time() - start

    least = min(map(seconds, range(REPEATS)))
    tracemalloc.start()
    seconds(REPEATS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return least, peak


def main():
    import torch

    torch.set_num_threads(1)
    runner = Runner(load_targets([name for name, _, _ in CASES]).targets, "cpu", PhaseClock())
    print(f"{'target':<24}{'grown':<16}{'ms':>8}{'MiB':>8}{'time':>8}{'memory':>8}")
    with threadpool_limits(1):
        for name, dim, dims in CASES:
            sizes = [dims[dim] * 10**power for power in range(3)]
            costs = [cost(runner, name, dims | {dim: size}) for size in sizes]
            for size, (seconds, peak), before in zip(sizes[1:], costs[1:], costs, strict=False):
                print(
                    f"{name:<24}{f'{dim} {size:,}':<16}{seconds * 1e3:>8.1f}{peak / 2**20:>8.1f}"
                    f"{seconds / before[0]:>7.1f}×{peak / before[1]:>7.1f}×"
                )


if __name__ == "__main__":
    main()
