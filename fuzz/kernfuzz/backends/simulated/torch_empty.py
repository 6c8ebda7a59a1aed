"""Filling what `torch.empty` gives a simulated program. In a run, the whole heap is poisoned instead.

An allocator hands back what was just freed, which in a test is often the reference's result. A kernel that
leaves elements unwritten would then pass.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernfuzz.backends.poison import FILLS
from kernfuzz.backends.simulated import torch_mode

# A test of 64-bit offsets allocates gigabytes that it never touches.
MOST_BYTES = 2**28


def _filled(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    tensor = torch_mode.served(make, args, options)
    if type(tensor) is torch.Tensor and torch._C._has_storage(tensor) and torch_mode.claims_gpu(tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() <= MOST_BYTES:
            storage.fill_(1 if tensor.dtype is torch.bool else FILLS["nan"])
    return tensor


def install() -> None:
    makers = (torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted)
    torch_mode.rule(*makers, torch.Tensor.new_empty, torch.Tensor.new_empty_strided)(_filled)
