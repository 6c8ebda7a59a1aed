"""NVRTC's results on disk. Triage starts many processes, and each would take a second or more to compile.

Any trouble is only a miss.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from kernfuzz.backends.disk_cache import folder_of, trim

MAX_BYTES = 2**27
_INCLUDE = re.compile(r'#\s*include\s*(?:[<"]([^>"]+))?')
_PARTS = ("ptx", "cubin", "symbol")


def path_of(source: str, folders: Sequence[str], settings: object) -> Path | None:
    """None if the source includes anything but CUDA's headers, since an edit to that would be missed."""
    headers = []
    for name in _INCLUDE.findall(source):
        found = [Path(folder, name) for folder in folders if Path(folder, name).is_file()]
        if not found or ".." in name or os.path.exists(name):
            return None
        headers.append(found[0].stat().st_mtime_ns)
    # The PTX names the working folder.
    key = hashlib.sha256(repr((source, headers, settings, os.getcwd())).encode()).hexdigest()
    return (folder := folder_of("cuda")) and folder / f"{key}.zip"


def read(path: Path) -> list[bytes] | None:
    """The zip format's checksums catch a damaged file."""
    with (
        contextlib.suppress(OSError, KeyError, EOFError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as archive,
    ):
        return [archive.read(name) for name in _PARTS]
    return None


def write(path: Path, parts: Sequence[bytes]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (
            tempfile.NamedTemporaryFile(dir=path.parent, suffix=path.suffix, delete=False) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            for name, part in zip(_PARTS, parts, strict=True):
                archive.writestr(name, part)
        os.replace(file.name, path)
        trim(path, MAX_BYTES)
