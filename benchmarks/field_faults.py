"""Time the fuzzer on faults that were met in released libraries, each from a declaration with no hint of it.

python benchmarks/field_faults.py [--seeds N] [--time 2m] [TARGETS...]

Whether a fault occurs depends on the library's version and the processor: see docs/upstream-faults.md.
"""

import argparse
import resource
import sys
from pathlib import Path

from scratch_run import fuzz

FAULTS = (
    str(Path(__file__).resolve().with_name("hunt") / "any_width.py"),
    "faulty_jax_product_sum",
    "faulty_torch_embedding_bag",
    "faulty_torch_fmod",
    "faulty_torch_circular_pad",
    "faulty_torch_group_norm",
    "faulty_torch_index_add",
)


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=FAULTS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--time", default="2m", help="for each fault and seed")
    options = parser.parse_args()
    missed = 0
    print(f"{'target':<28}{'seed':>5}  {'kind':<14}{'case':>7}{'seconds':>9}{'CPU in all':>12}  shrunk to")
    for name in options.targets:
        for seed in range(1, options.seeds + 1):
            before = processor_seconds()
            (target,) = fuzz([name], "--seed", seed, "--time", options.time, "--max-findings", 1)
            found = target["findings"]
            missed += not found
            first = found[0] if found else {"kind": "not found", "found_at": target["cases"], "dims": ""}
            seconds, spent = first.get("seconds", target["seconds"]), processor_seconds() - before
            print(
                f"{target['name']:<28}{seed:>5}  {first['kind']:<14}{first['found_at']:>7,}"
                f"{seconds:>9.1f}{spent:>12.1f}  {first['dims']}",
                flush=True,
            )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
