"""`kernfuzz init`, and `[tool.kernfuzz]` as people type it."""

import pytest

from kernfuzz import config
from kernfuzz.errors import HarnessError


def test_init_writes_a_file_that_runs_and_never_replaces_one(kernfuzz):
    assert "kernfuzz run fuzz_targets.py" in kernfuzz("init", "--backend", "numpy").output
    run = kernfuzz("run", "fuzz_targets.py", "--cases", 30)
    assert (run.code, run.target("my_softmax")["cases"]) == (0, 30)
    (kernfuzz.path / "fuzz_targets.py").write_text("mine")
    assert kernfuzz("init").code == 2
    assert (kernfuzz.path / "fuzz_targets.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[tool.kernfuzz]\nmax-finding = 2", r"unknown key 'max-finding' \(did you mean 'max-findings'\?\)"),
        (
            "[tool.kernfuzz]\ntime = 'soon'",
            r"pyproject.toml: \[tool.kernfuzz\] time must be a positive duration",
        ),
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
