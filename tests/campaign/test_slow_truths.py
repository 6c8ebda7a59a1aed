"""Cases whose truths are slow wait for the others, and none is lost."""

import pytest

KERNELS = """
from kernfuzz.checks import truth

truth.QUICK_STEPS = 40


def note(file, what):
    with open(file, "a") as log:
        print(what, file=log)


@kf.op(x=kf.Tensor(4), depth=kf.Choice(*{depths}))
def deep(x, depth):
    note("truths.txt", "begun")
    for _ in range(depth):
        x = x * 2 / 2
    note("truths.txt", "ended")
    return x


@kf.target(deep, backend="numpy", dtypes=["float32"])
def logged(x, depth):
    note("depths.txt", depth)
    return x.copy()
"""


def depths_met(kernfuzz, depths, *flags):
    result = kernfuzz("run", kernfuzz.write(KERNELS.format(depths=depths)), "--cases", 300, *flags)
    assert result.code == 0 and result.target("logged")["cases"] == 300, result.output
    assert "not run" not in result.output
    return [int(line) for line in (kernfuzz.path / "depths.txt").read_text().split()]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_few_slow_truths_run_after_the_first_half(kernfuzz, workers):
    met = depths_met(kernfuzz, [*range(1, 8), 30], "--engine", "sampler", "--workers", workers)
    assert 30 not in met[: 120 if workers == 1 else 10] and met.count(30) > 20
    if workers == 1:
        start = met.index(30)
        assert met[start : start + 8] == [30] * 8


def test_where_all_truths_are_slow_few_are_begun_in_vain(kernfuzz):
    depths_met(kernfuzz, [30, 31], "--engine", "sampler")
    truths = (kernfuzz.path / "truths.txt").read_text()
    assert 0 < truths.count("begun") - truths.count("ended") < 75
