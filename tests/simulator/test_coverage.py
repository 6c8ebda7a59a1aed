"""Which lines of real Triton kernels ran, and the warning about undefined lanes.

In the kernels, `# unrun` marks each line that the calls must leave unrun, and `# never true` and
`# never false` the conditions, and `# once` the loops. Every other line must count as run.
"""

import importlib.util
import os

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")

KERNELS = '''
import torch, triton, triton.language as tl

@triton.jit
def optimised_away(p, n):
    """Folded, shared, dead, hoisted, made a select, or merged with its neighbour: all of it ran."""
    folded = 2 * 3 + 1
    first = n * 2
    shared = n * 2
    dead = tl.exp(tl.load(p))
    scale = 1.0
    if n > 3:
        scale = 2.0
    if n > 3:
        tl.store(p, scale * folded + first + shared)
    if n > 3:
        pass
    else:
        scale = 3.0
    for i in range(n):
        unused = i + 1
    tl.store(p + 1, scale)

@triton.jit
def optimised_alike(p, n):
    scale = 1.0
    if n > 100:
        scale = 2.0  # unrun
    if n > 100:
        dead = n * 2  # unrun
    elif n > 50:
        tl.store(  # unrun
            p, 1.0  # unrun
        )  # unrun
    if n < 100:  # never false
        scale = 4.0
    if n == 77: scale = 5.0  # never true
    scale = scale if n < 99 else 6.0  # never false
    for i in range(10, n):
        scale += 1  # unrun
    while n > 20:
        n -= 1  # unrun
    tl.store(p, scale)

@triton.jit
def never_compiled(x):
    return x + 1  # unrun

@triton.jit
def specialised(x, FLAG: tl.constexpr):
    if FLAG:  # never false
        x += 1
    if not FLAG:
        x += 2  # unrun
    return x

@triton.jit
def called_twice(x):
    return x * 2

@triton.jit
def constants(p, n, MODE: tl.constexpr):
    x = tl.load(p)
    if MODE == 0:
        x += 1
    elif MODE == 1:
        x += 2
    else:
        x = never_compiled(x)  # unrun
    if n > 100:
        x = called_twice(specialised(x, False))  # unrun
    x = called_twice(specialised(x, True))
    for i in tl.static_range(2):
        if i == 1:
            x += 3
    for i in tl.static_range(0):
        x += 4  # unrun
    tl.store(p, x)
    if MODE < 2:  # never false
        return
    tl.store(p, 0.0)  # unrun

@triton.jit
def rounds(p, n):
    for outer in range(n + 1):
        for i in range(n, 2 * n, 8):  # once
            pass
        for i in tl.static_range(1):  # once
            pass
        for i in tl.range(3, 0, -4):  # once
            pass
    for _ in tl.range(7, n, -1):
        pass
    for i in range(1):  # once
        while n > 0:
            n = 0

@triton.jit
def leaves_early(x, n):
    if n < 100:  # never false
        return x
    return x * 2  # unrun

@triton.jit
def larger(a, b):
    if a > b:
        c = a
    else:
        c = b
    return c

@triton.jit
def programs(p, n):
    me = tl.program_id(0)
    if me == 2:
        return
    total = tl.reduce(tl.arange(0, 4), 0, larger) + tl.sum(tl.arange(0, 4))
    for i in range(me):  # once
        for j in range(i + 1):  # once
            total += leaves_early(i, n)
    if me == 1:
        tl.store(p, total.to(tl.float32))
    if me < 2:  # never false
        return
    tl.store(p + 1, 1.0)  # unrun

@triton.jit
def row_sums(x, out, cols, FILL: tl.constexpr):
    lane = tl.arange(0, 1024)
    place = tl.program_id(0) * cols + lane
    if FILL:
        row = tl.load(x + place, mask=lane < cols, other=0.0)
    else:
        row = tl.load(x + place, mask=lane < cols)
    total = tl.sum(row)
    if cols == 3 * tl.num_programs(0) + 700:
        total = tl.sum(row * 2) / 2
    tl.store(out + tl.program_id(0), total)

@kf.op(x=kf.Tensor(kf.Dim("rows", 1, 4), kf.Dim("cols", 1, 1024), values=["integers"]))
def sums(x):
    return x.sum(-1)

def launch(x, fill):
    out = x.new_empty(len(x))
    row_sums[(len(x),)](x, out, x.shape[1], fill)
    return out

USUAL = dict(backend="torch", contiguous=True, dtypes=["float32"])

@kf.target(sums, **USUAL)
def unfilled(x):
    return launch(x, False)

@kf.target(sums, **USUAL)
def filled(x):
    return launch(x, True)

@kf.target(sums, **USUAL)
def marked(x):
    p = torch.zeros(2)
    for n in (2, 5):
        optimised_away[(1,)](p, n)
        optimised_alike[(1,)](p, n)
        constants[(1,)](p, n, n % 2)
        programs[(3,)](p, n)
        rounds[(1,)](p, n)
    return x.sum(-1)
'''


def run(project, *arguments):
    variables = {"TRITON_CACHE_DIR": str(project.path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    return project("run", *arguments, "--engine", "sampler", env=os.environ | variables)


def lines_with(project, text):
    lines = enumerate((project.path / "kernels.py").read_text().splitlines(), 1)
    return [number for number, line in lines if text in line]


def assert_as_marked(project, target):
    assert target["status"] == "passed", target
    never_ran = [line for function in target["coverage"] for line in function["never_ran"]]
    assert never_ran == lines_with(project, "# unrun")
    ways = [way for function in target["coverage"] for way in function["never_taken"]]
    for condition in (True, False):
        lines = [way["line"] for way in ways if way["condition"] is condition]
        assert lines == lines_with(project, f"# never {str(condition).lower()}")
    once = [line for function in target["coverage"] for line in function["never_repeated"]]
    assert once == lines_with(project, "# once")


@pytest.fixture(scope="module")
def strict(shared_kernfuzz):
    return run(shared_kernfuzz, shared_kernfuzz.write(KERNELS), "--cases", 250, "--strict")


def test_exactly_the_lines_that_never_ran_are_named(shared_kernfuzz, strict):
    assert_as_marked(shared_kernfuzz, strict.target("marked"))
    names = {function["function"] for function in strict.target("marked")["coverage"]}
    assert {"larger", "never_compiled", "leaves_early"} <= names and not names & {"sum", "row_sums"}
    assert "probe" not in strict.output


def test_a_cached_kernel_keeps_its_probes_and_one_that_moved_is_compiled_again(shared_kernfuzz, strict):
    # Triton's own key stays the same when only the decorators grow.
    spaced = KERNELS.replace("@triton.jit\ndef programs", "@triton.jit(\n)\ndef programs")
    shared_kernfuzz.write(spaced)
    assert_as_marked(
        shared_kernfuzz, run(shared_kernfuzz, "kernels.py::marked", "--cases", 3).target("marked")
    )
    shared_kernfuzz.write(KERNELS)


def test_undefined_lanes_fail_strict_and_the_twin_is_silent(shared_kernfuzz, strict):
    (load,) = lines_with(shared_kernfuzz, "mask=lane < cols)")
    unfilled, filled = strict.target("unfilled"), strict.target("filled")
    (warning,) = unfilled["warnings"]
    assert f"kernels.py:{load} " in warning and f"warning: {warning}" in strict.output
    assert (strict.code, unfilled["status"]) == (2, "inconclusive") and "warning" in unfilled["reason"]
    assert (filled["status"], filled["warnings"]) == ("passed", [])


def test_the_run_steers_into_a_rare_branch(shared_kernfuzz, strict):
    (function,) = strict.target("filled")["coverage"]
    assert function["never_ran"] == lines_with(shared_kernfuzz, "mask=lane < cols)")
