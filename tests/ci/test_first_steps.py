"""`kernfuzz init`, and `[tool.kernfuzz]` as people type it."""

import pytest

from kernfuzz import config
from kernfuzz.cli.init import init
from kernfuzz.errors import HarnessError
from kernfuzz.repro.modules import module_named
from kernfuzz.workers.discover import load_targets


def test_init_writes_a_file_that_runs_and_never_replaces_one(kernfuzz):
    assert "kernfuzz run fuzz_targets.py" in kernfuzz("init", "--backend", "numpy").output
    run = kernfuzz("run", "fuzz_targets.py", "--cases", 30, "--engine", "sampler")
    assert (run.code, run.target("my_softmax")["cases"]) == (0, 30)
    (file := kernfuzz.path / "fuzz_targets.py").write_text("mine")
    with pytest.raises(HarnessError, match="exists"):
        init(file)
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[tool.kernfuzz]\nmax-finding = 2", r"unknown key 'max-finding' \(did you mean 'max-findings'\?\)"),
        (
            "[tool.kernfuzz]\ntime = 'soon'",
            r"pyproject.toml: \[tool.kernfuzz\] time must be a positive duration",
        ),
        ("[tool.kernfuz]\ncases = 2", r"has \[tool.kernfuz\]: did you mean \[tool.kernfuzz\]"),
        ("[tool.kernfuzz]\ncorpus = cases", r"cannot read .*pyproject.toml: .*line 2"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, content, message):
    (tmp_path / "pyproject.toml").write_text(content)
    with pytest.raises(HarnessError, match=message):
        config.resolve(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_defaults_and_their_paths_are_relative_to_the_file(tmp_path, encoding):
    content = "[tool.kernfuzz]\r\ncorpus = 'cases'\r\nmax_findings = 2\r\ntime = '1h 30m'\r\nseed = 4\r\n"
    (tmp_path / "pyproject.toml").write_bytes(content.encode(encoding))
    options = config.resolve(tmp_path / "deeper", seed=5)
    assert (options.corpus, options.max_findings, options.seconds) == (tmp_path / "cases", 2, 5400)
    assert options.seed == 5


def test_target_files_from_windows_editors_are_read_or_their_encoding_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "in_ansi.py").write_text("\n\nSIZE = 2  # × 2\n", encoding="cp1252")
    (tmp_path / "in_unicode.py").write_text("SIZE = 2\n", encoding="utf-16")
    assert "SIZE = 2" in module_named("in_ansi").text
    assert "save it as UTF-8" in load_targets([str(tmp_path / "in_unicode.py")]).problems[0]
