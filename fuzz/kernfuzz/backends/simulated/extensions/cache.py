"""Built files, kept by the content that they were made from.

An entry counts only once its record is there, and that is renamed into place last. The lock is an flock,
which ends with its holder. So a build may be killed at any moment, and two workers build an entry once.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from torch.utils import cpp_extension

from kernfuzz.backends.simulated.extensions import toolchain

_RECORD = "record.json"
# It fills a folder, and gives the files that it read and the key does not cover.
Builder = Callable[[Path], Iterable[str] | None]


def root() -> Path:
    folder = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    return Path(folder, "kernfuzz").absolute()


def _digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def _current(entry: Path) -> Path | None:
    try:
        record = json.loads((entry / _RECORD).read_text())
    except (OSError, ValueError):
        return None
    folder = entry / record["folder"]
    whole = all((folder / name).exists() for name in record["files"])
    return folder if whole and all(_digest(path) == was for path, was in record["read"].items()) else None


def folder_of(kind: str, key: object, build: Builder) -> Path:
    """Each build has a folder of a new name, so that name may stand for its content in another key."""
    digest = hashlib.sha256(repr((toolchain.found().identity, key)).encode()).hexdigest()
    entry = root() / f"{kind}-{digest[:24]}"
    if folder := _current(entry):
        return folder
    entry.mkdir(parents=True, exist_ok=True)
    with open(entry / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder := _current(entry):
            return folder
        for stale in entry.glob("build-*"):
            shutil.rmtree(stale, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix="build-", dir=entry))
        read = {path: _digest(path) for path in build(folder) or ()}
        record = {"folder": folder.name, "files": os.listdir(folder), "read": read}
        (folder / _RECORD).write_text(json.dumps(record))
        (folder / _RECORD).replace(entry / _RECORD)
        return folder
