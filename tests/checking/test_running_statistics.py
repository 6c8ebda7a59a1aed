"""With trained parameters, a batch norm's running statistics are not those that it starts with."""

import torch

from kernfuzz.backends.tasks.task import INITIAL, TRAINED, Task

TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4).eval()
        self.register_buffer("mask", torch.ones(4))

    def forward(self, x):
        return self.norm(x) * self.mask

rows = 3

def get_inputs():
    return [torch.rand(rows, 4)]
"""


def test_only_running_statistics_move_and_only_once_trained(tmp_path):
    (path := tmp_path / "task.py").write_text(TASK)
    task = Task(path)
    sizes = tuple(task.plan.base.values())
    first, trained = (dict(task.instance((sizes, each)).model.named_buffers()) for each in (INITIAL, TRAINED))
    moved = {name for name in first if not torch.equal(first[name], trained[name])}
    assert moved == {"norm.running_mean", "norm.running_var"}
    assert not first["norm.running_mean"].any() and (trained["norm.running_var"] > 0).all()
