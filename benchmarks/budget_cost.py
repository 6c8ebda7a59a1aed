"""What the error budget costs, as multiples of the same truth in plain float64.

python benchmarks/budget_cost.py
"""

from __future__ import annotations

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import kernfuzz_oracles as oracles

# The best of this many timings, each long enough for the clock, is what a quiet machine would give.
REPEATS = 15
SECONDS_PER_TIMING = 0.005


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def matmul(x: np.ndarray) -> np.ndarray:
    return x @ x.T


def scatter_add(x: np.ndarray) -> np.ndarray:
    out = np.zeros((16, x.shape[1]))
    np.add.at(out, np.arange(len(x)) % 16, x)
    return out


def scatter_add_loop(x: np.ndarray) -> np.ndarray:
    out = np.zeros_like(x)
    for index, row in enumerate(x):
        out[index // 4] += row
    return out


CASES = (
    (softmax, (32, 256)),
    (softmax, (256, 256)),
    (softmax, (256, 8192)),
    (layer_norm, (32, 256)),
    (matmul, (256, 256)),
    (scatter_add, (1024, 64)),
    (scatter_add_loop, (128, 64)),
    (scatter_add_loop, (1024, 64)),
)


def seconds(action: Callable[[], Any]) -> float:
    calls = max(1, int(SECONDS_PER_TIMING / timeit.timeit(action, number=1)))
    return min(timeit.repeat(action, timer=time.process_time, number=calls, repeat=REPEATS)) / calls


def measure(truth: Callable[..., np.ndarray], shape: tuple[int, int]) -> str:
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    evaluate = functools.partial(oracles.evaluate, truth, {"x": x}, dtype="float32", wrt=["x"])
    expected = evaluate().outputs["out"]
    got = expected.value.astype(np.float32)
    plain = seconds(lambda: truth(x.astype(np.float64)))
    actions = (evaluate, lambda: oracles.compare(got, expected), lambda: evaluate().gradients({"out": got}))
    ratios = "".join(f"{seconds(action) / plain:>14.1f}×" for action in actions)
    return f"{truth.__name__:<18}{shape[0]:>5} × {shape[1]:<5}{plain * 1e6:>10.0f} µs{ratios}"


def main() -> None:
    # Once glibc has freed a block this large it keeps smaller ones, so page faults favour no timing.
    np.empty(30 * 2**20, np.uint8)
    print(f"{'truth':<31}{'plain':>13}{'evaluate':>15}{'compare':>15}{'with gradient':>15}")
    with threadpool_limits(1):
        for truth, shape in CASES:
            print(measure(truth, shape))


if __name__ == "__main__":
    main()
