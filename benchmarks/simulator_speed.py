"""The simulator's speed over that of Triton's interpreter, as ratios within one run.

    python -m benchmarks.simulator_speed [launches] [cuda] [runs] [scaling] [--cases N]

The simulator's checks are on. The interpreter is as kernfuzz tunes it. Times are CPU seconds.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from kernfuzz.backends import interpreters, poison
from kernfuzz.options import DEFAULT_CASES

PARTS = ("launches", "cuda", "runs", "scaling")
LAUNCHES = {
    "softmax 4 × 50": ("softmax", 4, 50),
    "matmul 40³": ("matmul", 40),
    "scatter of 64 rows": ("scatter", 64),
    "softmax 1024 × 500": ("softmax", 1024, 500),
    "matmul 250³": ("matmul", 250),
    "scatter of 65,536": ("flat_scatter", 65_536),
}
# The simulator runs the CUDA kernel of this name, and the interpreter the Triton one.
CUDA = {
    "matmul 250³": ("matmul", 250),
    "softmax 1024 × 500": ("softmax", 1024, 500),
    "histogram of 65,536": ("histogram", 65_536),
}
# Three sizes, each with ten times the work of the one before, and any other sizes.
SCALING = {
    "softmax": ((500, 5000, 50_000), 500),
    "flat_scatter": ((100_000, 1_000_000, 10_000_000),),
    "racing_scatter": ((2000, 20_000, 200_000),),
    "locked_sum": ((30, 300, 3000),),
    "cuda_matmul": ((74, 160, 345),),
    "cuda_softmax": ((50, 500, 5000), 500),
    "cuda_histogram": ((10_000, 100_000, 1_000_000),),
}
LEAST_SECONDS, LEAST_ROUNDS = 0.5, 3
CASES, SEED = DEFAULT_CASES, 1


def _once(launch, schedule):
    start = time.process_time()
    with interpreters.Watch("cpu", False, schedule=schedule) as watch:
        launch()
    seconds = time.process_time() - start
    assert watch.interpreter is not None and not watch.broken
    return seconds


def _seconds(launch):
    """The median of several, after one that compiles."""
    times = []
    while len(times) <= LEAST_ROUNDS or sum(times[1:]) < LEAST_SECONDS:
        times.append(_once(launch, len(times)))
    return statistics.median(times[1:])


def _launch_times(table, prefix=""):
    from . import simulator_kernels as kernels

    return {
        name: _seconds(getattr(kernels, prefix + kernel)(*sizes)) for name, (kernel, *sizes) in table.items()
    }


def _run_times(cases):
    """Whole runs, from the first case to the last, in CPU time of all their processes."""
    from .detection import fuzzing
    from .detection.planting import all_kernels

    correct = [each for each in all_kernels().values() if each.language == "triton" and not each.twin]
    chosen = [each for each in correct if not each.family or each.target.name == "simulated_scatter"]
    trials = []
    for _, batch in itertools.groupby(chosen, lambda kernel: kernel.target.file):
        fuzzing.run(list(batch), SEED, cases, None, trials.append)
    assert not any(trial.found_at for trial in trials)
    return {trial.kernel: trial.seconds / trial.cases for trial in trials}


def _compare(part, cases):
    def measured(interpret):
        command = [sys.executable, "-m", __spec__.name, "--measure", part, "--cases", str(cases)]
        environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": cache}
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1]))

    # A first run compiles each specialisation, and a second finds them in Triton's cache.
    labels = ("simulator, first run", "simulator, second run") if part == "runs" else ("simulator",)
    with tempfile.TemporaryDirectory() as cache:
        slow, columns = measured("1"), [measured("0") for _ in labels]
    unit = "case" if part == "runs" else "launch"
    print(f"| ms a {unit} | interpreter |", *(f"{label} | ratio |" for label in labels))
    for name, seconds in slow.items():
        cells = (f"{1e3 * quick[name]:.2f} | {seconds / quick[name]:.1f} |" for quick in columns)
        print(f"| {name} | {1e3 * seconds:,.1f} |", *cells)
    medians = (statistics.median(slow[name] / quick[name] for name in slow) for quick in columns)
    print("| median | |", *(f"| {median:.1f} |" for median in medians), end="\n\n", flush=True)


def _peak_bytes(launch):
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        launch()
        return tracemalloc.get_traced_memory()[1]


def _scale():
    from . import simulator_kernels as kernels

    def steps(amounts):
        return ", ".join(f"{more / less:.1f}" for less, more in itertools.pairwise(amounts))

    print("| ten times the work, twice | sizes | time | memory |")
    for name, (sizes, *rest) in SCALING.items():
        launches = [getattr(kernels, name)(size, *rest) for size in sizes]
        _once(launches[0], 0)
        # In turns, so that a busy spell of the machine slows every size.
        rounds = [[_once(launch, 1 + turn) for launch in launches] for turn in range(LEAST_ROUNDS)]
        times, memory = map(statistics.median, zip(*rounds, strict=True)), map(_peak_bytes, launches)
        print(f"| {name} | {sizes} | {steps(times)} | {steps(memory)} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.simulator_speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--cases", type=int, default=CASES, help="in each whole run")
    parser.add_argument("--measure", choices=PARTS[:3], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # waiting threads would count as CPU time
    if not os.environ.get("GLIBC_TUNABLES"):  # malloc as in a worker
        os.execve(sys.executable, sys.orig_argv, os.environ | poison.WORKER_ENVIRONMENT)
    interpreters.prepare("cpu")
    if arguments.measure:
        prefix = "" if os.environ["TRITON_INTERPRET"] == "1" else "cuda_"
        parts = {
            "launches": lambda: _launch_times(LAUNCHES),
            "cuda": lambda: _launch_times(CUDA, prefix),
            "runs": lambda: _run_times(arguments.cases),
        }
        print(json.dumps(parts[arguments.measure]()))
        return
    for part in arguments.parts or PARTS:
        _scale() if part == "scaling" else _compare(part, arguments.cases)


if __name__ == "__main__":
    main()
