"""What torch's functions do that no op shows: reading computed values as numbers, and some casts."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernfuzz.backends.torch_truth.tensors import Number, Traced, held_as_it_is

_MAKERS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_CASTS = (torch.Tensor.to, torch.Tensor.type, torch.Tensor.type_as, torch.Tensor.half, torch.Tensor.bfloat16)
_NUMBERS = (int, float, list, tuple, np.ndarray)
# The functions that scale an operand by a number: that number's keyword, and the operand's place.
_FACTORS = {
    **dict.fromkeys(("add", "sub", "subtract"), ("alpha", 1)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("value", 1)),
    "index_add": ("alpha", 3),
}


def _scaled_first(function: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """torch would read a computed factor, such as an optimiser's step size, as a plain number."""
    name = getattr(function, "__name__", "").removeprefix("_foreach_").removesuffix("_")
    keyword, at = _FACTORS.get(name, ("", 0))
    if not isinstance(factor := options.get(keyword), Traced) or len(arguments) <= at:
        return arguments, options
    scaled = tree_map(lambda operand: operand * factor.detach(), arguments[at])
    others = {key: value for key, value in options.items() if key != keyword}
    return (*arguments[:at], scaled, *arguments[at + 1 :]), others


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


def _names_a_dtype(function: Any, given: list[Any]) -> bool:
    return function is not torch.Tensor.to or any(isinstance(x, torch.dtype | torch.Tensor) for x in given)


class FollowingLists(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        data = arguments[-1] if arguments and function in _MAKERS else None
        parts = tree_leaves(data) if isinstance(data, list | tuple | Number) else ()
        arguments, options = _scaled_first(function, arguments, options) if options else (arguments, {})
        if parts and any(isinstance(part, Traced) for part in parts):
            return _joined(
                [*parts], function(*arguments[:-1], tree_map_only(Traced, _blank, data), **options)
            )
        made = function(*arguments, **options)
        if function in _CASTS and made is arguments[0] and isinstance(made, Traced):
            if _names_a_dtype(function, [*arguments[1:], *options.values()]):
                held_as_it_is(made)
            return made
        if isinstance(data, _NUMBERS) and made.dtype in (torch.float16, torch.bfloat16):
            # As a cast, which a kernel may leave out.
            return function(*arguments, **options | {"dtype": torch.float64}).to(made.dtype)
        return made
