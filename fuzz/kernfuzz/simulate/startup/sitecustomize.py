"""`kernfuzz simulate` puts this folder on PYTHONPATH, so that the program's own subprocesses simulate too.

Nothing of kernfuzz is imported before torch or Triton is: until then a program may set variables for numpy.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _BeforeFrameworks:
    def __init__(self) -> None:
        self._started = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._started or name not in ("torch", "triton"):
            return None
        self._started = True
        importlib.import_module("kernfuzz.simulate.inside").start()
        return importlib.util.find_spec(name)  # again, by the finders that were just added


def _run_the_hidden_one() -> None:
    """Python imports one module of this name, and the machine may have its own."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("KERNFUZZ_SIMULATION"):
    sys.meta_path.insert(0, _BeforeFrameworks())
_run_the_hidden_one()
