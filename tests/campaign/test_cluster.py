"""A real Dask scheduler and two workers, on loopback, in folders that hold nothing of the project."""

import contextlib
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from kernfuzz import config
from kernfuzz.cluster import bundle
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options

pytest.importorskip("distributed")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
REMOTE = """
from helpers.scale import FACTOR

@kf.target(double, backend="numpy", max_elements=2**10)
def remote(x):
    log(f"calls-{os.environ['NODE']}", __file__)
    return x * FACTOR

@kf.target(double, backend="numpy", max_elements=2**14)
def stuck(x):
    logs, node = pathlib.Path(os.environ["LOGS"]), os.environ["NODE"]
    while list(logs.glob("corpus/stuck/*")) and not (logs / "released").exists():
        log("held", node)
        time.sleep(0.1)
    return bad(x)
"""


class Cluster:
    def __init__(self, background, folders, logs):
        self._background, self._folders, self._logs = background, folders, logs
        folder = folders.mktemp("scheduler")
        file = folder / "scheduler.json"
        command = ["distributed.cli.dask_scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file]
        self.scheduler = background(command, folder)
        self.scheduler.until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address, self.nodes = json.loads(file.read_text())["address"], {}

    def join(self, name):
        folder = self._folders.mktemp("node")
        command = ["distributed.cli.dask_worker", self.address, *LOOPBACK, "--nthreads", 1, "--no-nanny"]
        environment = {"NODE": name, "LOGS": str(self._logs)}
        self.nodes[name] = self._background([*command, "--local-directory", folder], folder, environment)

    def idle(self):
        """Whether nothing but Dask's own processes is left."""
        return all(len(node.processes()) == (node.process.poll() is None) for node in self.nodes.values())


@pytest.fixture
def cluster(background, tmp_path_factory, kernfuzz, declare):
    declare(REMOTE)
    kernfuzz.write("", "helpers/__init__.py")
    kernfuzz.write("import pathlib\nFACTOR = int(pathlib.Path('factor.txt').read_text())", "helpers/scale.py")
    (kernfuzz.path / "factor.txt").write_text("2")
    return Cluster(background, tmp_path_factory, kernfuzz.path)


def test_a_campaign_runs_on_workers_that_come_and_go(kernfuzz, cluster, start, logged, until):
    run = start("kernels.py::remote", "--scheduler", cluster.address, "--time", "1h")
    run.until("waiting for a worker")
    cluster.join("a")
    run.until(lambda: logged("calls-a"))
    shutil.rmtree(kernfuzz.path / "helpers")  # so the second worker can only have it from the run
    cluster.join("b")
    run.until(lambda: logged("calls-b"))
    assert not any(file.startswith(str(kernfuzz.path)) for file in logged("calls-a"))
    for each in (cluster.scheduler, *cluster.nodes.values(), run):
        sockets = psutil.Process(each.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}

    cluster.nodes["a"].process.kill()
    run.until("lost a worker")
    calls = len(logged("calls-b"))
    run.until(lambda: len(logged("calls-b")) > calls + 200)
    run.process.terminate()
    code, summary = run.finish()
    assert (code, summary["targets"][0]["status"]) == (0, "passed"), run.output
    until(cluster.idle)

    # A run that is killed leaves nothing on the cluster either.
    kernfuzz.write("FACTOR = 2", "helpers/scale.py")
    run = start("kernels.py::remote", "--scheduler", cluster.address, "--time", "1h")
    run.until(lambda: len(set(logged("calls-b"))) == 2)
    run.process.kill()
    until(cluster.idle)
    until(lambda: not any(map(os.path.exists, set(logged("calls-b")))))


def test_an_answer_that_never_comes_leaves_no_traceback(kernfuzz, cluster, caplog, monkeypatch):
    from kernfuzz.cluster.pool import ClusterPool

    monkeypatch.chdir(kernfuzz.path)
    options = Options(specs=("kernels.py",), corpus=kernfuzz.path, scheduler=cluster.address)
    with contextlib.closing(ClusterPool(options, threading.Event(), print)) as pool:
        # With no worker this waits as the fetch of an answer does whose worker has just died.
        client, future = pool._client, pool._client.submit(abs, 1)
        with contextlib.suppress(TimeoutError):
            client.sync(lambda: client.gather(future, asynchronous=True), callback_timeout=0.05)
        future.cancel()
        time.sleep(0.3)  # for the client to notice
        gc.collect()
    assert "Traceback" not in caplog.text


def test_a_line_that_breaks_under_a_message_leaves_no_traceback(kernfuzz, cluster):
    script = f"""
import pathlib, threading, time
from kernfuzz.cluster.pool import ClusterPool
from kernfuzz.options import Options

options = Options(specs=("kernels.py",), corpus=pathlib.Path(), scheduler={cluster.address!r})
pool = ClusterPool(options, threading.Event(), print)
client, message = pool._client, {{"op": "heartbeat-client"}}
line = client.scheduler_comm

def cut():
    line.send(message)  # waits to be written as the line breaks
    line.comm.abort()
    client._send_to_scheduler_safe(message)  # comes before the client has noticed

client.loop.add_callback(cut)
while not line.stopped.is_set():
    time.sleep(0.02)
pool.close()
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=kernfuzz.path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_failure_outlives_the_worker_that_shrinks_it(kernfuzz, cluster, start, logged):
    for name in "ab":
        cluster.join(name)
    run = start(kernfuzz.path / "kernels.py::stuck", "--scheduler", cluster.address, "--cases", 40)
    run.until(lambda: logged("held"))
    cluster.nodes[logged("held")[0]].process.kill()
    run.until("lost a worker")
    (kernfuzz.path / "released").touch()
    code, summary = run.finish()
    (finding,) = summary["targets"][0]["findings"]
    assert (code, finding["dims"], summary["targets"][0]["cases"]) == (1, {"n": 1, "d": 65}, 40)
    assert [folder.name for folder in kernfuzz.path.glob("corpus/*/*")] == [finding["id"]]
    assert "kernfuzz replay kernels.py::stuck" in run.output

    run = start("kernels.py::remote", "--scheduler", cluster.address, "--time", "1h")
    run.until(lambda: len(logged("calls-a") + logged("calls-b")) > 200)
    cluster.scheduler.process.kill()
    code, summary = run.finish()
    assert code == 2 and "lost the Dask scheduler" in summary["errors"][0]
    assert summary["targets"][0]["cases"] > 50


def test_a_scheduler_that_does_not_answer_is_named(kernfuzz, declare):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        environment = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.5s"}
        result = kernfuzz("run", declare(), "--scheduler", address, env=environment)
    assert result.code == 2 and f"cannot reach a Dask scheduler at {address}" in result.output
    with pytest.raises(HarnessError, match="--scheduler must be"):
        config.resolve(kernfuzz.path, scheduler="nowhere")


def test_what_a_target_needs_travels_and_nothing_else(kernfuzz, monkeypatch):
    files = {
        "fuzz/targets.py": "import near\ndef f(): from ops.fused import x; open('csrc/k.cu'), '.env'",
        "fuzz/near.py": "from package.inner import *",
        "ops/fused.py": "",
        "package/__init__.py": "",
        "package/table.npy": "",
        "csrc/k.cu": "",
        "csrc/include/k.cuh": "",
    }
    others = dict.fromkeys([".env", "train.py", "ops/unused.py", "csrc/notes.txt", "package/.key"], "")
    for name, text in (files | others).items():
        kernfuzz.write(text, name)
    monkeypatch.chdir(kernfuzz.path)
    for spec in ("fuzz", "fuzz/targets.py::f", "fuzz.targets"):
        packed = bundle.pack(config.resolve(targets=spec))
        assert {str(path.relative_to(kernfuzz.path)) for path in packed.files} == set(files)
    monkeypatch.setattr(bundle, "MAX_BYTES", 200)
    with pytest.raises(HarnessError, match=r"the largest is fuzz/targets\.py"):
        bundle.pack(config.resolve(targets="fuzz"))


def test_check_takes_its_candidates_to_the_cluster(kernfuzz, cluster):
    model = "import os, torch\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        {}\n"
    task = model.format("Model", "return 2 * x") + "def get_inputs():\n    return [torch.rand(4)]\n"
    named = model.format("ModelNew", "raise ValueError(os.environ['NODE'])")
    unsent = model.format("ModelNew", "open('table' + '.txt')")
    for name, text in (files := {"task.py": task, "named.py": named, "unsent.py": unsent}).items():
        (kernfuzz.path / name).write_text(text)
    cluster.join("the node")
    result = kernfuzz("check", *files, "--scheduler", cluster.address)
    assert [each["verdict"] for each in result.json["targets"]] == ["broken", "unknown"], result.output
    assert "not sent to the cluster" in result.target("unsent")["reason"]
    assert "ValueError: the node" in result.target("named")["reason"]
