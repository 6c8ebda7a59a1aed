"""What the suite needs of a machine, and a copy of the checkout that stands in for an installation."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
FRAMEWORKS = ("torch", "triton", "jax", "cuda-bindings")
# For Triton's launchers and a torch extension.
PROGRAMS = ("gcc", "ninja", "nvcc")
SURVEY_SECONDS = 90
_ASK_TORCH = """
import json, torch
print(json.dumps(torch.cuda.get_device_name() if torch.cuda.is_available() else None))
"""


def stage(scratch: Path) -> dict[str, str]:
    """The environment of every command, under which nothing is written outside `scratch`."""
    project, site = SETTINGS["project"], scratch / "site"
    sources = shutil.ignore_patterns("__pycache__")
    for package in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, site / Path(package).name, ignore=sources)
    shutil.copytree(ROOT / "benchmarks/detection", site / "detection", ignore=sources)
    for folder in ("tests/gpu/kernels", "examples"):
        shutil.copytree(ROOT / folder, scratch / Path(folder).name, ignore=sources)
    # kernfuzz finds its version and its ready-made targets through these.
    metadata = site / f"{project['name']}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    with open(metadata / "entry_points.txt", "w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {to}" for name, to in points.items()), sep="\n", file=file)
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    caches = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "KERNFUZZ_CACHE")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {
        **{name: str(scratch / "caches" / name) for name in caches},
        "PYTHONPATH": os.pathsep.join([str(site), *given]),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), f"{sys.prefix}/bin", str(toolkit)]),
        # Checks run side by side, and each would otherwise start a thread or a compiler for every core.
        "OMP_NUM_THREADS": "2",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpu(environment: dict[str, str]) -> tuple[str | None, str]:
    """Its name, or else why there is none."""
    command = [sys.executable, "-c", _ASK_TORCH]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=SURVEY_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None, f"torch did not answer within {SURVEY_SECONDS} s"
    if done.returncode:
        return None, f"torch failed: {done.stderr.strip()[-300:]}"
    return json.loads(done.stdout.splitlines()[-1]), "torch finds no CUDA device"


def survey(environment: dict[str, str], *, need_gpu: bool) -> tuple[dict[str, str | None], list[str]]:
    """The machine's GPU and versions, and a sentence for each thing that it lacks."""
    required = {re.split(r"[^\w.-]", line)[0]: line for line in SETTINGS["project"]["dependencies"]}
    required |= {name: name for name in FRAMEWORKS}
    facts = {"python": sys.version.split()[0]} | {name: _version(name) for name in required}
    lacking = []
    if missing := [line for name, line in required.items() if facts[name] is None]:
        lacking.append(
            f"{sys.executable} lacks {', '.join(missing)}: install what is missing, or put it on PYTHONPATH"
        )
    if absent := [name for name in PROGRAMS if need_gpu and not shutil.which(name, path=environment["PATH"])]:
        lacking.append(f"not on PATH: {', '.join(absent)}")
    if need_gpu:
        facts["gpu"], why = _gpu(environment)
        if facts["gpu"] is None:
            lacking.append(f"no GPU: {why}")
    return facts, lacking
