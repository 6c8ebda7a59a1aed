"""`kernfuzz init`."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated

import typer

from kernfuzz.declare.arguments import unknown
from kernfuzz.errors import HarnessError
from kernfuzz.reports.terminal import say

# By backend: its import, the dtypes to start with, and a stock kernel.
_KERNELS = {
    "torch": ("import torch\n", '"float32", "bfloat16"', "return torch.softmax(x, dim=-1)"),
    "jax": ("import jax\n", '"float32", "bfloat16"', "return jax.nn.softmax(x, axis=-1)"),
    "numpy": (
        "",
        '"float32"',
        "e = np.exp(x - x.max(axis=-1, keepdims=True))\n    return e / e.sum(axis=-1, keepdims=True)",
    ),
}
_SOURCE = '''\
"""Targets for `kernfuzz run`."""

import numpy as np
{imports}
import kernfuzz as kf

# Bounds are included. Give the whole range that the kernel claims to handle.
ROWS, COLS = kf.Dim("rows", 1, 64), kf.Dim("cols", 1, 2048)


@kf.op(x=kf.Tensor(ROWS, COLS))
def softmax(x):
    """The truth: what the op means, in plain numpy. The error budget is worked out from its steps."""
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@kf.target(softmax, backend="{backend}", dtypes=[{dtypes}])
def my_softmax(x):
    """The kernel under test. Call yours here."""
    {kernel}
'''


def init(
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("fuzz_targets.py"),
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="torch, jax or numpy. Default: the first that is installed."),
    ] = None,
) -> None:
    """Write a first target file."""
    backend = backend or next(name for name in _KERNELS if importlib.util.find_spec(name))
    if backend not in _KERNELS:
        raise HarnessError(f"--backend names an {unknown('backend', backend, _KERNELS)}")
    file = file / "fuzz_targets.py" if file.is_dir() else file
    if file.suffix != ".py":
        raise HarnessError(f"{file} must end in .py")
    imports, dtypes, kernel = _KERNELS[backend]
    if file.exists():
        raise HarnessError(f"{file} exists, and is left as it is: name another file")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as written:
            written.write(_SOURCE.format(imports=imports, backend=backend, dtypes=dtypes, kernel=kernel))
    except OSError as error:
        raise HarnessError(f"cannot write {file}: {error.strerror}") from error
    say(f"wrote {file}; fuzz it with\n  kernfuzz run {shlex.quote(str(file))}")
    say(f"or make it the default, in pyproject.toml:\n  [tool.kernfuzz]\n  targets = [{str(file)!r}]")
