"""Memory of a long campaign over torch and jax targets: at its end, beside that a sixth of the way in.

python benchmarks/campaign_memory.py [--minutes 30]
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TARGETS = ["jax_*", "torch_matmul", "torch_softmax", "torch_attention", "torch_gather", "torch_index_put"]
SAMPLE_SECONDS = 0.5


def resident(process):
    """MiB of the main process, and of all of them. Pages that forks share count once."""
    sizes = []
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sizes.append(each.memory_full_info().pss / 2**20)
    return (sizes[0], sum(sizes)) if sizes else (0, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    minutes = parser.parse_args().minutes
    command = [sys.executable, "-m", "kernfuzz", "run", *TARGETS, "--time", f"{minutes}m", "--seed", "1"]
    medians = []
    with tempfile.TemporaryDirectory() as folder:
        run = psutil.Popen([*command, "--json", "summary.json"], cwd=folder, stdout=subprocess.DEVNULL)
        start = time.monotonic()
        print("minute  main process  all, median  all, peak (MiB)")
        for minute in range(1, minutes + 1):
            samples = []
            while time.monotonic() < start + 60 * minute:
                if run.poll() is not None:
                    sys.exit(f"the run ended early, with exit code {run.returncode}")
                samples.append(resident(run))
                time.sleep(SAMPLE_SECONDS)
            own, whole = zip(*samples, strict=True)
            medians.append(statistics.median(whole))
            print(
                f"{minute:6}{statistics.median(own):14.0f}{medians[-1]:13.0f}{max(whole):11.0f}", flush=True
            )
        run.wait()
        targets = json.loads(Path(folder, "summary.json").read_text())["targets"]
    print(", ".join(f"{target['name']} {target['cases']:,} ({target['status']})" for target in targets))
    # Memory falls whenever the worker is replaced, so one minute says less than the several around it.
    early, reach = max(minutes // 6, 1), minutes // 15
    before, after = medians[early - 1 - reach : early + reach], medians[-2 * reach - 1 :]
    print(f"minute {minutes} over minute {early}: {medians[-1] / medians[early - 1]:.2f}")
    print(f"the last {len(after)} minutes over those around minute {early}: {sum(after) / sum(before):.2f}")


if __name__ == "__main__":
    main()
