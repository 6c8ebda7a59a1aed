"""Where results that are slow to make are kept between processes."""

import os
from pathlib import Path

VARIABLE = "KERNFUZZ_CACHE"  # a folder, or "off"


def folder_of(kind: str) -> Path | None:
    chosen = os.environ.get(VARIABLE)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return None if chosen == "off" else Path(chosen or os.path.join(base, "kernfuzz"), kind)


def trim(newest: Path, most_bytes: int) -> None:
    """Deletes the oldest of the files like this one."""
    total = 0
    for entry in sorted(newest.parent.glob(f"*{newest.suffix}"), key=os.path.getmtime, reverse=True):
        total += entry.stat().st_size
        if total > most_bytes:
            entry.unlink()
