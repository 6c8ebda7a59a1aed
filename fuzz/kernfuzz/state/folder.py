"""The state folder: a file for each campaign, which one run at a time holds a lock on."""

import contextlib
import fcntl
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import attrs

from kernfuzz.corpus.store import STAGING, STALE_STAGING_SECONDS, Corpus, write_whole
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.state.record import CampaignRecord, decode, encode

# Every run is a campaign. Those that took less than this are deleted, all but the newest few.
BRIEF_SECONDS, KEPT_BRIEF = 60.0, 20


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


@attrs.frozen
class StateFolder:
    root: Path

    def write(self, relative: Path, content: bytes) -> None:
        """Raises OSError."""
        self._make(relative.parent)
        write_whole(self.root / relative, content)

    def _make(self, relative: Path) -> None:
        # A folder that holds other things is not ours to hide from git.
        if not self.root.exists() or not any(self.root.iterdir()):
            self.root.mkdir(parents=True, exist_ok=True)
            write_whole(self.root / ".gitignore", b"*\n")
        (self.root / relative).mkdir(parents=True, exist_ok=True)

    def _file(self, campaign: str, suffix: str = ".json") -> Path:
        return self.root / "campaigns" / f"{campaign}{suffix}"

    def ids(self) -> list[str]:
        """The latest to be written comes first."""
        stamped = []
        with contextlib.suppress(OSError):
            for path in self._file("").parent.glob("*.json"):
                with contextlib.suppress(FileNotFoundError):
                    stamped.append((path.stat().st_mtime_ns, path.stem))
        return [campaign for _, campaign in sorted(stamped, reverse=True)]

    def find(self, prefix: str) -> str:
        ids = self.ids()
        matches = [prefix] if prefix in ids else [each for each in ids if each.startswith(prefix)]
        if len(matches) != 1:
            choices = ", ".join((matches or ids)[:5]) or "none"
            raise HarnessError(
                f"{'several campaigns' if matches else 'no campaign'} in {short_path(self.root)} "
                f"{'have' if matches else 'has'} an id that starts with {prefix!r} (the latest: {choices})"
            )
        return matches[0]

    def load(self, campaign: str) -> CampaignRecord:
        path = self._file(campaign)
        try:
            return attrs.evolve(decode(path.read_bytes()), id=campaign)
        except OSError as error:
            raise HarnessError(f"cannot read {short_path(path)}: {error.strerror}") from error
        except ValueError as error:
            raise HarnessError(f"{short_path(path)} {error}") from None

    def save(self, record: CampaignRecord) -> None:
        self.write(self._file(record.id).relative_to(self.root), encode(record))

    def copies(self, campaign: str) -> Corpus:
        """Of its findings, for a resumed run whose corpus lacks them, as a new checkout's does."""
        return Corpus(self._file(campaign, ".findings"))

    def lock(self, campaign: str) -> IO[bytes] | None:
        """A file to hold open, or None if a live run holds it. Raises OSError."""
        self._make(Path("campaigns"))
        file = self._file(campaign, ".lock").open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError:  # some network file systems have no locks
            pass
        return file

    def is_running(self, campaign: str) -> bool:
        try:
            with self._file(campaign, ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def resumable(self, names: Collection[str]) -> Iterator[CampaignRecord]:
        """Idle campaigns, latest first: those of exactly these targets, then those that share one."""
        overlapping = []
        for campaign in (campaign for campaign in self.ids() if not self.is_running(campaign)):
            try:
                record = self.load(campaign)
            except HarnessError as error:
                if self._file(campaign).exists():  # or another run has just pruned it
                    raise HarnessError(f"{error}; delete it, or name another with --campaign") from None
                continue
            theirs = {target.name for target in record.targets}
            if theirs == set(names):
                yield record
            elif theirs.intersection(names):
                overlapping.append(record)
        yield from overlapping

    def prune(self) -> None:
        for campaign in self.ids()[KEPT_BRIEF:]:
            with contextlib.suppress(HarnessError, OSError):
                if self.load(campaign).seconds < BRIEF_SECONDS and not self.is_running(campaign):
                    self._file(campaign).unlink()
                    shutil.rmtree(self.copies(campaign).root, ignore_errors=True)
                    self._file(campaign, ".lock").unlink()
        for leftover in (path for part in ("campaigns", "atheris") for path in (self.root / part).glob(".*")):
            with contextlib.suppress(OSError):
                stale = time.time() - leftover.stat().st_mtime > STALE_STAGING_SECONDS
                if stale and leftover.name.startswith(STAGING):
                    leftover.unlink()
