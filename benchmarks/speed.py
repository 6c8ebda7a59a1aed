"""Cases a second on float32 torch softmax at 32 × 256, beside a bare loop and Hypothesis arrays.

They take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from scratch_run import fuzz

import kernfuzz as kf

ROWS, COLS = 32, 256


@kf.op(x=kf.Tensor(ROWS, COLS))
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@kf.target(softmax, backend="torch")
def kernel(x):
    return x.softmax(-1)


def usual_check(x):
    import torch

    got = kernel(torch.from_numpy(x)).numpy()
    assert np.allclose(got, softmax(x.astype(np.float64)), rtol=1e-4, atol=1e-6)


def bare_loop(seconds, seed):
    random, start, cases = np.random.default_rng(seed), time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        usual_check(random.standard_normal((ROWS, COLS)).astype(np.float32))
        cases += 1
    return cases / (time.perf_counter() - start)


def hypothesis_arrays(seconds, seed):
    import hypothesis
    from hypothesis.extra.numpy import arrays

    cases = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=int(70 * seconds),
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(arrays(np.float32, (ROWS, COLS), elements={"min_value": -100, "max_value": 100}))
    def test(x):
        nonlocal cases
        usual_check(x)
        cases += 1

    start = time.perf_counter()
    test()
    return cases / (time.perf_counter() - start)


def kernfuzz_run(seconds, seed, engine="auto"):
    """Over the target's own time, which like the others' leaves out importing torch."""
    flags = ["--cases", int(1000 * seconds), "--seed", seed, "--device", "cpu", "--engine", engine]
    (target,) = fuzz([Path(__file__).resolve()], *flags, expect=(0,))
    return target["cases"] / target["seconds"]


def kernfuzz_sampler(seconds, seed):
    return kernfuzz_run(seconds, seed, "sampler")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each turn, roughly")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    usual_check(np.zeros((ROWS, COLS), np.float32))
    rates = {method: [] for method in (kernfuzz_run, kernfuzz_sampler, bare_loop, hypothesis_arrays)}
    for seed in range(options.rounds):
        for method, measured in rates.items():
            measured.append(method(options.seconds, seed))
    medians = {method: statistics.median(measured) for method, measured in rates.items()}
    for method, rate in medians.items():
        ratios = (
            f"{rate / medians[bare_loop]:.2f} × bare, {rate / medians[hypothesis_arrays]:.1f} × Hypothesis"
        )
        print(f"{method.__name__:<18} {rate:7,.0f} cases/s   {ratios}")


if __name__ == "__main__":
    main()
