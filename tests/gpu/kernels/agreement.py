"""The simulator held to the device: each scenario runs on both, and no element may differ."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scenarios
import torch

import kernfuzz as kf


@functools.cache
def simulated_results():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.pt")
        subprocess.run([sys.executable, "-c", scenarios.ON_THE_HOST, scenarios.__file__, file], check=True)
        return torch.load(file)


@kf.op(x=kf.Tensor(1))
def agreement(x):
    return {name: np.ones(1, np.int64) for name in scenarios.SCENARIOS}


@kf.target(agreement, backend="torch", dtypes=["float32"], setup=simulated_results)
def agrees_with_the_simulator(x, state):
    """One, less the elements that differ: a truth of zeros alone would leave the run inconclusive."""
    return {
        name: torch.tensor([1 - scenarios.differing(name, state[name], each.run(x.device))], device=x.device)
        for name, each in scenarios.SCENARIOS.items()
    }
