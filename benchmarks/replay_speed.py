"""`kernfuzz replay` on 1,000 and 10,000 small saved cases, beside the time to import torch.

The three take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs

from kernfuzz.corpus.store import Corpus
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import VALUES, Failure
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.triage.capture import capture, case_id, freeze
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

# Each is checked forward and backward. No size exceeds LARGEST, as is usual after shrinking.
TARGETS, LARGEST = ("torch_softmax", "torch_layer_norm", "torch_matmul", "torch_scatter_add"), 16
SIZES = (1000, 10_000)


def fill(corpora):
    """Cases that guard a fix: each was a finding, and passes now."""
    draw, first = random.Random(0), {}
    with Worker(WorkerSettings(TARGETS, device="cpu")) as worker:
        profiles = worker.catalog().profiles
        for number in range(max(corpora)):
            profile = profiles[TARGETS[number % len(TARGETS)]]
            space, recipe = profile.space, None
            while recipe is None or space.objection(recipe):
                dims = {
                    n: draw.choice([s for s in d.sizes[:LARGEST] if s] or [0]) for n, d in space.dims.items()
                }
                dims |= {name: space.dims[name].lo for name in dims if name.endswith(".rank")}
                recipe = plain_recipe(space, draw.choice(space.dtypes), dims, number)
            call = Call(profile.name, Case(recipe))
            if profile.name not in first:
                first[profile.name] = capture(
                    worker, profile, [call], Failure("mismatch", VALUES, "fixed"), "cpu"
                )
            case, digests = worker.request(freeze, call)
            calls = (Call(profile.name, case),)
            finding = attrs.evolve(
                first[profile.name], id=case_id(calls, [digests]), calls=calls, digests=(digests,)
            )
            for corpus in (corpus for size, corpus in corpora.items() if number < size):
                corpus.save(finding)


def timed(*arguments):
    """Wall and CPU seconds of a Python process and its workers."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        corpora, summary = (
            {size: Corpus(Path(scratch, str(size))) for size in SIZES},
            Path(scratch, "out.json"),
        )
        fill(corpora)
        times = {"import torch": [], **{size: [] for size in SIZES}}
        for _ in range(rounds):
            for size, corpus in corpora.items():
                times["import torch"].append(timed("-c", "import torch"))
                flags = ["--corpus", corpus.root, "--device", "cpu", "--skips-as-errors", "--json", summary]
                times[size].append(timed("-m", "kernfuzz", "replay", *TARGETS, *flags))
                assert [case["status"] for case in json.loads(summary.read_text())["cases"]] == [
                    "passed"
                ] * size
    base = [statistics.median(column) for column in zip(*times["import torch"], strict=True)]
    for name, runs in times.items():
        wall, cpu = (statistics.median(column) for column in zip(*runs, strict=True))
        print(
            f"{name!s:>12}: wall {wall:6.2f} s ({wall / base[0]:5.1f} ×)",
            f"  CPU {cpu:6.2f} s ({cpu / base[1]:5.1f} ×)",
        )


if __name__ == "__main__":
    main()
