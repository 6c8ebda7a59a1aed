"""Cutting the text of a PTX module into its functions, statements and variables."""

import re
from typing import NamedTuple

import attrs

from kernfuzz.simulator.report import NotModelled

_UNREAD = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/|\.section\s+\.\w+\s*\{[^}]*\}', re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<note>\.(?:loc|file|version|target|address_size)\b[^\n]*)
      | (?P<brace>[{}])
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*)
      | (?P<plain>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"((?:\s*\.[\w:]+(?:\s+\d+|\([^)]*\))?)+)\s*([\w$%]+)\s*((?:\[\d*\]\s*)*)(?:=(.*))?", re.DOTALL
)
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(\d+)(x2)?\b")


class Statement(NamedTuple):
    kind: str  # a group of `_STATEMENT`
    text: str


@attrs.frozen(eq=False)
class Variable:
    name: str
    space: str  # global, const, shared, local or param
    itemsize: int
    size: int | None  # in bytes; None where the launch decides
    alignment: int
    initial: str = ""


@attrs.frozen
class Function:
    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: str
    body: list[Statement] = attrs.field(factory=list)


@attrs.frozen
class Text:
    functions: dict[str, Function]
    variables: dict[str, Variable]
    files: dict[int, str]


def variable_of(declaration: str) -> Variable:
    match = _VARIABLE.fullmatch(declaration.strip())
    if match is None or (type := _TYPE.search(match[1])) is None:
        raise NotModelled(f"the simulator cannot read the declaration `{declaration.strip()[:80]}`")
    words, name, lengths, initial = match.groups("")
    space = next(
        word for word in re.findall(r"\.(\w+)", words) if word not in ("extern", "visible", "weak", "common")
    )
    itemsize = size = int(type[1]) // 8 * (2 if type[2] else 1)
    for length in (*re.findall(r"\.v(\d)", words), *re.findall(r"\d+", lengths)):
        size *= int(length)
    if "[]" in lengths and initial:
        size *= initial.count(",") + 1
    # After `.ptr`, an alignment is that of what the pointer points to.
    alignment = re.search(r"\.align\s+(\d+)", words.partition(".ptr")[0])
    open_ended = "[]" in lengths and not initial
    return Variable(
        name,
        space,
        itemsize,
        None if open_ended else size,
        int(alignment[1]) if alignment else itemsize,
        initial,
    )


def _function(header: str) -> Function:
    match = _HEADER.search(header)
    assert match is not None
    results, name, parameters, directives = match.groups("")
    lists = (
        tuple(variable_of(each) for each in text.split(",") if each.strip()) for text in (results, parameters)
    )
    return Function(name, next(lists), next(lists), directives)


def read(ptx: str) -> Text:
    text, depth, function = Text({}, {}, {}), 0, None
    for match in _STATEMENT.finditer(_UNREAD.sub(lambda match: match[1] or "", ptx)):
        kind = str(match.lastgroup)
        content = match[kind].strip()
        if kind == "header":
            function = _function(content)
        elif function and (depth or content == "{"):
            text.functions[function.name] = function
            function.body.append(Statement(kind, content))
            depth += {"{": 1, "}": -1}.get(content, 0)
        elif file := _FILE.match(content):
            text.files[int(file[1])] = file[2]
        elif kind == "plain" and _TYPE.search(content):  # a texture has no such type, and is refused in use
            variable = variable_of(content)
            text.variables[variable.name] = variable
    return text
