"""Cases a second with two workers, over those with one, on float32 torch softmax. It needs two idle cores.

python benchmarks/two_workers.py [--seconds 10] [--rounds 2]
"""

import argparse
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import kernfuzz as kf
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.data.events import Progress
from kernfuzz.options import Options
from kernfuzz_targets import ops

DIMS = {"rows": kf.Dim("rows", 1, 256), "cols": kf.Dim("cols", 1, 1024)}


@kf.target(ops.softmax, backend="torch", dims=DIMS)
def kernel(x):
    return x.softmax(-1)


def measure(workers, seconds, seed):
    """Cases a second, and the share of a core that the main process took."""
    marks, stopping, first = [], threading.Event(), {}

    def note(event):
        if isinstance(event, Progress):
            now = time.monotonic()
            first.setdefault(threading.get_ident(), now)  # each worker is served by one thread
            if len(first) == workers:
                marks.append((now, event.cases, time.process_time()))
                if now > marks[0][0] + seconds:
                    stopping.set()

    with tempfile.TemporaryDirectory() as folder:
        options = Options(
            specs=(__file__,), corpus=Path(folder), devices=("cpu",), workers=workers, seed=seed, seconds=3600
        )
        summary = fuzz(options, note, stopping)
    assert summary.exit_code == 0, summary
    elapsed, cases, processor = np.subtract(marks[-1], marks[0])
    return cases / elapsed, processor / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=10, help="for each run, once its workers have started"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    rates = {1: [], 2: []}
    for seed in range(options.rounds):
        for workers, measured in rates.items():
            rate, share = measure(workers, options.seconds, seed)
            measured.append(rate)
            print(
                f"--workers {workers}: {rate:6,.0f} cases/s; "
                f"the main process takes {share:.0%} of a core, {share / rate * 1e6:.0f} µs a case"
            )
    print(f"two workers over one: {statistics.fmean(rates[2]) / statistics.fmean(rates[1]):.2f}")


if __name__ == "__main__":
    main()
