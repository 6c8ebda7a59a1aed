import pytest

from kernfuzz.backends import disk_cache
from kernfuzz.backends.cuda import compiler

pytestmark = pytest.mark.skipif(not compiler.has_nvrtc(), reason="needs NVRTC")
SOURCE = "__global__ void k(int* x) { *x = VALUE; }"


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """As in a new process."""
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    return lambda head: compiler.compile_source.__wrapped__(f"{head}\n{SOURCE}", "k", "compute_89")


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(compiled, monkeypatch, tmp_path):
    first = compiled("#define VALUE 4321")
    (path,) = tmp_path.glob("cuda/*")
    path.write_bytes(path.read_bytes().replace(b"4321", b"1234"))
    assert compiled("#define VALUE 4321") == first != compiled("#define VALUE 7")
    monkeypatch.delattr(compiler, "_compiled")
    assert compiled("#define VALUE 4321") == first


def test_an_edit_to_a_header_is_never_missed(compiled, tmp_path):
    for value in ("4321", "8765"):
        (tmp_path / "own.h").write_text(f"#define VALUE {value}\n")
        assert value in compiled(f'#include "{tmp_path}/own.h"').ptx
