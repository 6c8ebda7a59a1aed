"""Which GPU a worker sees, jax's share of it, and a jax that cannot start."""

import pytest

from kernfuzz.backends import SHARERS_VARIABLE
from kernfuzz.backends.sharing import VISIBLE, local_index, showing_only
from kernfuzz.options import Options
from kernfuzz.workers.worker import Worker

AT_IMPORT = """
import os
from jaxlib import xla_client

os.environ.update(CHANGES)
with open("at_import", "a") as file:
    share = xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction")
    print(os.environ.get("CUDA_VISIBLE_DEVICES"), share, file=file)

kf.target(kf.op(x=kf.Tensor(3))(lambda x: x), backend="numpy", name="same")(lambda x: x)
"""
STARTING = """
import jax, jax.extend
from jax._src import xla_bridge
from kernfuzz.backends import jax_backend, open_backend
from kernfuzz.errors import HarnessError

def busy():
    raise RuntimeError("The device is already in use by process 7")

def opened(device):
    try:
        return open_backend("jax", device).device
    except (Skip, HarnessError) as error:
        return f"{type(error).__name__}: {error}"

seen["healthy"] = [opened(device) for device in (None, "cuda", "cpu:5")]
jax.extend.backend.clear_backends()
jax_backend._start_up_error.cache_clear()
xla_bridge.register_backend_factory("mock", busy, priority=-1, fail_quietly=False)
jax.config.update("jax_platforms", "cpu,mock")
seen["busy"] = [opened(None), opened(None)]
"""


@pytest.mark.parametrize(
    ("device", "environment", "visible"),
    [
        ("cuda:1", {}, "1"),
        ("cuda:1", {VISIBLE: "5, GPU-8932f937"}, "GPU-8932f937"),
        ("cuda:2", {VISIBLE: "5,6"}, ""),
        ("cuda:0", {VISIBLE: ""}, ""),
        ("cuda:1", {"HIP_VISIBLE_DEVICES": "2,3"}, None),
        ("cuda", {}, None),
        ("npu:1", {}, None),
        (None, {}, None),
    ],
)
def test_a_numbered_gpu_is_counted_among_those_that_the_user_shows(device, environment, visible):
    assert showing_only(device, environment).get(VISIBLE) == visible


def test_a_file_that_chooses_its_own_gpus_is_obeyed(monkeypatch):
    for name, value in showing_only("cuda:1", {}).items():
        monkeypatch.setenv(name, value)
    assert (local_index("cuda:1"), local_index("npu:1")) == (0, 1)
    monkeypatch.setenv(VISIBLE, "4,5")
    assert local_index("cuda:1") == 1


@pytest.mark.parametrize(
    ("sharers", "changes", "share"),
    [
        (1, {}, "None"),
        (2, {}, "0.45"),
        (2, {"XLA_CLIENT_MEM_FRACTION": ".1"}, "0.1"),
        (2, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".2"}, "0.2"),
    ],
)
def test_a_worker_has_its_gpu_and_its_share_before_the_users_import(
    sharers, changes, share, kernfuzz, monkeypatch
):
    pytest.importorskip("jaxlib")

    for name in (VISIBLE, SHARERS_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(kernfuzz.path)
    file = kernfuzz.write(AT_IMPORT.replace("CHANGES", repr(changes)))
    options = Options(specs=(file,), corpus=kernfuzz.path, devices=("cuda:0", "cuda:1"), workers=2 * sharers)
    with Worker(options.worker_settings(1)) as worker:
        assert worker.catalog().problems == []
    assert (kernfuzz.path / "at_import").read_text() == f"1 {share}\n"


@pytest.fixture(scope="module")
def starting(observe):
    pytest.importorskip("jax")
    return observe(STARTING)


def test_a_jax_that_cannot_start_says_why_every_time(starting):
    first, second = starting["busy"]
    assert first == second
    assert first.startswith("HarnessError: jax cannot start") and "in use by process 7" in first


def test_a_device_that_jax_lacks_is_a_skip(starting):
    default, platform, number = starting["healthy"]
    assert (default, number) == ("cpu", "Skip: jax finds no cpu:5 device")
    assert platform.startswith("Skip: jax finds no cuda device")
