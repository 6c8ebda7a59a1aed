"""Cases until each kernel of kernels.py runs its rare line, with steering and without.

python -m benchmarks.steering [--seeds 5] [--cases 2000]
"""

import argparse
import collections
import math
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.campaign.tally import Tally
from kernfuzz.data.trace import Covered
from kernfuzz.generate import steering
from kernfuzz.options import Options

KERNELS = Path(__file__).resolve().with_name("kernels.py")
RARE = {number for number, line in enumerate(KERNELS.read_text().splitlines(), 1) if line.endswith("# rare")}


def runs_rare_line(trace):
    covered = (Covered(trace.outlines[key], ran) for key, ran in trace.ran.items())
    return not any(RARE.intersection(each.never_ran) for each in covered)


def reached_at(seed, cases, share):
    """By target, in an ordinary run that ends for a target once it has run the line."""
    first, add = {}, Tally.add

    def watch(tally, case, verdict):
        add(tally, case, verdict)
        if verdict.trace and runs_rare_line(verdict.trace):
            name = next(iter(verdict.trace.outlines.values())).name
            first.setdefault(name, tally.cases)

    with (
        tempfile.TemporaryDirectory() as corpus,
        mock.patch.object(steering, "SHARE", share),
        mock.patch.object(Tally, "add", watch),
        mock.patch.object(TargetCalls, "has_enough_findings", property(lambda c: c.profile.name in first)),
    ):
        options = Options(specs=(str(KERNELS),), corpus=Path(corpus), seed=seed, cases=cases)
        summary = fuzz(options, lambda event: None)
    if summary.exit_code:
        sys.exit("\n".join([*summary.problems, *(f"{t.name} {t.status} {t.error}" for t in summary.targets)]))
    return {target.name: first.get(target.name, math.inf) for target in summary.targets}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cases", type=int, default=2000, help="where a search is given up")
    options = parser.parse_args()

    def text(count):
        return f"{count:,.0f}" if count < math.inf else f">{options.cases:,}"

    for label, share in (("steered", steering.SHARE), ("blind", 0)):
        counts = collections.defaultdict(list)
        for seed in range(options.seeds):
            for name, count in reached_at(seed, options.cases, share).items():
                counts[name].append(count)
        for name, each in counts.items():
            every = "  ".join(f"{text(count):>6}" for count in each)
            print(f"{label:<8} {name:<19} median {text(statistics.median(each)):>6}   {every}", flush=True)


if __name__ == "__main__":
    main()
