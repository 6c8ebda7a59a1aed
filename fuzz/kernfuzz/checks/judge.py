"""Calling a kernel and putting the call through the checks, with what they need of earlier calls."""

import collections
import copy

from kernfuzz.checks.baseline import bias_of, is_plain
from kernfuzz.checks.call import KernelCall, Work
from kernfuzz.checks.caller import Caller
from kernfuzz.checks.checklist import CHECKS
from kernfuzz.checks.expectations import require_one_answer
from kernfuzz.checks.extent import Extent, matched
from kernfuzz.checks.latent import Latents
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.truth import Expectation
from kernfuzz.checks.values import damage_of, digest_of
from kernfuzz.data.recipe import Case
from kernfuzz.data.verdict import GRADIENTS, VALUES, Failure, Kind, Outcome, Verdict, failed
from kernfuzz.declare.target import Target
from kernfuzz.generate.long_sums import is_long_sum

# What a pass is worth is reported as averages, and takes a budget that most results do not need. After this
# many of a target's cases in one process, one in so many is measured. An experiment's pass is never reported.
SAMPLED_CASES, SAMPLE_STRIDE = 100, 128


def _has_breached(call: KernelCall) -> bool:
    """What went through a guard band may have damaged anything in the process."""
    return any(buffer.breached() for buffer in call.buffers.values())


class Judge:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.latest: KernelCall | None = None
        self._passed: tuple[KernelCall, Verdict] | None = None
        self._compared: collections.Counter[Target] = collections.Counter()
        self._covered: dict[Target, set[str]] = collections.defaultdict(set)
        self._extents: dict[tuple[Target, str], Extent] = collections.defaultdict(Extent)
        self._latents = Latents()

    def forget(self) -> None:
        self.latest = self._passed = None

    def verdict(self, expectation: Expectation, case: Case, detail: bool, meanwhile: Work | None) -> Verdict:
        """Raises what the call raises. `detail` is for experiments on a failure that is already known."""
        if self._passed and self._passed[0].expectation is not expectation:
            self._passed = None
        target, (call, before) = expectation.target, self._call(expectation, case, meanwhile)
        if case.raises:
            return failed(Failure(Kind.MISMATCH, "no exception", f"the kernel did not raise {case.raises}"))
        self.latest, passed = call, self._passed[0] if self._passed else None
        verdict = self._checked(
            Trial(self._caller, case, call, before, passed, self._covered[target]), detail
        )
        if not detail and (verdict.shows(VALUES) or verdict.shows(GRADIENTS)):
            require_one_answer(self._caller, expectation, case)
        if target.relations or target.op.relations or target.baseline:
            call.hold()  # their calls are not the next one's doing
        if case.recipe.overlooked:
            verdict.spoiled |= _has_breached(call)
        verdict.seconds = call.seconds
        if is_long_sum(case.recipe):
            verdict.effort = expectation.effort
        if any(got.dtype.kind in "biu" for got in call.outputs.values()):
            verdict.has_flags = True
        return verdict

    def _call(
        self, expectation: Expectation, case: Case, meanwhile: Work | None
    ) -> tuple[KernelCall, KernelCall | None]:
        """The call, and the one before if its results should have outlived this one."""
        before, self.latest = self.latest, None
        # A result in shared memory is its own kernel's fault, and not that of the next target.
        if before and before.expectation.target is not expectation.target:
            before = None
        reused = before if case.recipe.reuse else None
        call = self._caller.placed(expectation, case, reused)
        if reused:  # a result may be a view of a buffer that has just been refilled, or that the call writes
            reused.hold()
        if not call.backend.writable or (reused and call.writable):
            before = None
        call.run(expectation.target.kernel, meanwhile=meanwhile)
        return call, before

    def _has_passed(self, trial: Trial, detail: bool) -> bool:
        """Whether these very values have been through the checks."""
        if self._passed is None or (detail and not self._passed[1].damage):
            return False
        target = trial.call.expectation.target
        # A check may read the elements that the budget leaves unspecified.
        return (trial.is_repeat or not (target.checks or target.op.checks)) and not trial.changed

    def _checked(self, trial: Trial, detail: bool) -> Verdict:
        failure = None
        for check in CHECKS:
            if not (check.of_values and self._has_passed(trial, detail)) and (failure := check.run(trial)):
                break
        if trial.is_compared:
            verdict = self._measured(trial, failure, detail)
            if not failure and not trial.is_repeat:
                self._passed = (trial.call, copy.copy(verdict))
        elif failure:
            return failed(failure, spoiled=_has_breached(trial.call))
        else:
            assert self._passed is not None
            self._passed = (trial.call, self._passed[1])
            verdict = copy.copy(self._passed[1])
            verdict.bias = None
        verdict.digest = digest_of(trial.call) if detail else ""
        return verdict

    def _measured(self, trial: Trial, failure: Failure | None, detail: bool) -> Verdict:
        call, plain = trial.call, is_plain(trial.case)
        target, expected = call.expectation.target, call.expectation.everything
        self._compared[target] += 1
        count = self._compared[target]
        sampled = not detail and (trial.case.pinned or count <= SAMPLED_CASES or count % SAMPLE_STRIDE == 0)
        if trial.is_close and not (sampled or failure):
            return Verdict(
                Outcome.PASSED,
                judged={name: matched(out, plain=plain) for name, out in expected.items()},
                asserted=trial.asserted,
                covered=tuple(trial.covered),
                close=True,
                sampled=False,
                varied=trial.varied,
                damage=damage_of(call, {}) if detail else "",
            )
        comparisons, telling = trial.comparisons, sampled and plain and not failure
        slacks = {
            name: each.slack for name, each in comparisons.items() if sampled and each.slack is not None
        }
        return Verdict(
            Outcome.FAILED if failure else Outcome.PASSED,
            failure=failure,
            judged={
                name: self._extents[target, name].measure(each, expected[name], plain=plain)
                for name, each in comparisons.items()
            },
            undecided_at=call.expectation.undecided_at,
            asserted=trial.asserted,
            covered=tuple(trial.covered),
            ratio=max(comparison.ratio for comparison in comparisons.values()),
            close=trial.is_close,
            sampled=sampled,
            allowances=frozenset(name for each in comparisons.values() for name in each.allowances),
            slack=max(slacks.values(), default=None),
            loosest=max(slacks, key=slacks.__getitem__, default="") if len(comparisons) > 1 else "",
            latent=self._latents.of(call.expectation) if telling else (),
            bias=bias_of(call) if telling else None,
            varied=trial.varied,
            damage=damage_of(call, comparisons) if detail else "",
            winners=next((c.winners for c in comparisons.values() if detail and c.winners), {}),
        )
