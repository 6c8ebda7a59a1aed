"""Run the trials that a results file lacks, and print its figures. docs/detection.md gives the method."""

import argparse
import fnmatch
import functools
import itertools
import os
from pathlib import Path

from kernfuzz.backends import interpreters

from . import fuzzing, results
from .planting import all_kernels
from .report import report

PARTS = ("faults", "correct", "usual", "onward")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.detection", description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines, made if it is missing")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="none: only print")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(101, 106))
    parser.add_argument("--kernels", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--seconds", type=float, default=1.0, help="of CPU time for a usual test")
    parser.add_argument("--cases", type=int, default=2000, help="for kernfuzz to find a fault")
    parser.add_argument("--correct-cases", type=int, default=500, help="on a correct kernel")
    parser.add_argument("--onward-cases", type=int, default=100, help="after the first that fails")
    parser.add_argument("--gpu", action="store_true", help="run kernfuzz's trials on it, where that is safe")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # waiting threads would count as CPU time
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    interpreters.prepare("cuda" if arguments.gpu else "cpu")
    from . import usual

    kernels = all_kernels()
    chosen = [k for name, k in kernels.items() if any(fnmatch.fnmatch(name, p) for p in arguments.kernels)]
    chosen = [kernel for kernel in chosen if kernel.suits_a_gpu or not arguments.gpu]
    done = {(trial.test, trial.kernel, trial.seed) for trial in results.load(arguments.results)}
    keep = functools.partial(results.append, arguments.results)
    for seed, part in itertools.product(arguments.seeds, arguments.parts):
        if part == "usual":
            for kernel, test in itertools.product(chosen, usual.TESTS):
                if not kernel.family and (test, kernel.target.name, seed) not in done:
                    shrink = seed == arguments.seeds[0] and kernel.twin is not None
                    keep(usual.run(test, kernel, seed, arguments.seconds, shrink))
            continue
        test = results.ONWARD if part == "onward" else results.FIRST
        cases = arguments.correct_cases if part == "correct" else arguments.cases
        onward = arguments.onward_cases if part == "onward" else None
        wanted = [kernel for kernel in chosen if (kernel.twin is None) == (part == "correct")]
        wanted = [kernel for kernel in wanted if (test, kernel.target.name, seed) not in done]
        for _, batch in itertools.groupby(wanted, lambda kernel: kernel.target.file):
            fuzzing.run(list(batch), seed, cases, onward, keep, arguments.gpu)
    print("\n".join(report(results.load(arguments.results), kernels, arguments.seconds)))


if __name__ == "__main__":
    main()
