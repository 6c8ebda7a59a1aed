"""A wrong declaration fails at once, and says what is wrong."""

import subprocess
import sys

import pytest

import kernfuzz as kf

N = kf.Dim("n", 1, 8)


@kf.op(x=kf.Tensor(N), ids=kf.Indices(N, below=N))
def op(x, ids):
    return x[ids]


def declare(kernel=op.truth.function, **options):
    return kf.target(op, **{"backend": "numpy", "name": "kernel"} | options)(kernel)


MISTAKES = {
    "lo <= hi": lambda: kf.Dim("n", 9, 8),
    "is its name": lambda: kf.Dim(1, 2, 3),
    "no multiple of 16": lambda: kf.Dim("n", 1, 8, multiple_of=16),
    "at least one size": lambda: kf.Dim.of("n"),
    "not a Dim": lambda: kf.Tensor("n"),
    "unknown dtype 'float24'": lambda: kf.Tensor(N, dtype="float24"),
    "real and imaginary parts on a last axis": lambda: kf.Tensor(N, dtype="complex64"),
    "above high": lambda: kf.Tensor(N, low=2, high=1),
    "value pattern": lambda: kf.Tensor(N, values="gaussian"),
    "integer type": lambda: kf.Indices(N, below=N, dtype="float32"),
    "JSON values": lambda: kf.Choice(object()),
    "by name": lambda: kf.op(kf.Tensor(N)),
    "must be a Tensor": lambda: kf.op(x=3),
    "two different dims": lambda: kf.op(x=kf.Tensor(N), y=kf.Tensor(kf.Dim("n", 1, 9))),
    "depend on each other": lambda: kf.op(a=kf.Derived(lambda b: b), b=kf.Derived(lambda a: a)),
    "no parameter for the input 'ids'": lambda: declare(lambda x: x),
    "'scale'": lambda: declare(lambda x, ids, scale: x),
    "needs backend=": lambda: declare(backend=None),
    "backend 'pytorch'": lambda: declare(backend="pytorch"),
    "float dtype 'int32'": lambda: declare(dtypes=["int32"]),
    "has no gradient": lambda: declare(grads=["ids"]),
    "input in mutates: 'y'": lambda: declare(mutates=["y"]),
    "dim 'm'": lambda: declare(dims={"m": 3}),
    "kf.Precision": lambda: declare(precision="tf32"),
    "needs name=": lambda: declare(lambda x, ids: x, name=None),
    "under @kf.op": lambda: kf.target(len, backend="numpy"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(cause):
    with pytest.raises(kf.DeclarationError) as raised:
        MISTAKES[cause]()
    assert cause in str(raised.value)


def test_ops_and_targets_stay_callable():
    assert op({1: "a"}, 1) == declare()({1: "a"}, 1) == "a"


@pytest.mark.parametrize("arguments", [["--help"], ["list"]])
def test_the_api_and_the_light_commands_import_no_framework(arguments, tmp_path):
    for name in ("torch", "jax", "triton"):
        (tmp_path / f"{name}.py").write_text(
            f"import os; open({str(tmp_path / 'imported')!r}, 'w'); os.abort()"
        )
    program = "from kernfuzz import *; from kernfuzz.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, (tmp_path / "imported").exists()) == (0, False), done.stderr
    assert ("torch_softmax" if arguments == ["list"] else "replay") in done.stdout
