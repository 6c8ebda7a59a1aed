"""One `kernfuzz run` in a folder of its own, so that nothing is left from an earlier run."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def fuzz(targets, *flags, expect=None):
    """Each JSON target summary. With the exit codes to `expect`, it is silent unless it gets another."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kernfuzz", "run", *targets, *map(str, flags), "--json", "run.json"]
        output = subprocess.PIPE if expect else sys.stderr
        done = subprocess.run(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT, text=True)
        if expect and done.returncode not in expect:
            sys.exit(done.stdout)
        return json.loads(Path(folder, "run.json").read_text())["targets"]
