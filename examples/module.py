"""An `nn.Module` that lives across calls, with the gradients of its parameters."""

import numpy as np
import torch

import kernfuzz as kf

BATCH = kf.Shape("batch", 1, 12, max_rank=3)
WIDTH, OUTPUTS = kf.Dim("width", 1, 96), kf.Dim("outputs", 1, 48)
EPSILON = 1e-5


# Parameters are inputs of the op, so they are fuzzed, shrunk and saved like any other.
@kf.op(
    x=kf.Tensor(BATCH, WIDTH),
    gain=kf.Tensor(WIDTH, values=["normal", "ones"]),
    weight=kf.Tensor(OUTPUTS, WIDTH, values=["normal", "uniform"], scale=lambda width: (2 / width) ** 0.5),
)
def normed_linear(x, gain, weight):
    # Folded as in the kernel. That decides which of the two sums in the gain's gradient comes first, and so
    # whether the long one rounds before the other cancels. The budget allows any order only within one sum.
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) @ (weight * gain).T


class NormedLinear(torch.nn.Module):
    """An RMS norm whose gain is folded into the next layer's weight."""

    def __init__(self, width, outputs):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(width))
        self.weight = torch.nn.Parameter(torch.zeros(outputs, width))

    def folded(self):
        return self.weight.float() * self.gain.float()

    def forward(self, x):
        normed = torch.nn.functional.rms_norm(x.float(), self.gain.shape, eps=EPSILON)
        return (normed @ self.folded().T).to(x.dtype)


class CachingNormedLinear(NormedLinear):
    """Folds once, and so misses every later change to its parameters."""

    cache = None

    def folded(self):
        if self.cache is None:
            self.cache = super().folded()
        return self.cache


def building(module):
    return lambda width, outputs, dtype, device: module(width, outputs).to(device, dtype)


OPTIONS = {"backend": "torch", "dtypes": ["float32", "bfloat16"], "max_elements": 2**18}


@kf.target(normed_linear, setup=building(NormedLinear), grads=["x", "gain", "weight"], **OPTIONS)
def folded_module(x, gain, weight, state):
    return torch.func.functional_call(state, {"gain": gain, "weight": weight}, x)


faulty_folded_module = kf.target(
    normed_linear, name="faulty_folded_module", setup=building(CachingNormedLinear), **OPTIONS
)(folded_module)
