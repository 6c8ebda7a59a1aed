import torch


class ModelNew(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return x.softmax(-1) @ self.gain.diag()
