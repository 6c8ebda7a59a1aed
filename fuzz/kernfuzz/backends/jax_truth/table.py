"""The table of rules: what each primitive of jax is in numpy. Primitives are known by name."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

Function = Callable[..., Any]
# "arithmetic" rounds its result to its dtype, and "exact" does not. Both take and give numpy's arrays.
# "control" runs more of the reference, so it takes and gives jax's.
Kind = Literal["arithmetic", "exact", "control"]


@attrs.frozen
class Rule:
    """`function(*operands, **params)`, with the primitive's own operands and params."""

    function: Function
    kind: Kind


RULES: dict[str, Rule] = {}


def maps(kind: Kind, *names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, kind)))
        return function

    return register


def map_each(kind: Kind, functions: dict[str, Function]) -> None:
    """For primitives whose params do not change their meaning."""
    for name, function in functions.items():
        maps(kind, name)(lambda *operands, _function=function, **_: _function(*operands))
