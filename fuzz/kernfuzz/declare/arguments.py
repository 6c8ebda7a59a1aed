"""Checks on the arguments of declarations, and calling a user's function by parameter name."""

import difflib
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs

from kernfuzz_oracles import DeclarationError


def whole_number(value: Any, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise DeclarationError(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise DeclarationError(f"{what} must be True or False, not {value!r}")
    return value


def several(value: Any) -> tuple[Any, ...]:
    """Read None as nothing and a lone item as one item, so that `grads="x"` is not a list of letters."""
    if value is None:
        return ()
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=str))
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def unknown(what: str, name: Any, known: Iterable[str]) -> str:
    """The message for a name that is not one of the known ones."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(names[:12]) or 'none'}"
    return f"unknown {what} {name!r} ({hint})"


def one_of(name: Any, known: Collection[str], what: str) -> str:
    if not isinstance(name, str) or name not in known:
        raise DeclarationError(unknown(what, name, known))
    return name


def mapping_of(value: Any, kinds: type | tuple[type, ...], what: str, example: str) -> dict[Any, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(item, kinds) for item in value.values()):
        raise DeclarationError(f"{what} must be a dict such as {example}, not {value!r}")
    return dict(value)


@attrs.frozen
class Function:
    """A user's function, called with those of the values on offer that its parameters name."""

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool

    @classmethod
    def of(cls, function: Any, what: str) -> "Function":
        if not callable(function):
            raise DeclarationError(f"{what} must be a function, not {function!r}")
        by_name = f"{what} must take its inputs by name: wrap it in a function with named parameters"
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise DeclarationError(by_name) from None
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise DeclarationError(by_name)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return cls(
            function,
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def needs_only(self, offered: Collection[str], what: str) -> "Function":
        for name in self.required:
            if name not in offered:
                raise DeclarationError(f"{what} has an {unknown('parameter', name, offered)}")
        return self

    def takes(self, name: str) -> bool:
        return self.takes_all or name in self.parameters

    def name_as(self, role: str) -> str:
        """As a "check" or a "relation". A callable with no name goes by its role."""
        return getattr(self.function, "__name__", role)

    def select(self, inputs: Mapping[str, Any], /, **extras: Any) -> dict[str, Any]:
        """`**kwargs` receives the inputs; an extra goes only to a parameter that names it."""
        chosen = {name: value for name, value in extras.items() if name in self.parameters}
        return chosen | {name: value for name, value in inputs.items() if self.takes(name)}

    def __call__(self, inputs: Mapping[str, Any], /, **extras: Any) -> Any:
        return self.function(**self.select(inputs, **extras))
