"""Offsets past 2^31, in arrays whose rows lie far apart."""

import pytest

from kernfuzz.campaign.replay import _judged
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.patterns.layouts import VAST_ROWS, placement

pytest.importorskip("triton")

# float16 makes the span 4 GiB, which is what a broken guard would fill.
KERNELS = """
import resource
import triton, triton.language as tl

@triton.jit
def first_column(x, out, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row, tl.load(x + (row.to(tl.int64) if WIDE else row) * stride))

def launch(x, wide):
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * 2**20, "the span was touched"
    first_column[(len(x),)](x, out := x.new_empty(len(x), 1), x.stride(0), wide)
    return out

def column(widest):
    x = kf.Tensor(kf.Dim("rows", 1, 4), kf.Dim("width", 1, widest), values="counts")
    return kf.op(x=x)(lambda x: x[:, :1])

LARGE, SMALL = column(2**30), column(4)

def declare(name, kernel, op=LARGE, **options):
    return kf.target(op, name=name, backend="torch", dtypes=["float16"], max_elements=16, **options)(kernel)

declare("narrow", lambda x: launch(x, False))
declare("wide", lambda x: launch(x, True))
declare("small", lambda x: launch(x, False), SMALL)
declare("small_and_wide", lambda x: launch(x, True), SMALL)
declare("copying", lambda x: launch(x.contiguous(), False))
declare("dense_only", lambda x: launch(x, False), contiguous=True)
declare("allocating", lambda x: launch(x.new_empty_strided(x.shape, x.stride()).copy_(x), True))
"""
GAP = "offsets past 2^31 in x"


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    file = shared_kernfuzz.write(KERNELS)
    flags = ("--max-findings", 1, "--workers", 1, "--device", "cpu", "--engine", "sampler")
    return shared_kernfuzz("run", file, "--cases", 30, *flags)


def test_the_last_row_is_past_32_bits_and_the_stride_is_not():
    for rows in VAST_ROWS:
        stride = placement("vast", (rows, 5)).strides[0]
        assert stride < 2**31 <= stride * (rows - 1) < 2**32


def test_a_wrap_that_the_declared_sizes_reach_is_a_finding(run):
    finding = run.finding("narrow")
    assert finding["kind"] == "out-of-bounds" and "a 32-bit offset has wrapped" in finding["message"]
    assert finding["needs"] == ["x spanning over 2^31 elements"]
    wide = run.target("wide")
    assert wide["status"] == "passed" and not wide["warnings"] and GAP not in str(wide["unexamined"])


def test_a_wrap_beyond_the_declared_sizes_is_a_warning(run):
    small = run.target("small")
    assert small["status"] == "passed" and "a 32-bit offset into x wraps at" in str(small["warnings"])
    assert not run.target("small_and_wide")["warnings"] and GAP not in str(small["unexamined"])


@pytest.mark.parametrize("name", ["copying", "dense_only", "allocating"])
def test_a_pass_says_so_if_no_launch_met_a_vast_array(run, name):
    target = run.target(name)
    assert target["status"] == "passed" and GAP in str(target["unexamined"]), run.output


def test_a_saved_wrap_passes_only_if_a_launch_meets_the_array(run, shared_kernfuzz):
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    finding = corpus.load(corpus.find(run.finding("narrow")["id"]))
    assert finding.victim.case.recipe.vast == "x"
    statuses = [_judged(None, finding, [Verdict(Outcome.PASSED, vast=met)])[0] for met in (True, False)]
    assert statuses == ["passed", "skipped"]
