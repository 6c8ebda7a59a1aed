"""The main process's side of Atheris for one target: when it runs, and the inputs that it keeps."""

import contextlib
import json
import random
import threading
from collections.abc import Collection
from pathlib import Path

from kernfuzz.campaign.state import StateFolder
from kernfuzz.checks.verdict import Outcome, Verdict
from kernfuzz.corpus.store import folder_name
from kernfuzz.explore import session
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.recipe import Call
from kernfuzz.workers.worker import Worker

FORMAT = 1
# Every new process runs them all again, to learn what they cover. The oldest go first.
MAX_INPUTS = 256
# A stint starts and ends with a new process, so it is longer than a turn of the sampler.
STINT_SECONDS = 5.0
# Beside the sampler, a stint comes after this much of the target's time, doubled while none finds new coverage.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 20.0, 640.0
# What rewritten bytecode can cause by itself, as it does under a compiler that reads bytecode.
_SUSPECT_KINDS = ("exception", "lowering", "crash", "hang")
# Such a failure must come back in plain code, after this many of the calls before it.
CONFIRMING_HISTORY = 32
MAX_ARTEFACTS = 3


class Explorer:
    def __init__(self, profile: Profile, seed: int, folder: StateFolder | None, *, alone: bool) -> None:
        self.alone = alone  # without the sampler
        self.artefacts = 0  # failures that plain code did not repeat
        self.artefact = ""
        self._profile, self._folder = profile, folder
        self._file = Path("atheris", f"{folder_name(profile.name)}.json")
        self._random = random.Random(f"{seed} {profile.name} atheris")
        self._inputs: dict[str, None] | None = None
        self._due = self._pause = FIRST_PAUSE_SECONDS
        self._grown = False
        self._lock = threading.Lock()

    def claim(self, seconds: float) -> bool:
        """Whether a stint is due, now that the target has had `seconds`."""
        with self._lock:
            if not self.alone and seconds < self._due:
                return False
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            self._due = seconds + STINT_SECONDS + self._pause
            return True

    def _stored(self) -> list[str]:
        """They only save time, so what cannot be read is done without."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if self._folder is not None:
                document = json.loads((self._folder.root / self._file).read_bytes())
                if document["format"] == FORMAT:
                    return [json.dumps(recipe, separators=(",", ":")) for recipe in document["inputs"]]
        return []

    def _kept(self) -> dict[str, None]:
        if self._inputs is None:
            self._inputs = dict.fromkeys(self._stored()[-MAX_INPUTS:])
        return self._inputs

    def propose(self, worker: Worker, passed: bool) -> session.Proposal:
        proposal = worker.request(session.propose, passed)
        if proposal is None:
            with self._lock:
                seed, inputs = self._random.getrandbits(64), list(self._kept())
            proposal = worker.request(session.begin, self._profile.name, self._profile.space, seed, inputs)
        with self._lock:
            if proposal.kept is not None and proposal.kept not in self._kept():
                self._inputs = dict.fromkeys([*self._kept(), proposal.kept][-MAX_INPUTS:])
                self._due -= self._pause - FIRST_PAUSE_SECONDS
                self._pause, self._grown = FIRST_PAUSE_SECONDS, True
        return proposal

    def confirmed(self, worker: Worker, call: Call, verdict: Verdict, symptoms: Collection[str]) -> Verdict:
        """The verdict; or, where instrumentation may be to blame, that of plain code."""
        failure = verdict.failure
        suspect = failure is not None and failure.kind in _SUSPECT_KINDS and failure.symptom not in symptoms
        if not suspect and verdict.outcome is not Outcome.BROKEN:
            return verdict
        history = worker.log[-CONFIRMING_HISTORY - 1 : -1]
        worker.restart()
        if history:
            worker.run(history)
        plain = worker.run([call])[0]
        if plain.outcome is Outcome.PASSED:
            self.artefacts += 1
            self.artefact = (failure.message if failure else verdict.reason).partition("\n")[0]
        return plain

    def save(self) -> None:
        """Raises OSError. What another run has stored meanwhile stays."""
        with self._lock:
            if self._grown and self._folder is not None:
                texts = list(dict.fromkeys([*self._stored(), *self._kept()]))[-MAX_INPUTS:]
                document = {"format": FORMAT, "inputs": [json.loads(text) for text in texts]}
                self._folder.write(self._file, json.dumps(document, separators=(",", ":")).encode())
                self._grown = False
