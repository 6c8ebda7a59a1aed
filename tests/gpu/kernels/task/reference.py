"""A task for `kernfuzz check`. The candidates beside it are named after their verdicts."""

import torch

ROWS, COLUMNS = 64, 300


class Model(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return x.softmax(-1) * self.gain


def get_inputs():
    return [torch.randn(ROWS, COLUMNS)]


def get_init_inputs():
    return [COLUMNS]
