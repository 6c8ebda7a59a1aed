"""What `torch.tensor` does that no op shows: reading computed values as numbers, and rounding constants."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernfuzz.backends.torch_truth.tensors import Number, Traced

_MAKERS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_NUMBERS = (int, float, list, tuple, np.ndarray)


def _blank(part: Traced) -> Any:
    """What torch infers the same dtype and shape from."""
    if isinstance(part, Number):
        return 0.0
    with torch._C._DisableTorchDispatch():
        return torch.zeros(part.shape, dtype=part.dtype)


def _joined(parts: list[Any], like: Any) -> Any:
    pieces = (
        part.detach() if isinstance(part, Traced) else torch.as_tensor(part, dtype=like.dtype)
        for part in parts
    )
    return torch.cat([piece.to(like.dtype).reshape(-1) for piece in pieces]).reshape(like.shape)


class FollowingLists(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        data = arguments[-1] if arguments and function in _MAKERS else None
        parts = tree_leaves(data) if isinstance(data, list | tuple | Number) else ()
        options = options or {}
        if parts and any(isinstance(part, Traced) for part in parts):
            return _joined(
                [*parts], function(*arguments[:-1], tree_map_only(Traced, _blank, data), **options)
            )
        made = function(*arguments, **options)
        if isinstance(data, _NUMBERS) and made.dtype in (torch.float16, torch.bfloat16):
            # As a cast, which a kernel may leave out.
            return function(*arguments, **options | {"dtype": torch.float64}).to(made.dtype)
        return made
