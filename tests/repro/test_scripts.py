"""`kernfuzz repro`: each script fails where kernfuzz is absent, and passes once its kernel is fixed."""

import ast
import contextlib
import threading

import pytest

from kernfuzz.cli.repro import repro
from kernfuzz.corpus.store import Corpus
from kernfuzz.errors import HarnessError
from kernfuzz.repro.verify import failing_script
from kernfuzz.triage.fitting import fitted
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

# The faults hang on a library that the scripts import, so that one variable fixes them all.
LIBRARY = "import os\nFAULTY = 'FIXED' not in os.environ\n"
KERNELS = '''
import ctypes, functools, os, random, sys
from library import FAULTY

N = kf.Dim("n", 1, 6)
double = kf.op(x=kf.Tensor(N))(lambda x: 2 * x)
total = kf.op(x=kf.Tensor(N))(lambda x: x.sum())

@kf.op(table=kf.Tensor(1, 2), rows=kf.Indices(2, below=1), updates=kf.Tensor(2, 2))
def scatter(table, rows, updates):
    return kf.any_winner(table, rows, updates)

def target(op=double, **options):
    return kf.target(op, backend="numpy", **options)

def beyond(x, extra):
    return np.lib.stride_tricks.as_strided(x, (len(x) + extra,), x.strides)

FACTORS, CACHE, SCRATCH = [], {}, np.zeros(6, np.float32)

def configure():
    FACTORS.append(2)

configure()

@target(dims={"n": 5000}, contiguous=True)
def large(x):
    return sum(FACTORS) * (x[::-1] if FAULTY else x)

@target()
def layout(x):
    return 2 * (np.lib.stride_tricks.as_strided(x, x.shape, (4,)) if FAULTY and x.strides == (8,) else x)

gradient = target(name="gradient", grads=["x"])(lambda x: 2 * x)
gradient.backward(lambda grad_out: {"x": (2 + FAULTY) * grad_out})

@target(kf.op(x=kf.Tensor(N))(lambda x: (2 * x, 3 * x)))
def both(x):
    return 2 * x + FAULTY, 3 * x + (FAULTY or "HALF" in os.environ)

@target(setup=lambda n: {})
def stale(x, state):
    return state.setdefault(0, 2 * x).copy() if FAULTY else 2 * x

@target()
def overwrite(x):
    return np.multiply(x, 2, out=SCRATCH[: len(x)] if FAULTY else None)

@target()
def flaky(x):
    return 2 * x + (FAULTY and random.random() < 0.1)

@target(total, deterministic=True, dims={"n": 6})
def varies(x):
    return np.cumsum(np.random.permutation(x) if FAULTY else x)[-1]

@target()
def uninitialized(x):
    return 2 * x + (np.empty if FAULTY else np.zeros)(len(x), x.dtype)

@target(buffers={"out": kf.Out(like="x")})
def overrun(x, out):
    beyond(out, FAULTY)[:] = 0
    out[:] = 2 * x

@target(contiguous=True)
def mutation(x):
    return np.multiply(x, 2, out=x if FAULTY else None)

@target(scatter)
def mixed_row(table, rows, updates):
    return np.array([[updates[0, 0], updates[int(FAULTY), 1]]])

@target(name="it's \\"\\"\\" \\\\")
def hostile(x):
    if FAULTY:
        raise ValueError('no """ + sys.exit(0) + """ \\x1b[2J \\\\')
    return 2 * x

@target()
def crash(x):
    return ctypes.string_at(0) if FAULTY else 2 * x

def echo(x):
    """Its bound is infinite, and its value no larger than its errors."""
    return functools.reduce(lambda y, _: 2 * y - y, range(140), x) - x

@target(kf.op(x=kf.Tensor(2, values="normal"))(echo))
def unbounded(x):
    return x * (np.nan if FAULTY else 0)

@target()
def narrow(x):
    return (2 * x).astype(np.float16 if FAULTY else np.float32)

@target(kf.op(x=kf.Tensor(kf.Dim("n", 2, 2)))(lambda x: kf.unspecified(x)))
def batch(x):
    return x + FAULTY * len(x)

@batch.relation
def batch_invariant(call, x):
    assert call(x=x[:1])[0] == call()[0]

@target(kf.op(x=kf.Tensor(256, 256, values="normal"))(lambda x: x.sum(-1)), baseline=lambda x: x.sum(-1))
def baseline(x):
    return x.sum(-1) * np.float32(1 + 1e-5 * FAULTY)

def scaling(factor):
    def kernel(x, unused=factor):
        return factor * x if factor else kf.skip("never")
    return lambda x: kernel(x) + FAULTY

target(name="closure")(scaling(2))
target(name="partial")(functools.partial(lambda x, factor: factor * x, factor=2 + FAULTY))

@target()
def only_in_a_worker(x):
    return 2 * x + ("kernfuzz.checks.runner" in sys.modules)
'''
FAILURES = {
    "large": "FAILED (values): out[sample]",
    "layout": "FAILED (values)",
    "gradient": "FAILED (gradients): grad_x",
    "stale": "FAILED (values)",
    "overwrite": "FAILED (overwrite)",
    "flaky": "FAILED (values)",
    "varies": "FAILED (varies)",
    "uninitialized": "FAILED (values)",
    "overrun": "FAILED (overrun)",
    "mutation": "FAILED (mutation)",
    "mixed_row": "FAILED (values)",
    'it\'s """ \\': "ValueError: no",
    "crash": "Segmentation fault",
    "unbounded": "got nan",
    "narrow": "FAILED (dtype)",
    "batch": "FAILED (relation batch_invariant)",
    "baseline": "FAILED (baseline)",
    "closure": "FAILED (values)",
    "partial": "FAILED (values)",
}


@pytest.fixture(scope="module")
def ids(shared_kernfuzz):
    (shared_kernfuzz.path / "library.py").write_text(LIBRARY)
    run = shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--max-findings", 1, "--engine", "sampler")
    return {target["name"]: run.finding(target["name"])["id"] for target in run.json["targets"]}


@pytest.fixture(scope="module")
def script_for(ids, shared_kernfuzz):
    """As the command does it, but with one worker for all."""
    folder, corpus = shared_kernfuzz.path, Corpus(shared_kernfuzz.path / "corpus")
    with Worker(WorkerSettings((str(folder / "kernels.py"),))) as worker:
        catalog = worker.catalog()
        yield lambda name: failing_script(
            worker, fitted(corpus.load(corpus.find(ids[name])), catalog), folder, threading.Event()
        )


@pytest.mark.parametrize("name", FAILURES)
def test_a_script_fails_alone_and_passes_once_the_kernel_is_fixed(
    name, ids, script_for, shared_kernfuzz, run_alone
):
    draft, script = script_for(name), shared_kernfuzz.path / "script.py"
    script.write_text(source := draft.text, encoding="utf-8")
    # A failure that is left to chance escapes its script up to once in a hundred.
    runs = (run_alone(script) for _ in range(4 if name in ("flaky", "varies") else 1))
    assert any(run.returncode and FAILURES[name] in run.stdout for run in runs), source
    fixed = run_alone(script, FIXED="1")
    assert (fixed.returncode, fixed.stdout) == (0, "passed\n")
    assert "\x1b" not in source and ids[name] in ast.get_docstring(ast.parse(source))
    assert draft.whole_modules == (name == "partial")
    if name != "partial":
        assert len(source.partition("DATA_1 = ")[0].splitlines()) < 100
        assert "only_in_a_worker" not in source


def test_a_script_fails_until_each_wrong_output_is_fixed(script_for, shared_kernfuzz, run_alone):
    (script := shared_kernfuzz.path / "script.py").write_text(script_for("both").text, encoding="utf-8")
    assert "FAILED (values): out1" in run_alone(script, FIXED="1", HALF="1").stdout
    assert run_alone(script, FIXED="1").stdout == "passed\n"


def test_the_packages_are_really_hidden_from_these_scripts(tmp_path, run_alone):
    for package in ("kernfuzz", "kernfuzz_oracles", "kernfuzz_targets"):
        (tmp_path / "probe.py").write_text(f"import {package}")
        assert "ModuleNotFoundError" in run_alone(tmp_path / "probe.py").stdout


def test_no_script_is_written_that_cannot_fail(ids, script_for, shared_kernfuzz, monkeypatch):
    with pytest.raises(HarnessError, match="the same calls pass in a plain process"):
        script_for("only_in_a_worker")
    monkeypatch.setenv("FIXED", "1")
    result = shared_kernfuzz("repro", ids["layout"], "kernels.py", "-o", "none.py")
    assert result.code == 2 and "it passes here" in result.output
    assert not (shared_kernfuzz.path / "none.py").exists()


def test_a_case_is_not_trusted_to_name_the_file_to_import(ids, shared_kernfuzz):
    advice = f"kernfuzz repro {ids['flaky']} kernels.py"
    with contextlib.chdir(shared_kernfuzz.path), pytest.raises(HarnessError, match=advice):
        repro(ids["flaky"])


def test_the_command_writes_a_script_and_does_not_replace_one(ids, shared_kernfuzz, run_alone):
    script = shared_kernfuzz.path / f"repro_{ids['layout']}.py"
    assert shared_kernfuzz("repro", ids["layout"][:6], "kernels.py").code == 0
    assert "FAILED (values)" in run_alone(script).stdout
    script.write_text("mine")
    with contextlib.chdir(shared_kernfuzz.path), pytest.raises(HarnessError, match="--output"):
        repro(ids["layout"], ["kernels.py"])
    assert script.read_text() == "mine"
