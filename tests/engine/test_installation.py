"""The first example, from a built wheel and outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_finds_shrinks_and_replays_the_first_example(tmp_path):
    def python(*arguments):
        return subprocess.run([tmp_path / "env/bin/python", *arguments], cwd=tmp_path, capture_output=True)

    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), packages, "zip")
    # The dependencies are borrowed. A path file does not bring along the editable install's own.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert bytes(packages) in python("-c", "import kernfuzz; print(kernfuzz.__file__)").stdout
    assert b"matmul_" in python("-m", "kernfuzz", "list").stdout

    shutil.copy(ROOT / "examples/softmax.py", tmp_path)
    flags = ["--seed", "1", "--max-findings", "1", "--json", "summary.json"]
    assert python("-m", "kernfuzz", "run", "softmax.py", *flags).returncode == 1
    (target,) = json.loads((tmp_path / "summary.json").read_text())["targets"]
    assert [(found["kind"], found["dims"]) for found in target["findings"]] == [
        ("mismatch", {"rows": 1, "cols": 129})
    ]
    assert python("-m", "kernfuzz", "replay", "softmax.py").returncode == 1
    (tmp_path / "softmax.py").write_text((tmp_path / "softmax.py").read_text().replace("+ 126", "+ 127"))
    assert python("-m", "kernfuzz", "replay", "softmax.py").returncode == 0
