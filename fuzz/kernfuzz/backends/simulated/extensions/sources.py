"""The source files of an extension, and where the user finds their lines."""

import ast
import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from kernfuzz.errors import short_path

_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^">\n]+)[">]', re.MULTILINE)
# The compilers know each string of `load_inline` by its argument, so moving it in its file builds nothing.
_STRING = r"(?:c(?:pp|uda)_sources(?:\[\d+\])?)"
_IN_MESSAGE = re.compile(rf"({_STRING})(?::(\d+)|\((\d+)\))")
_PTX_FILE = re.compile(rf'\.file\s+(\d+)\s+"(?:[^"]*/)?({_STRING})"')


@attrs.frozen
class Unit:
    """What one run of a compiler is given."""

    text: str
    suffix: str
    files: Mapping[str, str]  # the user's own that it seems to include, with their texts

    @property
    def whole(self) -> str:
        return "\n".join([self.text, *self.files.values()])


def unit(text: str, suffix: str, folders: Sequence[str]) -> Unit:
    files: dict[str, str] = {}
    unread = [(text, list(map(Path, folders)))]
    while unread:
        including, places = unread.pop()
        for name in _INCLUDE.findall(including):
            path = next((each for place in (*places, Path("/")) if (each := place / name).is_file()), None)
            if path and (key := str(path.resolve())) not in files:
                files[key] = path.read_text(errors="replace")
                unread.append((files[key], [path.parent, *map(Path, folders)]))
    return Unit(text, suffix, files)


def named_strings(argument: str, given: str | Sequence[str] | None) -> dict[str, str]:
    if isinstance(given, str):
        return {argument: given}
    return {f"{argument}[{position}]": text for position, text in enumerate(given or ())}


def joined(strings: Mapping[str, str]) -> str:
    return "".join(f'#line 1 "{name}"\n{text}\n' for name, text in strings.items())


def _spells_out(node: ast.Constant, string: str) -> bool:
    """An escaped line break would put every later line in the wrong place."""
    return node.value == string and node.end_lineno == node.lineno + string.count("\n")


@attrs.frozen
class Origins:
    """For each string that is written out in a caller's file: that file, and the lines before its first."""

    places: Mapping[str, tuple[str, int]]

    @classmethod
    def of(cls, strings: Mapping[str, str]) -> "Origins":
        places: dict[str, tuple[str, int]] = {}
        callers = dict.fromkeys(
            frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())
        )
        for file in callers:
            text = "".join(linecache.getlines(file))
            if not any(string.strip().partition("\n")[0] in text for string in strings.values()):
                continue
            with contextlib.suppress(SyntaxError, ValueError):
                for node in ast.walk(ast.parse(text)):
                    for name, string in strings.items():
                        if isinstance(node, ast.Constant) and _spells_out(node, string):
                            places.setdefault(name, (file, node.lineno - 1))
        return cls(places)

    def in_message(self, message: str) -> str:
        def moved(match: re.Match[str]) -> str:
            file, before = self.places.get(match[1], (match[1], 0))
            return f"{short_path(file)}:{before + int(match[2] or match[3])}"

        return _IN_MESSAGE.sub(moved, message)

    def in_ptx(self, ptx: str) -> str:
        shifts: dict[str, int] = {}

        def renamed(match: re.Match[str]) -> str:
            file, shifts[match[1]] = self.places.get(match[2], (match[2], 0))
            return f'.file {match[1]} "{file}"'

        def moved(match: re.Match[str]) -> str:
            line = int(match[3])  # 0 is no line
            return f"{match[1]} {match[2]} {line and line + shifts.get(match[2], 0)}"

        return re.sub(r"(\.loc|inlined_at)\s+(\d+)\s+(\d+)", moved, _PTX_FILE.sub(renamed, ptx))
