"""A torch extension on the simulated GPU. test_extensions.py runs these under `kernfuzz simulate`."""

import ctypes
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import extension_kernels
import pytest
import torch
from torch.utils.cpp_extension import load, load_inline

from kernfuzz.backends import interpreters
from kernfuzz.backends.launch_errors import LaunchError
from kernfuzz.backends.simulated import illusion, launches
from kernfuzz.backends.simulated.extensions import cache, calls, loading, operators, toolchain
from kernfuzz.backends.watching import watches
from kernfuzz.declare.options import Skip
from kernfuzz.simulator.report import Stopped


@pytest.fixture
def extension():
    return extension_kernels.extension()


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    """The planted faults go to a watch of the test's own, and not to the command."""
    monkeypatch.setattr(launches, "watched", launches.watched.__wrapped__)
    outer, watches[:] = watches[:], [interpreters.Watch("cpu", False)]
    yield watches[0]
    watches[:] = outer


def ones(count=4, **options):
    return torch.ones(count, device="cuda", **options)


def test_two_extensions_may_have_one_name(extension, tmp_path):
    other = Path(shutil.copy(extension.__file__, tmp_path))
    second = loading._imported(other, {"name": "checks", "is_python_module": True})
    assert second is not extension and second.__name__ == extension.__name__ == "checks"
    assert second.sum(ones(), True).item() == extension.sum(ones(), True).item() == 4


def line_of(comment):
    lines = Path(extension_kernels.__file__).read_text().splitlines()
    return f"extension_kernels.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(comment))}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_dispatched_kernel_sums_into_a_tensor_of_its_own(extension, watch, dtype):
    total = extension.sum(ones(80, dtype=dtype)[::2], True)
    assert (total.item(), total.dtype, total.is_cuda, watch.faults) == (40, dtype, True, [])


def test_a_race_names_the_parameter_and_the_line_of_the_python_file(extension, watch):
    extension.sum(ones(), False)
    assert watch.faults[0].kind == "race"
    assert "stores total at" in watch.faults[0].message and line_of("the race") in watch.faults[0].message


def test_an_op_runs_its_kernel_for_cuda_only_on_the_device(extension):
    """It is registered as `TORCH_LIBRARY` would, whose header takes seconds to compile."""
    library = torch.library.Library("checks", "DEF")
    library.define("sum(Tensor x, bool atomic) -> Tensor")
    with operators.routed():
        torch.library.Library.impl.__wrapped__(library, "sum", extension.sum, "CUDA")
    assert torch.ops.checks.sum(ones(), True).item() == 4
    with pytest.raises(NotImplementedError, match="no kernel for CPU"):
        torch.ops.checks.sum(torch.ones(4), True)


def test_tensors_keep_their_places_in_cpp(extension):
    x = ones()
    copy = extension.on_the_host(x)
    assert (copy.numpy().tolist(), x.tolist()) == ([2] * 4, [1] * 4)


@pytest.mark.parametrize("x", [torch.ones(4), ones(dtype=torch.int32)], ids=["host", "dtype"])
def test_its_own_complaints_about_cuda_are_no_skips(extension, x):
    with pytest.raises(RuntimeError, match=r"must be a CUDA tensor|sum_cuda. not implemented") as raised:
        extension.sum(x, True)
    assert illusion.excuse(raised.value) is None


def test_what_the_cpu_lacks_is_a_skip(extension):
    with pytest.raises(Skip, match="inside spectrum on the CPU"):
        extension.spectrum(ones(dtype=torch.half))


def test_the_runtime_allocates_copies_and_sets_a_constant(extension, watch):
    assert (extension.scaled(ones(), 2, "", 32, 0).tolist(), watch.faults) == ([3] * 4, [])


def test_memory_from_cuda_malloc_is_dirty(extension):
    assert extension.scaled(ones(), 2, "", 3, 0).isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("how", "words"),
    [("long", "from is [4]"), ("host", "but to is on the host"), ("freed", "but to was freed")],
)
def test_memory_that_a_kernel_may_not_touch(extension, watch, how, words):
    try:
        extension.scaled(ones(), 2, how, 32, 0)
    except LaunchError:
        assert how == "freed"  # it is copied from, too
    fault = watch.faults[0]
    assert fault.kind == "out-of-bounds" and words in fault.message and line_of("the store") in fault.message


def test_a_pointer_that_outlives_its_tensor_is_a_warning(extension, watch):
    extension.scaled(ones(), 2, "kept", 32, 0)
    assert not watch.warnings
    extension.scaled(ones(), 2, "dead", 32, 0)
    (warning,) = watch.warnings
    assert "scale is given from, whose tensor no longer exists" in warning and not watch.faults


def test_a_copy_that_is_too_long_is_stopped(extension, watch):
    with pytest.raises(Stopped, match="cudaMemcpy writes 20 bytes"):
        extension.scaled(ones(), 2, "long copy", 32, 0)
    assert watch.faults[0].kind == "out-of-bounds"


def test_a_refused_launch_is_an_error_whether_or_not_it_is_checked(extension):
    with pytest.raises(LaunchError, match=r"add_up: its grid is \(0, 1, 1\).*invalid configuration"):
        extension.sum(ones(0), True)
    with pytest.raises(LaunchError, match=r"scale: its block .* was not checked"):
        extension.scaled(ones(), 2, "", 2048, 0)
    with pytest.raises(LaunchError, match="65,536 bytes of dynamic shared memory"):
        extension.scaled(ones(), 2, "", 32, 2**16)
    extension.scaled(ones(), 2, "forgiven", 2048, 0)
    assert extension.scaled(ones(), 2, "opt in", 32, 2**16).tolist() == [3] * 4


@pytest.mark.parametrize(("how", "name"), [("graph", "cudaStreamBeginCapture"), ("blas", "BlasHandle")])
def test_a_call_that_is_not_modelled_is_a_skip_even_if_cpp_catches_it(extension, how, name):
    with pytest.raises(Skip, match=name):
        extension.scaled(ones(), 2, how, 32, 0)
    with pytest.raises(Skip, match=name):
        extension.swallowing(ones(), how)


def test_a_stop_arrives_even_if_cpp_catches_it(extension):
    with pytest.raises(Stopped, match="count != 13"):
        extension.swallowing(ones(13), "")
    extension.swallowing(ones(), "")


def test_a_file_is_built_again_only_when_a_header_changes(tmp_path, monkeypatch):
    folder = tmp_path / "odd $(name) `here`"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 7\n")
    (folder / "set.cu").write_text(
        '#include "value.h"\n__global__ void set(int* x) { *x = VALUE; }\n'
        'extern "C" void run(int* x, int threads) { set<<<1, threads>>>(x); }\n'
    )

    def build():
        return load("plain", [str(folder / "set.cu")], is_python_module=False)

    x, library = ones(1, dtype=torch.int32), build()
    ctypes.CDLL(library).run(ctypes.c_void_p(x.data_ptr()), 1)
    assert x.item() == 7
    ctypes.CDLL(library).run(ctypes.c_void_p(x.data_ptr()), 0)
    with pytest.raises(LaunchError):
        calls.finish()
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "run", None)
        assert build() == library
    (folder / "value.h").write_text("#include <cudnn_frontend.h>\n")
    with pytest.raises(Skip, match=r"needs the header cudnn_frontend\.h"):
        build()


def test_a_broken_off_build_is_made_again_and_only_once(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "part").touch()
        if len(builds) == 1:
            raise KeyboardInterrupt
        time.sleep(0.1)

    with pytest.raises(KeyboardInterrupt):
        cache.folder_of("test", tmp_path, build)
    with ThreadPoolExecutor() as pool:
        folders = set(pool.map(lambda _: cache.folder_of("test", tmp_path, build), range(2)))
    assert (folders, len(builds), builds[0].exists()) == ({builds[1]}, 2, False)


def test_missing_compilers_are_named_and_do_not_stop_an_import(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.setattr(toolchain, "found", toolchain.found.__wrapped__)
    watches.clear()
    module = load_inline("unbuilt", "", "__global__ void idle() {}")
    with pytest.raises(Skip, match=r"needs nvcc: pip install .* a C\+\+ compiler"):
        module.run()
