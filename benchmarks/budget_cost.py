"""What judging costs, as multiples of the same truth in plain float64, and how it grows with a recurrence.

python benchmarks/budget_cost.py
"""

from __future__ import annotations

import functools
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import kernfuzz_oracles as oracles
from kernfuzz_oracles.comparison import is_close

# The best of this many timings, each long enough for the clock, is what a quiet machine would give.
REPEATS = 30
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


def delta_rule(x: np.ndarray) -> np.ndarray:
    keys = x / np.sqrt((x * x).sum(-1, keepdims=True))
    state, out = np.zeros((x.shape[1], x.shape[1])), []
    for key, value in zip(keys, x[::-1], strict=True):
        state = state + 0.5 * np.outer(key, value - key @ state)
        out.append(key @ state)
    return np.stack(out)


LENGTHS = (256, 2560)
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


def seconds(actions: list[Callable[[], Any]]) -> list[float]:
    """They take turns, so that a busy spell of the machine falls on all of them."""
    timers = [timeit.Timer(action, timer=time.process_time) for action in actions]
    counts = [max(1, int(SECONDS_PER_TIMING / timeit.timeit(action, number=1))) for action in actions]
    turns = [[timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True)] for _ in range(REPEATS)]
    return [min(each) for each in zip(*turns, strict=True)]


def stages(truth: Callable[..., np.ndarray], shape: tuple[int, int]) -> dict[str, Callable[[], Any]]:
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    evaluate = functools.partial(oracles.evaluate, truth, {"x": x}, dtype="float32", wrt=["x"])
    got = evaluate().outputs["out"].value.astype(np.float32)
    return {
        "plain": lambda: truth(x.astype(np.float64)),
        "close pass": lambda: is_close(got, evaluate().outputs["out"]),
        "budget": lambda: evaluate().outputs["out"].radius,
        "gradient": lambda: evaluate().gradients({"out": got}),
        "its budget": lambda: evaluate().gradients({"out": got})["x"].radius,
    }


def costs() -> None:
    """Every column includes recording the truth."""
    for row, (truth, shape) in enumerate(CASES):
        unit, *rest = seconds([*(actions := stages(truth, shape)).values()])
        if not row:
            print(f"{'truth':<31}" + "".join(f"{name:>13}" for name in actions))
        ratios = "".join(f"{each / unit:>12.1f}×" for each in rest)
        print(f"{truth.__name__:<18}{shape[0]:>5} × {shape[1]:<5}{unit * 1e6:>10.0f} µs{ratios}")


def peak_bytes(action: Callable[[], Any]) -> int:
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth() -> None:
    short, long = (stages(delta_rule, (length, 16)) for length in LENGTHS)
    print(f"\nA delta rule of {LENGTHS[1]:,} steps, over one of {LENGTHS[0]:,}")
    for name in short:
        times = [
            min(timeit.repeat(each[name], timer=time.process_time, number=1, repeat=3))
            for each in (short, long)
        ]
        sizes = [peak_bytes(each[name]) for each in (short, long)]
        print(
            f"{name:<12} time {times[1] / times[0]:5.1f}× ({times[1]:.2f} s)"
            f"   memory {sizes[1] / sizes[0]:5.1f}× ({sizes[1] / 2**20:,.0f} MiB)"
        )


def main() -> None:
    # Once glibc has freed a block this large it keeps smaller ones, so page faults favour no timing.
    np.empty(30 * 2**20, np.uint8)
    with threadpool_limits(1):
        costs()
        growth()


if __name__ == "__main__":
    main()
