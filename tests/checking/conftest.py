"""A task in KernelBench's form, too large to judge, and candidates for it."""

import textwrap

import pytest

TASK = """\
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(cols))

    def forward(self, x):
        return torch.softmax(x, -1) * self.gain


rows, cols = 2**12, 2048


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return [cols]
"""
CANDIDATE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x_ptr, gain_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + at, at < cols, other=-float("inf"))
    e = tl.exp(x - tl.max(x))
    gain = tl.load(gain_ptr + at, at < cols, other=0.0)
    tl.store(out_ptr + row * cols + at, e / tl.sum(e) * gain, at < cols)


class ModelNew(torch.nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(cols))

    def forward(self, x):
        assert x.is_cuda
        x = x.contiguous()
        out, (rows, cols) = torch.empty_like(x), x.shape
        softmax[(rows,)](x, self.gain, out, cols, triton.next_power_of_2(cols))
        return out
"""


@pytest.fixture(scope="session")
def write_task():
    def write(folder, candidates, task=("", "")):
        """Each file is the one above with some text replaced, or else a text of its own."""
        for name, change in {"task": task, **candidates}.items():
            original = TASK if name == "task" else CANDIDATE
            assert isinstance(change, str) or change[0] in original
            text = change if isinstance(change, str) else original.replace(*change)
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
        return ["task.py", *(f"{name}.py" for name in candidates)]

    return write
