"""A corpus on disk: a folder for each finding, under its target's name. Every change is one rename."""

import contextlib
import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import attrs

from kernfuzz.corpus.format import Unreadable, decode, encode_inputs, encode_json
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.errors import HarnessError, short_path

INPUTS, KNOWN = "inputs.safetensors", "known.txt"
# Two branches that find the same case describe it differently. Under different names, both merge in git.
DESCRIPTIONS = "case*.json"
STAGING = ".staging-"
# What a killed run left in staging is deleted once no live run can still be writing it.
STALE_STAGING_SECONDS = 600


def folder_name(target: str) -> str:
    name = quote(target, safe="")
    return "%2E" + name[1:] if name.startswith(".") else name


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(Path(e.path) for e in os.scandir(folder) if e.is_dir() and not e.name.startswith("."))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise HarnessError(f"cannot read the corpus {short_path(folder)}: {error.strerror}") from error


def write_whole(path: Path, content: bytes) -> None:
    """The file gets all of the content, or stays as it was."""
    partial = path.with_name(f"{STAGING}{secrets.token_hex(6)}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@attrs.frozen
class Corpus:
    root: Path

    def folder_of(self, finding: Finding) -> Path:
        return self.root / folder_name(finding.target) / finding.id

    def folders(self, target: str | None = None) -> list[Path]:
        targets = _subfolders(self.root) if target is None else [self.root / folder_name(target)]
        return [folder for parent in targets for folder in _subfolders(parent)]

    @staticmethod
    def target_of(folder: Path) -> str:
        return unquote(folder.parent.name)

    def find(self, prefix: str) -> Path:
        matches = [folder for folder in self.folders() if prefix and folder.name.startswith(prefix)]
        if not matches:
            raise HarnessError(f"no case in {short_path(self.root)} has an id that starts with {prefix!r}")
        if len(matches) > 1:
            raise HarnessError(
                f"{prefix!r} is the start of several ids: {', '.join(m.name for m in matches[:5])}"
            )
        return matches[0]

    def load(self, folder: Path) -> Finding:
        """Of several descriptions, the first by name, with the triggers of all."""
        paths = sorted(folder.glob(DESCRIPTIONS))
        if not paths:
            raise HarnessError(f"{short_path(folder)} has no {DESCRIPTIONS}")
        findings = []
        for path in paths:
            try:
                findings.append(decode(path.read_bytes(), (folder / INPUTS).read_bytes(), _known(folder)))
            except Unreadable as fault:
                raise HarnessError(
                    f"{short_path(folder / INPUTS if fault.inputs else path)} {fault}"
                ) from None
            except OSError as error:
                raise HarnessError(
                    f"cannot read {short_path(error.filename or path)}: {error.strerror}"
                ) from error
        finding = findings[0]
        if (finding.target, finding.id) != (self.target_of(folder), folder.name):
            raise HarnessError(
                f"{short_path(paths[0])} is in the wrong folder: it describes {finding.target}/{finding.id}"
            )
        triggers = [trigger for each in findings for trigger in each.triggers]
        return attrs.evolve(
            finding, triggers=[t for index, t in enumerate(triggers) if t not in triggers[:index]]
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HarnessError(
                f"cannot write to the corpus {short_path(self.root)}: {error.strerror}"
            ) from error

    def require_present(self) -> None:
        if not self.root.is_dir():
            raise HarnessError(
                f"there is no corpus at {short_path(self.root)}: `kernfuzz run` saves its findings there"
            )

    def require_writable(self) -> None:
        """Before a run, so that no finding is lost to it. Creates nothing."""
        with self._writing():
            existing = next(
                path for path in (self.root, *self.root.absolute().parents) if os.path.lexists(path)
            )
            with tempfile.TemporaryFile(dir=existing):
                pass
        for leftover in self.root.glob(f"{STAGING}*"):
            with contextlib.suppress(OSError):
                if time.time() - leftover.stat().st_mtime > STALE_STAGING_SECONDS:
                    shutil.rmtree(leftover)

    def save(self, finding: Finding) -> Path:
        """Add the finding; or, where the same case is already there, replace its description."""
        folder, text = self.folder_of(finding), encode_json(finding)
        with self._writing(), self._staging() as staged:
            write_whole(staged / INPUTS, encode_inputs(finding))
            description = staged / f"case-{hashlib.sha256(text).hexdigest()[:8]}.json"
            write_whole(description, text)
            folder.parent.mkdir(exist_ok=True)
            try:
                staged.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
                (staged / INPUTS).replace(folder / INPUTS)
                description.replace(min(folder.glob(DESCRIPTIONS), default=folder / description.name))
        return folder

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        staged = self.root / f"{STAGING}{secrets.token_hex(6)}"
        staged.mkdir(parents=True)
        try:
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def remove(self, folder: Path) -> None:
        with self._writing(), self._staging() as staged, contextlib.suppress(FileNotFoundError):
            folder.rename(staged / "removed")  # another run that shares the corpus may have been first

    def rename(self, old: str, new: str, source: str | None) -> int:
        """Give a target's cases, and its calls in any history, to another name. Says how many changed."""
        own = {folder: self.load(folder) for folder in self.folders(old)}
        others = {}
        for folder in (folder for folder in self.folders() if folder not in own):
            with contextlib.suppress(HarnessError):  # replay reports it
                finding = self.load(folder)
                if any(call.target == old for call in finding.calls):
                    others[folder] = finding
        for folder, finding in (others | own).items():
            calls = tuple(Call(new, call.case) if call.target == old else call for call in finding.calls)
            finding = attrs.evolve(finding, calls=calls, target=calls[-1].target)
            home = self.save(attrs.evolve(finding, source=source) if source and folder in own else finding)
            if home != folder:
                if finding.known is not None:
                    self.mark_known(home, finding.known)
                self.remove(folder)
        with contextlib.suppress(OSError):
            (self.root / folder_name(old)).rmdir()
        return len(own) + len(others)

    def mark_known(self, folder: Path, reason: str | None) -> None:
        with self._writing():
            if reason is None:
                (folder / KNOWN).unlink(missing_ok=True)
            else:
                write_whole(folder / KNOWN, f"{reason.strip()}\n".encode(errors="replace"))


def _known(folder: Path) -> str | None:
    try:
        content = (folder / KNOWN).read_bytes()
    except FileNotFoundError:
        return None
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    reason = content.decode(encoding, errors="replace")
    if "\ufffd" in reason and encoding != "utf-16":  # as older Windows editors save it
        reason = content.decode("cp1252", errors="replace")
    return reason.strip() or "no reason given"
