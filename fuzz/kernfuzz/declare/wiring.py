"""A call of the user's function by the names of an op's inputs, kept as source.

So the function that runs, the printed declaration and a standalone script cannot differ.
"""

import sys
from collections.abc import Callable
from typing import Any

import attrs

from kernfuzz.declare.arguments import Function
from kernfuzz.errors import PAIR_SOURCE

_CALLEE = "_paired"


@attrs.frozen
class Wiring:
    names: tuple[str, ...]  # the parameters of the function that makes the call
    positional: tuple[str, ...]  # the source of each argument
    keywords: dict[str, str]
    parameters: dict[str, str] = attrs.field(factory=dict)  # of a torch module: the input at each path
    as_real: str = ""  # an expression of `out`, with its complex tensors as pairs of reals
    returned: str = ""  # an expression of that to return in its place
    beside: str = ""  # the input to whose device a torch module's buffers must go

    def call(self, callee: str) -> str:
        callee += f".to({self.beside}.device)" if self.beside else ""
        if not self.parameters:
            return f"{callee}({', '.join([*self.positional, *map('='.join, self.keywords.items())])})"
        parts = [
            callee,
            _dictionary(self.parameters),
            f"({', '.join(self.positional)}{',' * (len(self.positional) == 1)})",
            *([_dictionary(self.keywords)] if self.keywords else []),
        ]
        return f"torch.func.functional_call({', '.join(parts)})"

    def definition(self, name: str, callee: str) -> str:
        *steps, last = filter(None, [self.call(callee), self.as_real, self.returned])
        lines = [f"def {name}({', '.join(self.names)}):", *(f"out = {step}" for step in steps)]
        return "\n    ".join([*lines, f"return {last}"])

    def expression(self, callee: str) -> str:
        call = f"(lambda out: {self.as_real})({self.call(callee)})" if self.as_real else self.call(callee)
        return f"(lambda {', '.join(self.names)}: {call})"

    def around(self, callee: Any, name: str) -> Callable[..., Any]:
        namespace = {_CALLEE: callee, "torch": sys.modules.get("torch"), "__name__": __name__}
        exec(compile(self.definition("call", _CALLEE), PAIR_SOURCE, "exec"), namespace)
        function: Any = namespace["call"]
        function.__name__ = name
        return function


@attrs.frozen
class Paired:
    """What `kf.pair` adds to a target."""

    kernel: Function  # as the user gave it
    wiring: Wiring
    declaration: str
    gaps: tuple[str, ...] = ()  # what the inference left out, each reading on from "not examined: "

    def announcement(self, target: str) -> str:
        advice = "To change it, paste it in place of the call."
        return f"# kf.pair inferred this for {target}. {advice}\n{self.declaration}\n"


def _dictionary(sources: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {source}" for key, source in sources.items()) + "}"
