"""The user's own checks and relations."""

import linecache
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfuzz.checks.call import KernelCall, KernelRaised, Malformed
from kernfuzz.checks.truth import Expectation, in_form
from kernfuzz.data.verdict import Failure
from kernfuzz.declare.arguments import Function
from kernfuzz.errors import HarnessError, describe, user_line
from kernfuzz.generate.expand import widened
from kernfuzz_oracles import Discard

# Calls the kernel again, with these inputs replaced.
Recall = Callable[[dict[str, Any]], KernelCall]


def _result(call: KernelCall) -> Any:
    names = list(call.expectation.outputs)
    return in_form(call.expectation.form, names, {name: widened(call.outputs[name]) for name in names})


def _holds(role: str, function: Function, expectation: Expectation, **first: Any) -> Failure | bool:
    """True if it held, and False if it does not apply to this case."""
    name = getattr(function.function, "__name__", role)
    arguments = {key: widened(value) for key, value in function.select(expectation.inputs).items()}
    try:
        answer = function.function(**first, **arguments)
        if answer is None or np.all(answer):
            return True
        detail = "it returned False"
    except Discard:
        return False
    except AssertionError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        text = " ".join(str(error).split())[:300] or linecache.getline(frame.f_code.co_filename, line).strip()
        detail = f"{text} (at {user_line(error)})"
    except (KernelRaised, Malformed, MemoryError):
        raise
    except Exception as error:
        raise HarnessError(f"the {role} {name!r} raised {describe(error)}") from error
    return Failure("mismatch", f"{role} {name}", f"the {role} {name} fails: {detail}")


def check_properties(call: KernelCall, recall: Recall) -> Failure | bool:
    """The first failure, or else whether anything was asserted."""
    expectation, target = call.expectation, call.expectation.target

    def again(**replaced: Any) -> Any:
        return _result(recall(replaced))

    asserted = False
    for function in (*target.op.checks, *target.checks):
        if isinstance(answer := _holds("check", function, expectation, result=_result(call)), Failure):
            return answer
        asserted |= answer
    for function in (*target.op.relations, *target.relations):
        if isinstance(answer := _holds("relation", function, expectation, call=again), Failure):
            return answer
        asserted |= answer
    return asserted
