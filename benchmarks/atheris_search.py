"""Cases until a fault behind `n % 128 == 77 and d == 96` is found, by each engine.

python benchmarks/atheris_search.py [--seeds 7] [--cases 10000]
"""

import argparse
import math
import statistics
from pathlib import Path

from scratch_run import fuzz

import kernfuzz as kf


@kf.op(x=kf.Tensor(kf.Dim("n", 1, 512), kf.Dim("d", 1, 128)))
def double(x):
    return x * 2


@kf.target(double, backend="numpy")
def dispatching(x):
    n, d = x.shape
    y = x * 2
    if n % 128 == 77 and d == 96:
        y[:, -1] = 0
    return y


def found_at(engine, seed, cases):
    flags = ["--engine", engine, "--seed", seed, "--cases", cases, "--max-findings", 1]
    (target,) = fuzz([Path(__file__).resolve()], *flags, expect=(0, 1))
    return min((finding["found_at"] for finding in target["findings"]), default=math.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=7)
    parser.add_argument("--cases", type=int, default=10_000, help="where a search is given up")
    options = parser.parse_args()

    def text(count):
        return f"{count:,.0f}" if count < math.inf else f">{options.cases:,}"

    medians = {}
    for engine in ("atheris", "auto", "sampler"):
        counts = sorted(found_at(engine, seed, options.cases) for seed in range(options.seeds))
        medians[engine] = statistics.median(counts)
        print(f"{engine:<8} median {text(medians[engine]):>7}   {'  '.join(map(text, counts))}", flush=True)
    ratio = min(medians["sampler"], options.cases) / medians["atheris"]
    print(f"Atheris is {'over ' * (medians['sampler'] == math.inf)}{ratio:.0f} times sooner than the sampler")


if __name__ == "__main__":
    main()
