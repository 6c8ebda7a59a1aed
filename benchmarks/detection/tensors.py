"""New tensors on the device of a kernel's input."""

import torch


def zeros(beside, *shape):
    return beside.new_zeros(*shape, dtype=torch.float32)


def empty(beside, *shape):
    return beside.new_empty(*shape, dtype=torch.float32)


def positions(x, axis=0):
    return torch.arange(x.shape[axis], device=x.device)
