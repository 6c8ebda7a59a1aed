"""Settings as users type them, on the command line and in `[tool.kernfuzz]`."""

import difflib
import os
import re
import secrets
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernfuzz.backends import DEVICE_TYPES, SIMULATED
from kernfuzz.declare.arguments import unknown
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.options import DEFAULT_STATE, ENGINES, Options

_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_NUMBER = r"(\d+\.?\d*|\.\d+)"


def _duration(value: Any) -> float:
    text = str(value).lower().replace(" ", "")
    parts = re.findall(rf"{_NUMBER}([a-z]*)", text)
    readable = "".join(map("".join, parts)) == text and all(
        unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts
    )
    if not readable or (seconds := sum(float(number) * _SECONDS[unit] for number, unit in parts)) <= 0:
        raise ValueError(f"must be a positive duration such as 30s, 10m or 1h30m, not {value!r}")
    return seconds


def _size(value: Any) -> int:
    match = re.fullmatch(rf"{_NUMBER} *([kmgt])i?b?", str(value).lower().strip())
    if not match or float(match[1]) <= 0:
        raise ValueError(f"must be a size such as 512M or 8G, not {value!r}")
    return int(float(match[1]) * _BYTES[match[2]])


def _at_least(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if type(value) is not int or value < least:
            raise ValueError(f"must be an integer of at least {least}, not {value!r}")
        return value

    return parse


def _strings(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(
        isinstance(item, str) and item.strip() for item in items
    ):
        raise ValueError(f"must be a string or a list of strings, not {value!r}")
    return tuple(items)


def _devices(value: Any) -> tuple[str, ...]:
    devices = tuple(part.strip().lower() for item in _strings(value) for part in item.split(","))
    for device in devices:
        kind, colon, index = device.partition(":")
        if device != SIMULATED and (kind not in DEVICE_TYPES or (colon and not index.isdecimal())):
            raise ValueError(
                f"names the unknown device {device!r}; known: {', '.join(DEVICE_TYPES)}, "
                f"with an optional :index, and {SIMULATED}"
            )
    return devices


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError(f"must be a path, not {value!r}")
    return Path(value).expanduser()


def _engine(value: Any) -> str:
    if not isinstance(value, str) or value not in ENGINES:
        raise ValueError(f"names an {unknown('engine', value, ENGINES)}")
    return value


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r}")
    return value


def _address(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(\w+://)?[^\s/]+:\d+", value):
        raise ValueError(f"must be a Dask scheduler's address, such as tcp://127.0.0.1:8786, not {value!r}")
    return value


# Each key, the field of Options that it sets, and its parser.
KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "targets": ("specs", _strings),
    "corpus": ("corpus", _path),
    "state": ("state", _path),
    "time": ("seconds", _duration),
    "cases": ("cases", _at_least(1)),
    "seed": ("seed", _at_least(0)),
    "max-findings": ("max_findings", _at_least(1)),
    "timeout": ("timeout", _duration),
    "device": ("devices", _devices),
    "workers": ("workers", _at_least(1)),
    "memory-limit": ("memory_limit", _size),
    "engine": ("engine", _engine),
    "scheduler": ("scheduler", _address),
    "strict": ("strict", _switch),
}


def _parsed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    fields = {}
    for key, value in values.items():
        field, parse = KEYS[key]
        try:
            fields[field] = parse(value)
        except ValueError as error:
            raise HarnessError(f"{prefix}{key} {error}") from None
    return fields


def _beside(root: Path, spec: str) -> str:
    """A path in the file is relative to the file; a module or a pattern stays as it is."""
    source = spec.partition("::")[0]
    is_path = source.endswith(".py") or "/" in source or (root / source).exists()
    return short_path(root / source) + spec[len(source) :] if is_path else spec


def project_settings(start: Path | None = None) -> dict[str, Any]:
    """The fields of Options that the nearest pyproject.toml sets."""
    start = (start or Path.cwd()).absolute()
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        if not path.is_file():
            continue
        try:
            content = path.read_bytes()
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            tools = tomllib.loads(text).get("tool")
        except (OSError, ValueError) as error:
            raise HarnessError(f"cannot read {short_path(path)}: {error}") from None
        table = tools.get("kernfuzz") if isinstance(tools, dict) else None
        if table is None:
            for name in tools if isinstance(tools, dict) else ():
                if difflib.get_close_matches(name.lower(), ["kernfuzz"], cutoff=0.85):
                    raise HarnessError(f"{short_path(path)} has [tool.{name}]: did you mean [tool.kernfuzz]?")
            return {}
        place = f"{short_path(path)}: [tool.kernfuzz]"
        if not isinstance(table, dict):
            raise HarnessError(f"{place} must be a table")
        table = {key.replace("_", "-"): value for key, value in table.items()}
        for key in (key for key in table if key not in KEYS):
            raise HarnessError(f"{place} has an {unknown('key', key, KEYS)}")
        fields = _parsed(table, f"{place} ")
        fields["corpus"] = Path(short_path(path.parent / fields.get("corpus", "corpus")))
        fields["state"] = Path(short_path(path.parent / fields.get("state", DEFAULT_STATE)))
        fields["specs"] = tuple(_beside(path.parent, spec) for spec in fields.get("specs", ()))
        return fields | {"import_path": (str(path.parent),)}
    return {}


def resolve(start: Path | None = None, /, **given: Any) -> Options:
    """Options from the flags that were given (by their keys, None if not), over the project's defaults."""
    flags = _parsed(
        {key.replace("_", "-"): value for key, value in given.items() if value not in (None, [], ())}, "--"
    )
    defaults = project_settings(start)
    if "seconds" in flags or "cases" in flags:  # either flag says how long to run
        flags["length_given"] = True
        defaults = {field: value for field, value in defaults.items() if field not in ("seconds", "cases")}
    fields: dict[str, Any] = {"specs": (), "corpus": Path("corpus"), "state": Path(DEFAULT_STATE)}
    fields |= {"seed": secrets.randbelow(10**6)} | defaults | flags
    fields.setdefault("workers", max(len(fields.get("devices", ())), 1))
    return Options(**fields)
