import os
import subprocess
import sys

import pytest

# An import of a module that sys.modules holds as None raises ModuleNotFoundError.
WITHOUT_KERNFUZZ = """
import runpy, sys
sys.modules.update(dict.fromkeys(["kernfuzz_oracles", "kernfuzz_targets"]))
from importlib.machinery import PathFinder
class Hidden:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "kernfuzz" else None
        if name == "kernfuzz" and (spec is None or "stand-in" not in open(spec.origin).readline()):
            raise ModuleNotFoundError("No module named 'kernfuzz'")
sys.meta_path.insert(0, Hidden)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="session")
def run_alone():
    """Runs a script in its folder, where none of the three packages can be imported."""

    def run(script, **environment):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_KERNFUZZ, script],
            cwd=script.parent,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )

    return run
