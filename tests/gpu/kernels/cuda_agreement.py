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

# In the check's own folder, so that the fresh workers of a triage do not simulate it all again.
SAVED = Path("simulated.pt")


@functools.cache
def simulated_results():
    if not SAVED.exists():
        partial = SAVED.with_suffix(".partial")
        command = [sys.executable, "-m", "kernfuzz", "simulate", "--strict", cuda_scenarios.__file__, partial]
        subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
        partial.rename(SAVED)
    return torch.load(SAVED)


@kf.op(x=kf.Tensor(1))
def no_difference(x):
    return np.zeros(1, np.int64)


def _declare(target):
    def differences(x, state):
        total = 0
        for label, (got, exact) in cuda_scenarios.results(target, x.device).items():
            expected, _ = state[target.name][label]
            assert expected.any(), f"{label} gives only zeros, which would agree with anything"
            if count := cuda_scenarios.differing(got, expected, exact):
                print(f"{target.name}, {label}: {count} of {got.numel()} elements differ", file=sys.stderr)
            total += count
        return torch.tensor([total], device=x.device)

    options = {"dtypes": ["float32"], "setup": simulated_results, "requires": "cuda"}
    kf.target(no_difference, backend="torch", name=f"agrees_{target.name}", **options)(differences)


for each in cuda_scenarios.TARGETS.values():
    _declare(each)
