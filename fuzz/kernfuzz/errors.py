"""Faults of the harness: everything that ends in exit code 2 and is never blamed on a kernel."""

import re
import traceback
from pathlib import Path
from typing import Any

import kernfuzz_oracles

_OURS = tuple(f"{Path(file).parent}/" for file in (__file__, kernfuzz_oracles.__file__))
_TRUTHS = str(Path(kernfuzz_oracles.__file__).parent / "truths")
PAIR_SOURCE = "<kf.pair>"  # the file name of the calls that `kf.pair` writes
# Compilers raise pages of text; the start says what is wrong.
MAX_MESSAGE, MAX_FRAMES = 600, 6


class HarnessError(Exception):
    """Bad usage, or a broken declaration, truth or corpus. The message is written for the user."""


class TruthAtFault(HarnessError):
    """What looked like a kernel's failure is the truth's, so nothing is saved."""


def short_path(path: str | Path) -> str:
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except ValueError:
        return str(path)


def _is_tritons(error: Any) -> bool:
    """Whether it is an error of Triton's compiler, at a line of a kernel's source."""
    return type(error).__module__ == "triton.compiler.errors" and error.src and hasattr(error.node, "lineno")


def _kernel_line(error: Any) -> str:
    """Triton counts from the `def`, and names no file. The kernel is `self` in the launch's frames."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        kernel: Any = frame.f_locals.get("self")
        if type(kernel).__name__ == "JITFunction" and kernel.src == error.src:
            decorators = len(kernel.raw_src) - len(error.src.splitlines())
            line = kernel.starting_line_number + decorators + error.node.lineno - 1
            return f"{short_path(kernel.fn.__code__.co_filename)}:{line}"
    return ""


def user_line(error: BaseException) -> str:
    """`file:line` of the innermost frame that the user wrote, or else of any that is not ours."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{short_path(error.filename)}:{error.lineno}"
    if _is_tritons(error) and (place := _kernel_line(error)):
        return place
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    foreign = [
        (file, line)
        for file, line in frames
        if file.startswith(_TRUTHS)
        or not (file.startswith(_OURS) or file.startswith("<") or "/lib/python" in file)
    ]
    libraries = [(file, line) for file, line in frames if "-packages/" in file and not file.startswith(_OURS)]
    for file, line in (foreign or libraries[:1])[-1:]:
        return f"{short_path(file)}:{line}"
    return ""


def foreign_frames(error: BaseException) -> str:
    """The end of an exception's traceback, without our own frames."""
    ours = (*_OURS, PAIR_SOURCE)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    return "\n".join(
        f"{short_path(f.filename)}:{f.lineno} in {f.name}: {f.line}" for f in frames[-MAX_FRAMES:]
    )


class OutOfRange(IndexError):
    """A jax reference, which raises nothing itself, was given an index that it clamps or drops."""


def rejected(error: BaseException) -> kernfuzz_oracles.Discard:
    """For an input on which a reference raised. Its message would differ in every case, and is left out."""
    if isinstance(error, OutOfRange):
        return kernfuzz_oracles.Discard(
            "implied, as the reference clamps or drops an index that is out of range"
        )
    place = f" at {line}" if (line := user_line(error)) else ""
    return kernfuzz_oracles.Discard(f"implied, as the reference raises {type(error).__name__}{place}")


# XLA puts a whole traceback before an error from a callback, such as the Pallas interpreter raises.
_CALLBACKS_FRAMES = re.compile(r"\A.*error calling callback: Traceback.*\n(?: +.*\n)*")
# What torch adds to every error of CUDA.
_TORCHS_ADVICE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might be asynchronously).*", re.DOTALL)


def _message(error: Any) -> str:
    """Triton's compiler puts a dozen lines of source before the cause, which here comes first.

    For a fault in a function that the kernel calls, the cause is in the error that it wraps.
    """
    if not _is_tritons(error):
        return _CALLBACKS_FRAMES.sub("", _TORCHS_ADVICE.sub("", str(error))).strip()
    line = "".join(error.src.split("\n")[error.node.lineno - 1 : error.node.lineno]).strip()
    return f"{error.error_message or _message(error.__cause__ or '')}, in `{line}`"


def headline(error: BaseException) -> str:
    """An exception's type and message."""
    text = _message(error)
    text = text if len(text) <= MAX_MESSAGE else text[:MAX_MESSAGE] + " ..."
    return f"{type(error).__name__}{': ' if text else ''}{text}"


def describe(error: BaseException) -> str:
    """An exception in a line or a few: its headline, and where the user's code raised it."""
    line = user_line(error)
    return headline(error) + (f" (at {line})" if line else "")
