"""`make test-gpu`: kernfuzz's command line on a real GPU, with the Python at hand and this checkout."""

import argparse
import collections
import concurrent.futures
import dataclasses
import fnmatch
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import machine
from plan import CHECKS, OUT_OF_REACH
from running import FAILED, PASSED, REHEARSED, SKIPPED, Bench, run_check

# With the seconds that a stopped command gets to write its summary, this stays under eight minutes.
DEADLINE = 440.0
# A check has a main process and a worker. More than this many would mostly queue for the GPU.
CORES_PER_CHECK, MAX_JOBS = 2, 8
CANNOT_START = "cannot start"
EXIT_CODES = {PASSED: 0, REHEARSED: 0, FAILED: 1, CANNOT_START: 2}


def _arguments() -> argparse.Namespace:
    jobs = min(max(len(os.sched_getaffinity(0)) // CORES_PER_CHECK, 1), MAX_JOBS)
    parser = argparse.ArgumentParser(prog="python tests/gpu", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="CHECK", help="names or patterns; by default all")
    parser.add_argument("--summary", type=Path, default=machine.ROOT / "gpu-summary.json")
    parser.add_argument("--deadline", type=float, default=DEADLINE, metavar="SECONDS")
    parser.add_argument("--jobs", type=int, default=jobs, help="checks that run at once")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy each check's corpus and files here")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, to find slips in the suite")
    arguments = parser.parse_args()
    names = [check.name for check in CHECKS]
    for pattern in arguments.only:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no check is named {pattern}; there are {', '.join(names)}")
    return arguments


def _run_checks(arguments: argparse.Namespace, bench: Bench) -> list[dict]:
    chosen = [c for c in CHECKS if any(fnmatch.fnmatch(c.name, name) for name in arguments.only or ["*"])]
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        futures = [pool.submit(run_check, check, bench) for check in chosen]
        for future in concurrent.futures.as_completed(futures):
            result = future.result()
            heading = f"{result.status:9} {result.name} ({result.seconds:.0f} s)"
            print(heading, *result.problems, *result.remarks, sep="\n    ", flush=True)
    return [dataclasses.asdict(future.result()) for future in futures]


def _outcome(arguments: argparse.Namespace, scratch: Path, start: float) -> dict:
    stopping, environment = threading.Event(), machine.stage(scratch)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    facts, lacking = machine.survey(environment, need_gpu=not arguments.rehearse)
    if lacking:
        print(*lacking, sep="\n")
        return {"status": CANNOT_START, "machine": facts, "problems": lacking, "checks": []}
    bench = Bench(scratch, environment, facts, arguments.rehearse, start + arguments.deadline, stopping)
    checks = _run_checks(arguments, bench)
    counts = collections.Counter(check["status"] for check in checks)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    good = REHEARSED if arguments.rehearse else PASSED
    status = good if counts[good] and counts.keys() <= {good, SKIPPED} else FAILED
    return {"status": status, "machine": facts, "counts": counts, "checks": checks}


def main() -> int:
    arguments, start = _arguments(), time.monotonic()
    arguments.summary.unlink(missing_ok=True)  # an earlier run's must never be taken for this one's
    with tempfile.TemporaryDirectory(prefix="kernfuzz-gpu-", ignore_cleanup_errors=True) as scratch:
        summary = _outcome(arguments, Path(scratch), start)
        if arguments.keep and summary["checks"]:
            links = shutil.ignore_patterns("kernels", "examples")
            shutil.copytree(Path(scratch, "runs"), arguments.keep, ignore=links, dirs_exist_ok=True)
    summary |= {"seconds": round(time.monotonic() - start, 1), "out_of_reach": OUT_OF_REACH}
    arguments.summary.write_text(json.dumps(summary, indent=1) + "\n")
    print(f"{summary['status']}, in {summary['seconds']:.0f} s: see {arguments.summary}")
    return EXIT_CODES[summary["status"]]


if __name__ == "__main__":
    sys.exit(main())
