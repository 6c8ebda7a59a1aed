"""The table from ATen's ops to numpy. An entry serves its op's forms in place and with `out=` too."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Form(enum.Enum):
    """How an entry is called, and how much torch's own op is asked."""

    # Elementwise, or a product: numpy rejects what torch does, and these are the ops of long loops.
    DIRECT = enum.auto()
    # torch's op runs first. The entry's results are given its results' shapes, so `keepdim` is not its
    # concern. A result may be a function that computes it, which is called only if it is used.
    CHECKED = enum.auto()
    # The same, and the entry takes a `Like` of the first result before the op's arguments.
    SHAPED = enum.auto()
    # The op only moves the elements of its float tensors, among zeros. The entry takes torch's op first.
    MOVING = enum.auto()


@attrs.frozen
class Entry:
    # It takes the op's arguments with arrays for tensors, but no `dtype=`, and changes none of them.
    function: Function
    form: Form


# By the op's name, or by "name.overload" where one overload differs.
TABLE: dict[str, Entry] = {}


def add(form: Form, functions: dict[str, Function]) -> None:
    """A key may hold several names."""
    for names, function in functions.items():
        for name in names.split():
            if TABLE.setdefault(name, Entry(function, form)).function is not function:
                raise ValueError(f"{name} is mapped twice")


def maps(names: str, form: Form = Form.CHECKED) -> Callable[[F], F]:
    def register(function: F) -> F:
        add(form, {names: function})
        return function

    return register
