"""The PTX executor held to the device: a target for each CUDA kernel, which runs on both."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import cuda_scenarios
import numpy as np
import torch

import kernfuzz as kf


@functools.cache
def simulated_results(group):
    # In the check's own folder, so that the fresh workers of a triage do not simulate it all again.
    saved, partial = Path(f"simulated-{group}.pt"), Path(f"simulated-{group}.partial")
    if not saved.exists():
        command = [sys.executable, "-m", "kernfuzz", "simulate", "--strict", cuda_scenarios.__file__]
        subprocess.run([*command, group, partial], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
        partial.rename(saved)
    return torch.load(saved)


@kf.op(x=kf.Tensor(1))
def agreement(x):
    """A target gives one, less the elements that differ: zeros alone would leave the run inconclusive."""
    return np.ones(1, np.int64)


def _declare(group, target):
    def differences(x, state):
        total = 0
        for label, (got, exact) in cuda_scenarios.results(target, x.device).items():
            expected, _ = state[target.name][label]
            assert expected.any(), f"{label} gives only zeros, which would agree with anything"
            if count := cuda_scenarios.differing(got, expected, exact):
                print(f"{target.name}, {label}: {count} of {got.numel()} elements differ", file=sys.stderr)
            total += count
        return torch.tensor([1 - total], device=x.device)

    options = {"dtypes": ["float32"], "setup": lambda: simulated_results(group), "requires": "cuda"}
    kf.target(agreement, backend="torch", name=f"{group}_{target.name}", **options)(differences)


for group, targets in cuda_scenarios.GROUPS.items():
    for target in targets:
        _declare(group, target)
