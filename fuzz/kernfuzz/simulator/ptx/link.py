"""From a kernel's statements to one list of ops and labels: scopes are resolved, and calls are inlined."""

import re
from collections.abc import Callable, Iterator

import attrs

from kernfuzz.simulator.ptx.ir import (
    PRED,
    TYPES,
    Address,
    Label,
    Negated,
    Number,
    Op,
    Operand,
    Register,
    Scalar,
    Special,
    flat,
)
from kernfuzz.simulator.ptx.text import Function, Text, Variable, variable_of
from kernfuzz.simulator.report import Line

_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\s*(\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+)\s*,?")
_OFFSET = re.compile(r"(-?[^+-]+)(?:\+?(-?\w+))?")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")
_TAKES_CARRY = ("addc", "subc", "madc")

# What cooperative groups use of the reserved shared memory: 32 bytes of barriers, and 8 for each warp.
RESERVED = Variable("scratch of cooperative groups", "shared", 4, 288, 16)
_BUILT_IN = {"%reserved_smem_offset_1": RESERVED}

Named = Register | Variable | Label


@attrs.define
class _Scope:
    names: dict[str, Named]
    families: dict[str, Register] = attrs.field(factory=dict)  # `%r<9>` declares %r0 to %r8

    def find(self, name: str) -> Named | None:
        like = self.families.get(name.rstrip("0123456789")) if name[-1:].isdecimal() else None
        if like and name not in self.names:
            self.names[name] = Register(like.held)
        return self.names.get(name)


def _labels(function: Function) -> Iterator[dict[str, Named]]:
    """Of each scope, in the order in which they open. A jump may come before its label."""
    scopes: list[dict[str, Named]] = []
    opened: list[dict[str, Named]] = []
    for kind, text in function.body:
        if kind == "label":
            opened[-1][text] = Label()
        elif text == "{":
            scopes.append({})
            opened.append(scopes[-1])
        elif text == "}":
            opened.pop()
    return iter(scopes)


class _Linker:
    def __init__(self, text: Text, is_library: Callable[[str], bool], given: dict[str, Named]) -> None:
        self._given = given
        self.code: list[Op | Label] = []
        self._text, self._carry = text, Register(PRED.held)
        self._files = {number: file for number, file in text.files.items() if not is_library(file)}
        self._inlined: dict[tuple[str, ...], Line | None] = {}
        self._line = Line(next(iter(self._files.values()), "PTX"), 0)
        self._scopes: list[_Scope] = []
        self._calling: list[str] = []

    def function(self, function: Function, actual: list[Variable]) -> None:
        formal = [each.name for each in (*function.results, *function.parameters)]
        outer, labels, end = self._scopes, _labels(function), Label()
        self._scopes = [_Scope(self._given | dict(zip(formal, actual, strict=True)))]
        self._calling.append(function.name)
        for kind, text in function.body:
            if kind == "note":
                self._locate(text)
            elif kind == "label":
                self.code.append(self._label(text))
            elif text == "{":
                self._scopes.append(_Scope(next(labels)))
            elif text == "}":
                self._scopes.pop()
            elif text.startswith("."):
                self._declare(text)
            elif text:
                self._instruction(text, end)
        self.code.append(end)
        self._calling.pop()
        self._scopes = outer

    def _locate(self, note: str) -> None:
        """An op in a library's header counts as the line that called it."""
        own, *caller = _PLACE.findall(note) or [("0", "0", "0")]
        file, number = self._files.get(int(own[0])), int(own[1])
        line = Line(file, number) if file and number else self._inlined.get(caller[0]) if caller else None
        if caller and line is None and (file := self._files.get(int(caller[0][0]))) and int(caller[0][1]):
            line = Line(file, int(caller[0][1]))
        self._inlined[own] = line
        self._line = line or self._line

    def _declare(self, text: str) -> None:
        scope = self._scopes[-1]
        if (match := _REGISTERS.match(text)) and match[1] in TYPES:
            for name in match[2].split(","):
                name, counted, _ = name.strip().partition("<")
                register = Register(TYPES[match[1]].held)
                (scope.families if counted else scope.names).update({name: register})
        elif text.startswith(".branchtargets") and isinstance(table := self.code.pop(), Label):
            table.targets = [self._label(name) for name in text.split(None, 1)[1].split(",")]
        elif text.startswith((".shared", ".local", ".param")):
            variable = variable_of(text)
            # The parameters of a call are each thread's own.
            scope.names[variable.name] = attrs.evolve(
                variable, space=variable.space.replace("param", "local")
            )

    def _label(self, name: str) -> Label:
        label = self._scalar(name)
        assert isinstance(label, Label)
        return label

    def _scalar(self, text: str) -> Scalar:
        text = text.strip()
        if text[0] == "[":
            match = _OFFSET.fullmatch("".join(text[1:-1].split()))
            base = self._scalar(match[1]) if match else None
            if not (match and isinstance(base, Register | Variable | Number)):
                return Special(text)
            return Address(base, int(Number(match[2] or "0")))
        if text[0] in "-0123456789":
            return Number(text)
        for scope in reversed(self._scopes):
            if found := scope.find(text.lstrip("!")):
                return Negated(found) if text[0] == "!" and isinstance(found, Register) else found
        return None if text == "_" else self._text.variables.get(text) or _BUILT_IN.get(text) or Special(text)

    def _operand(self, text: str) -> Operand:
        if text[0] in "{(" or "|" in text:
            return [self._scalar(each) for each in re.split("[,|]", text.strip("{}() \t\n")) if each.strip()]
        return self._scalar(text)

    def _instruction(self, text: str, end: Label) -> None:
        match = _INSTRUCTION.match(text)
        assert match is not None
        condition, opcode, rest = match.groups("")
        guard = self._scalar(condition) if condition else None
        assert guard is None or isinstance(guard, Register | Negated)
        op = Op(opcode, [*map(self._operand, _OPERAND.findall(rest))], self._line, guard)
        if op.name in _TAKES_CARRY:
            op.operands.append(self._carry)
        if "cc" in op.words:
            op.operands[0] = [*op.results, self._carry]
        if op.name == "ret":
            op = Op("bra", [end], op.line, guard)
        if op.name == "call":
            self._call(op)
        else:
            self.code.append(op)

    def _call(self, op: Op) -> None:
        """What cannot be inlined becomes an op that is named after the function."""
        callee = next(each for each in op.operands if not isinstance(each, list))
        actual = [each for each in flat(op.operands) if isinstance(each, Variable)]
        name = callee.name if isinstance(callee, Special) else "through a pointer"
        if name not in self._text.functions or name in self._calling:
            name = "to itself" if name in self._calling else name
            self.code.append(
                Op(f"call {name}", [Address(each, 0) for each in actual], op.line, guard=op.guard)
            )
            return
        after = Label()
        if guard := op.guard:
            opposite = guard.register if isinstance(guard, Negated) else Negated(guard)
            self.code.append(Op("bra", [after], op.line, guard=opposite))
        self.function(self._text.functions[name], actual)
        self.code.append(after)
        self._line = op.line


def linked(
    text: Text, kernel: Function, is_library: Callable[[str], bool], given: dict[str, Named] | None = None
) -> list[Op | Label]:
    """`given` are names that the text uses and does not declare."""
    linker = _Linker(text, is_library, given or {})
    linker.function(kernel, list(kernel.parameters))
    return linker.code
