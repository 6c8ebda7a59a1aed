"""Fuzz kernels that are believed correct, and count the alarms.

python benchmarks/false_alarms.py [--torch-cases N] [--jax-cases N] [--seed N] [--corpus DIR]

Every alarm is either a flaw of the budget or a fault of the library: look into each one.
"""

import argparse
import sys
from pathlib import Path

from scratch_run import fuzz

# jax compiles a program for every shape, which makes its cases about ten times as dear.
TARGETS = {"torch": ["torch_*", "bev_pool_torch"], "jax": ["jax_*", "bev_pool_jax"]}


def closest(target):
    """A bound on error over budget in its passing cases."""
    return 2.0 ** max(map(int, target["ratios"]), default=-12)


def alarms(target):
    return sum(1 + finding["duplicates"] for finding in target["findings"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torch-cases", type=int, default=500, help="for each torch target")
    parser.add_argument("--jax-cases", type=int, default=200, help="for each jax target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--corpus", type=Path, help="where to keep the alarms")
    options = parser.parse_args()
    flags = ["--seed", options.seed, *(["--corpus", options.corpus.resolve()] if options.corpus else [])]
    targets = [
        target
        for backend, names in TARGETS.items()
        if (cases := getattr(options, f"{backend}_cases"))
        for target in fuzz(names, "--cases", cases, *flags)
    ]
    print(
        f"{'target':<26}{'status':<14}{'cases':>8}{'unjudged':>10}{'judged':>8}{'error/budget':>14}{'alarms':>8}"
    )
    for target in targets:
        print(
            f"{target['name']:<26}{target['status']:<14}{target['cases']:>8,}{target['unjudged']:>10,}"
            f"{target['judged_share'] or 0:>8.0%}{f'≤ {closest(target):.2g}':>14}{alarms(target):>8}"
        )
    cases, unjudged = (sum(target[key] for target in targets) for key in ("cases", "unjudged"))
    print(f"{cases:,} cases, {unjudged:,} of them with nothing judged; {sum(map(alarms, targets))} alarms")
    return int(any(target["status"] != "passed" for target in targets))


if __name__ == "__main__":
    sys.exit(main())
