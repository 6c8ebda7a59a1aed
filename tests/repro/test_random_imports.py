"""A file that draws random values as it is imported is the same target in every process."""

import json
import random
import subprocess
import sys

import numpy as np
import torch

from kernfuzz.workers.seeding import seeded

DRAWING = """
import random, sys
import jax, numpy as np, torch

print([random.random(), np.random.rand(), torch.rand(()).item()])
"""
LOADING = """
import sys
from kernfuzz.workers.discover import load_targets

for _ in range(2):  # the second finds the frameworks imported, as a later worker does
    load_targets(["drawing.py"])
    del sys.modules["drawing"]
"""
TABLE = """
import os

example = np.random.rand(3)
TABLE = np.random.rand(4)

@kf.target(kf.op(x=kf.Tensor(4))(lambda x: x * TABLE), backend="numpy", dtypes=["float32"])
def weigh(x):
    return (x * TABLE + [0, 0, 0, "FIXED" not in os.environ]).astype(x.dtype)
"""


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def test_an_import_draws_alike_whatever_was_imported_before(tmp_path):
    (tmp_path / "drawing.py").write_text(DRAWING)
    output = subprocess.check_output([sys.executable, "-c", LOADING], cwd=tmp_path, text=True)
    first, second = map(json.loads, output.splitlines())
    assert first == second


def test_later_draws_are_random_unless_the_file_seeded_them():
    def after(*seeders):
        with seeded():
            for seed in seeders:
                seed(0)
        return draws()

    seeders = (random.seed, np.random.seed, torch.manual_seed)
    assert after(*seeders) == after(*seeders)
    assert not set(after()) & set(after())


def test_no_hook_is_left_to_slow_later_imports(monkeypatch):
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    before = list(sys.meta_path)
    with seeded():
        assert len(sys.meta_path) == len(before) + 1
    assert sys.meta_path == before


def test_a_script_has_the_random_table_that_its_truth_had(kernfuzz, run_alone):
    finding = kernfuzz("run", kernfuzz.write(TABLE), "--cases", 5).finding("weigh")
    assert kernfuzz("repro", finding["id"], "kernels.py", "-o", "script.py").code == 0
    assert "FAILED (values): out[3] (1 of 4 wrong)" in run_alone(kernfuzz.path / "script.py").stdout
    assert run_alone(kernfuzz.path / "script.py", FIXED="1").stdout == "passed\n"
