"""A declaration as the source that a user would have written."""

import inspect
from collections.abc import Mapping
from typing import Any

import attrs

from kernfuzz.declare.arguments import Function
from kernfuzz.declare.inputs import Choice, Derived
from kernfuzz.declare.sizes import Dim, Expression

WIDTH = 100


def name_in(namespace: Mapping[str, Any], thing: Any) -> str | None:
    """How the user's file would spell it, if that can be told."""
    if inspect.ismethod(thing) and (owner := name_in(namespace, thing.__self__)):
        return f"{owner}.{thing.__name__}"
    name = getattr(thing, "__name__", "")
    for key, value in namespace.items():
        if value is thing:
            return key
    modules = ((key, value) for key, value in namespace.items() if inspect.ismodule(value))
    return next((f"{key}.{name}" for key, module in modules if vars(module).get(name) is thing), None)


def call_source(callee: str, arguments: list[str]) -> str:
    line = f"{callee}({', '.join(arguments)})"
    return (
        line if len(line) <= WIDTH else "\n    ".join([f"{callee}(", *(f"{a}," for a in arguments)]) + "\n)"
    )


@attrs.frozen
class Writer:
    namespace: Mapping[str, Any]  # the user's globals
    dims: Mapping[str, Dim]

    def keywords(self, values: Mapping[str, Any]) -> list[str]:
        return [f"{key}={self.source(value)}" for key, value in values.items()]

    def source(self, value: Any) -> str:
        """What has neither a name nor a literal is `...`, which no declaration takes in silence."""
        if isinstance(value, Dim):
            return value.name.upper() if self.dims.get(value.name) == value else f"kf.{value!r}"
        if isinstance(value, Expression):
            sides = [(side, self.source(side)) for side in (value.left, value.right)]
            return f" {value.symbol} ".join(f"({s})" if isinstance(v, Expression) else s for v, s in sides)
        if isinstance(value, Choice):
            return f"kf.Choice({', '.join(map(repr, value.values))})"
        if isinstance(value, Derived) and (source := getattr(value.fn.function, "kernfuzz_source", None)):
            return f"kf.Derived({source})"
        if isinstance(value, Function):
            return self.source(value.function)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.source(item)}" for key, item in value.items()) + "}"
        if value is None or isinstance(value, str | int | float) or type(value).__name__ == "dtype":
            return repr(value)
        if name := name_in(self.namespace, value):
            return name
        return self._declared(value) if type(value).__module__.startswith("kernfuzz") else "..."

    def _declared(self, value: Any) -> str:
        arguments: list[str] = []
        for parameter in inspect.signature(type(value)).parameters.values():
            given: Any = getattr(value, parameter.name, ...)
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments += map(self.source, given)
            elif given != parameter.default and given not in ((), {}):
                arguments.append(f"{parameter.name}={self.source(given)}")
        return f"kf.{type(value).__name__}({', '.join(arguments)})"
