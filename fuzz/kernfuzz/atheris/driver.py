"""The main process's side of Atheris for one target: when it runs, and the inputs that it keeps.

It runs in stints, each in a process of its own. Stints are measured in cases, so that a seed repeats them.
"""

import contextlib
import json
import random
import threading
from collections.abc import Callable
from pathlib import Path

from kernfuzz.atheris import scout, session
from kernfuzz.corpus.store import folder_name
from kernfuzz.data.recipe import Call, Case
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.sampler import Role, Step
from kernfuzz.options import DEFAULT_CASES
from kernfuzz.state.folder import StateFolder
from kernfuzz.workers.worker import Worker

FORMAT = 1
# Every new process runs them all again, to learn what they cover. The oldest go first.
MAX_INPUTS = 256
# Alone, the first stints are short, so that slow targets can share a short run.
FIRST_STINT, LONGEST_STINT = 64, 2048
# Beside the sampler, a stint comes after this many cases, doubled while none reaches new coverage. A run of
# the default length ends before the first, and so never pays for the new processes.
MIXED_STINT, SHORTEST_PAUSE, LONGEST_PAUSE = 500, DEFAULT_CASES, 32 * DEFAULT_CASES


class AtherisFailed(HarnessError):
    """It is installed, but does not work here."""


class AtherisDriver:
    def __init__(
        self, profile: Profile, seed: int, folder: StateFolder | None, *, alone: bool, recall: bool
    ) -> None:
        """`alone` is without the sampler. With `recall` it starts from the inputs of earlier runs."""
        self.alone = alone
        self._profile, self._folder = profile, folder
        self._file = Path("atheris", f"{folder_name(profile.name)}.json")
        self._random = random.Random(f"{seed} {profile.name} atheris")
        self._inputs = dict.fromkeys(self._stored()[-MAX_INPUTS:] if recall else ())
        self._untried = set(self._inputs)  # each counts as a case once in a run
        self._dropped: set[str] = set()
        self._due = self._pause = SHORTEST_PAUSE
        self._length = FIRST_STINT
        self._has_leads = alone or bool(self._inputs)
        self._changed = False
        self._lock = threading.Lock()

    def claim(self, cases: int) -> int:
        """The length of the stint that is due now that the target has had `cases`, or 0."""
        with self._lock:
            if self.alone:
                length, self._length = self._length, min(2 * self._length, LONGEST_STINT)
                return length
            if cases < self._due:
                return 0
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            self._due = cases + MIXED_STINT + self._pause
            return MIXED_STINT

    def has_leads(self, worker: Worker, sample: Callable[[], None]) -> bool:
        """Whether a stint is worth its two new processes, by the code that the calls of `sample` reach."""
        if not self._has_leads:
            worker.request(scout.begin, self._profile.name)
            sample()
            self._has_leads |= worker.request(scout.end)
        return self._has_leads

    def stint(self, worker: Worker, length: int, passes: Callable[[Step], bool | None]) -> None:
        """`passes` runs a step, or ends the stint by giving None."""
        worker.restart()
        try:
            self._stint(worker, length, passes)
        finally:
            worker.restart()

    def _stint(self, worker: Worker, length: int, passes: Callable[[Step], bool | None]) -> None:
        passed: bool | None = True
        while length and passed is not None:
            try:
                proposal = self._propose(worker, passed)
            except HarnessError as error:
                raise AtherisFailed(f"Atheris failed: {error}") from error
            with self._lock:
                again = proposal.again or not (proposal.stored is None or proposal.stored in self._untried)
                self._untried.discard(proposal.stored or "")
            passed = passes(
                Step(Call(self._profile.name, Case(proposal.recipe)), Role.REPEAT if again else Role.CASE)
            )
            length -= not (again or proposal.stored)
            if proposal.stored and passed is False:  # one that crashes would end every later session
                with self._lock:
                    self._inputs.pop(proposal.stored, None)
                    self._dropped.add(proposal.stored)
                    self._changed = True

    def _propose(self, worker: Worker, passed: bool) -> session.Proposal:
        try:
            proposal = worker.request(session.propose, passed)
        except HarnessError:  # a kernel that damages the heap may bring the process down here
            worker.restart()
            proposal = None
        if proposal is None:
            with self._lock:
                seed, inputs = self._random.getrandbits(64), list(self._inputs)
            proposal = worker.request(session.begin, self._profile.name, self._profile.space, seed, inputs)
        with self._lock:
            if proposal.kept is not None and proposal.kept not in self._inputs:
                self._inputs = dict.fromkeys([*self._inputs, proposal.kept][-MAX_INPUTS:])
                self._due -= self._pause - SHORTEST_PAUSE
                self._pause, self._changed = SHORTEST_PAUSE, True
        return proposal

    def _stored(self) -> list[str]:
        """They only save time, so what cannot be read is done without."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            if self._folder is not None:
                document = json.loads((self._folder.root / self._file).read_bytes())
                if document["format"] == FORMAT:
                    return [json.dumps(recipe, separators=(",", ":")) for recipe in document["inputs"]]
        return []

    def save(self) -> None:
        """Raises OSError. What another run has stored meanwhile stays."""
        with self._lock:
            if self._changed and self._folder is not None:
                others = [text for text in self._stored() if text not in self._inputs.keys() | self._dropped]
                inputs = [json.loads(text) for text in [*others, *self._inputs][-MAX_INPUTS:]]
                document = json.dumps({"format": FORMAT, "inputs": inputs}, separators=(",", ":"))
                self._folder.write(self._file, document.encode())
                self._changed = False
