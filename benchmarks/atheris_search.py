"""Cases until a fault behind `n % 128 == 77 and d == 96` is found, by each engine.

python benchmarks/atheris_search.py [--seeds 7] [--cases 10000]
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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
    """In a folder of its own, so that no input is left from an earlier run."""
    flags = ["--engine", engine, "--seed", str(seed), "--cases", str(cases), "--max-findings", "1"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "kernfuzz",
            "run",
            Path(__file__).resolve(),
            "--json",
            "summary.json",
        ]
        done = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
        (target,) = json.loads(Path(folder, "summary.json").read_text())["targets"]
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
