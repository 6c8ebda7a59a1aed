"""Every check of a call. The first that fails gives the verdict, so causes come before their effects."""

from collections.abc import Callable

import attrs

from kernfuzz.checks.baseline import check_baseline
from kernfuzz.checks.memory import check_buffers, check_earlier_results
from kernfuzz.checks.properties import check_properties
from kernfuzz.checks.trial import Trial
from kernfuzz.checks.values import check_determinism, check_form, check_values
from kernfuzz.data.verdict import Failure


@attrs.frozen
class Check:
    run: Callable[[Trial], Failure | None]
    # It would pass the same inputs and results again, and so is left out for those.
    of_values: bool = False


CHECKS = [
    Check(check_buffers),
    Check(check_form),
    Check(check_values, of_values=True),
    Check(check_determinism, of_values=True),
    Check(check_earlier_results),  # before the checks that call the kernel again
    Check(check_baseline, of_values=True),
    Check(check_properties, of_values=True),
]
