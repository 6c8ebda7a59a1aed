"""Reading MLIR's generic form, in which every op is printed alike, one to a line.

Triton's Python bindings walk a module too, but give neither float constants nor the targets of branches.
"""

import collections
import functools
import re
import urllib.parse
from typing import Any

from kernfuzz.simulator.report import Line
from kernfuzz.simulator.ttir.ir import BasicBlock, Op, Type, Value

_STRING = re.compile(r'"([^"]*)"')  # a quote inside one is escaped as \22
_NAME = r"%[\w.$-]+"
_HEAD = re.compile(r'(?:(.*?) = )?"(\d+)"\(([^)]*)\)(?:\[([^\]]*)\])?(?: <\{(.*?)\}>)?(.*)')
_TAIL = re.compile(r".*\) -> (.*?)(?: loc\((.*)\))?$")
_PARAMETER = re.compile(rf"({_NAME}): (.*?)(?= loc\(|, %|\):)")
_TYPE = re.compile(r"tensor<((?:\d+x)*)(.*)>")
_PLACE = re.compile(r'(#loc\d*)|"(\d+)":(\d+)')
_MARK = re.compile(r"->|[,<>()\[\]{}]")
_NUMBER = re.compile(r"(-?\d+) : i\d+")
_UNDEFINED = Type((), "")  # of a value that is used before its definition is read


@functools.lru_cache(maxsize=4096)  # a kernel's specialisations repeat most of its text
def _split(text: str) -> tuple[str, ...]:
    """At the commas that are inside no brackets."""
    parts, depth, start = [], 0, 0
    for match in _MARK.finditer(text) if "," in text else ():
        mark = match.group()
        depth += (mark in "<([{") - (mark in ">)]}")
        if mark == "," and not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return (*parts, text[start:].strip()) if text else ()


@functools.lru_cache(maxsize=1024)
def _type(text: str) -> Type:
    tensor = _TYPE.fullmatch(text)
    return Type(tuple(map(int, tensor[1].split("x")[:-1])), tensor[2]) if tensor else Type((), text)


def _unescaped(text: str) -> str:
    return urllib.parse.unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))


class _Parser:
    def __init__(self, text: str, library: str) -> None:
        self._strings: list[str] = []
        lines = [line.strip() for line in _STRING.sub(self._set_aside, text).split("\n")]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        self._lines = (line for line in lines if line and not line.startswith("#"))
        self._library = library
        self._places: dict[str, tuple[Line, ...]] = {}
        self._values: collections.ChainMap[str, Value] = collections.ChainMap()

    def _set_aside(self, match: re.Match[str]) -> str:
        """A string becomes its number, so that nothing in it is taken for syntax."""
        self._strings.append(match[1])
        return f'"{len(self._strings) - 1}"'

    def _located(self, text: str) -> tuple[Line, ...]:
        if text not in self._places:
            lines: list[Line] = []
            for alias, file, number in _PLACE.findall(text):
                if alias:
                    lines += self._located(self._aliases[alias])
                elif not (path := _unescaped(self._strings[int(file)])).startswith(self._library):
                    lines.append(Line(path, int(number)))
            self._places[text] = tuple(lines)
        return self._places[text]

    def _attribute(self, text: str) -> Any:
        if number := _NUMBER.fullmatch(text):
            return int(number[1])
        if text.startswith("array<"):
            return tuple(map(int, re.findall(r"-?\d+", text.partition(":")[2])))
        text = _STRING.sub(lambda match: _unescaped(self._strings[int(match[1])]), text)
        return {"true": True, "false": False, "": True}.get(text, text)

    def _use(self, name: str) -> Value:
        """A block may come before the one that defines what it uses."""
        name = name if "#" in name else f"{name}#0"
        value = self._values.maps[0].get(name) or self._values.setdefault(name, Value(_UNDEFINED))
        value.used = True
        return value

    def _define(self, name: str, type_text: str) -> Value:
        value = self._values.maps[0].setdefault(name, Value(_UNDEFINED))
        value.type = _type(type_text)
        return value

    def op(self, line: str | None = None) -> Op:
        head = _HEAD.fullmatch(line or next(self._lines))
        assert head is not None, line
        results, name, operands, successors, attributes, tail = head.groups("")
        op = Op(self._strings[int(name)], [self._use(each) for each in _split(operands)])
        op.successors = list(_split(successors))
        for key, _, value in (each.partition(" = ") for each in _split(attributes)):
            op.attributes[key] = self._attribute(value)
        while tail.endswith("{"):
            tail = self._region(op)
        ending = _TAIL.fullmatch(tail)
        assert ending is not None, tail
        types = iter(_split(ending[1][1:-1] if ending[1].startswith("(") else ending[1]))
        for result, _, count in (each.partition(":") for each in _split(results)):
            op.results += [self._define(f"{result}#{each}", next(types)) for each in range(int(count or 1))]
        op.located = self._located(ending[2] or "")
        return op

    def _region(self, op: Op) -> str:
        """Gives the line that ends it."""
        blocks: list[BasicBlock] = []
        self._values = self._values.new_child()
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                parameters = [self._define(f"{name}#0", text) for name, text in _PARAMETER.findall(line)]
                blocks.append(BasicBlock(re.split("[(:]", line)[0], parameters))
                continue
            blocks = blocks or [BasicBlock("")]
            blocks[-1].ops.append(self.op(line))
        self._values = self._values.parents
        op.regions.append(blocks)
        return line


def parse(text: str, library: str) -> list[Op]:
    """A module's functions. Files whose path starts with `library` are Triton's own."""
    return _Parser(text, library).op().regions[0][0].ops
