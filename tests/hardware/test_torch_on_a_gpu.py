"""The torch backend on a mock of a GPU: refused launches, CUDA graphs, flags and numbered devices."""

import ctypes
import shutil
import subprocess
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from kernfuzz.backends import open_backend, torch_backend, torch_flags  # noqa: E402
from kernfuzz.backends.interpreters import Watch  # noqa: E402
from kernfuzz.backends.launch_errors import LaunchError  # noqa: E402
from kernfuzz.backends.sharing import showing_only  # noqa: E402

RUNTIME = """
static int last;
void launch(int threads) { if (threads > 1024) last = 9; }
int cudaGetLastError(void) { int error = last; last = 0; return error; }
const char* cudaGetErrorString(int error) { return error == 9 ? "invalid configuration argument" : "?"; }
"""


@pytest.fixture
def cuda(monkeypatch):
    """One GPU, whose tensors are never made."""
    module = mock.MagicMock(**{"device_count.return_value": 1})
    monkeypatch.setattr(torch, "cuda", module)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch, "full", mock.Mock())
    monkeypatch.setattr("kernfuzz.backends.cuda.shared_memory.has_nvrtc", lambda: False)
    return module


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Into a stand-in runtime, which torch's library is linked to as it is to the real one."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    runtime, library, build = tmp_path / "libruntime.so", tmp_path / "_C.so", ["gcc", "-shared", "-fPIC"]
    subprocess.run([*build, "-o", runtime, "-x", "c", "-"], input=RUNTIME, text=True, check=True)
    subprocess.run([*build, "-o", library, "-Wl,--no-as-needed", runtime], check=True)
    monkeypatch.setattr(torch._C, "__file__", str(library))
    return ctypes.CDLL(str(runtime)).launch


def test_a_refused_launch_is_raised_once_by_the_wait_after_it(cuda, launch):
    backend = open_backend("torch", "cuda")
    launch(1024)
    backend.wait()
    launch(1025)
    with pytest.raises(LaunchError, match="invalid configuration argument"):
        backend.wait()
    backend.wait()


@pytest.mark.parametrize("start", [lambda b: b.running("float32", False), lambda b: b.dirty(0, [4])])
def test_a_launch_from_before_the_call_is_not_blamed_on_it(cuda, launch, start):
    backend = open_backend("torch", "cuda")
    launch(1025)
    start(backend)
    assert ctypes.CDLL(torch._C.__file__).cudaGetLastError() == 0


@pytest.mark.parametrize(("byte", "limits"), [(0xFF, {torch_backend.CLEAN_SHARED_MEMORY}), (0, set())])
def test_shared_memory_that_cannot_be_filled_is_a_limit(cuda, byte, limits):
    with Watch("cuda", False) as watch:
        open_backend("torch", "cuda").dirty(byte, [4])
    assert watch.limits == limits


def test_the_only_visible_gpu_keeps_the_users_number(cuda, monkeypatch):
    for name, value in showing_only("cuda:3", {}).items():
        monkeypatch.setenv(name, value)
    backend = open_backend("torch", "cuda:3")
    assert (backend.device, backend.own_device()) == ("cuda:3", torch.device("cuda:0"))
    cuda.set_device.assert_called_once_with(0)


def unreadable(message):
    tensor = torch.ones(2)
    if hasattr(torch._C, "_set_storage_access_error_msg"):  # only in a CUDA build
        torch._C._set_storage_access_error_msg(tensor, message)
    else:
        tensor.numpy = mock.Mock(side_effect=RuntimeError(message))
    return tensor


def test_an_output_that_a_cuda_graph_took_back_is_not_read():
    backend, kept = open_backend("torch", "cpu"), torch.ones(2)
    taken, broken = unreadable("output of CUDAGraphs that has been overwritten"), unreadable("something else")
    assert backend.reread(kept).tolist() == [1, 1]
    assert backend.reread(taken) is None
    with pytest.raises(RuntimeError, match="something else"):
        backend.reread(broken)


def test_the_backward_pass_stays_on_the_thread_that_has_the_clock():
    threaded = []

    def forward(arguments):
        out = 2 * arguments["x"]
        out.register_hook(lambda _: threaded.append(torch._C._is_multithreading_enabled()))
        return {"out": out}

    _, pullback = open_backend("torch", "cpu").differentiate(forward, {"x": torch.ones(1)}, ["x"], [])
    assert pullback({"out": torch.ones(1)})["x"].item() == 2
    assert threaded == [False]


@pytest.mark.parametrize(
    "change",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
        "torch.backends.cuda.enable_flash_sdp(False)",
        "torch.use_deterministic_algorithms(True)",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_a_flag_stays_with_the_target_that_set_it(change, request):
    if "fp32_precision" in change and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the older flags")
    first, backend = torch_flags.current(), open_backend("torch", "cpu")
    request.addfinalizer(lambda: torch_flags.restore(first))
    backend.switch_to("changes")
    exec(change)
    changed = torch_flags.current()
    assert changed != first
    for target, expected in [("changes", changed), ("other", first)] * 2:
        backend.switch_to(target)
        assert torch_flags.current() == expected


@pytest.mark.parametrize(
    ("pool", "offset", "inside"), [((0, 1), 0, True), ((0, 0), 0, False), ((0, 1), 512, False)]
)
def test_a_result_in_a_private_pool_is_a_graph_s(cuda, pool, offset, inside):
    result = torch.ones(2)
    segment = {"address": result.data_ptr() - offset, "total_size": 512, "segment_pool_id": pool}
    cuda.memory_snapshot.return_value = [segment]
    assert open_backend("torch", "cuda").is_replayed_into(result) is inside
