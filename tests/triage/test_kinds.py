"""Each kind of finding, on a planted fault and on its correct twin."""

import pytest

from kernfuzz.corpus.store import Corpus

KERNELS = """
import ctypes, os, time

N = kf.Dim("n", 1, 600)

@kf.op(x=kf.Tensor(N))
def double(x):
    return 2 * x

@kf.op(x=kf.Tensor(N))
def total(x):
    return x.sum()

@kf.op(x=kf.Tensor(N))
def norm(x):
    return np.sqrt((x * x).sum())

def target(op=double, **options):
    return kf.target(op, backend="numpy", **options)

def beyond(x, extra):
    return np.lib.stride_tricks.as_strided(x, (len(x) + extra,), x.strides)

@target()
def good(x):
    return 2 * x

@target()
def bad_tail(x):
    y = 2 * x
    if len(x) > 128 and len(x) % 128 == 1:
        y[-1] = 0
    return y

@target(norm, dtypes=["float16"])
def bad_overflow(x):
    return np.sqrt((x * x).sum(dtype=np.float32))

@target(norm, dtypes=["float16"])
def good_overflow(x):
    return np.sqrt((x.astype(np.float32) ** 2).sum())

bad_gradient = target(name="bad_gradient", grads=["x"])(lambda x: 2 * x)
bad_gradient.backward(lambda grad_out: {"x": 2 * np.broadcast_to(grad_out[0], grad_out.shape)})
good_gradient = target(name="good_gradient", grads=["x"])(lambda x: 2 * x)
good_gradient.backward(lambda grad_out: {"x": 2 * grad_out})

def shuffled_sum(x):
    return np.cumsum(np.random.permutation(x))[-1]

bad_order = target(total, name="bad_order", deterministic=True)(shuffled_sum)
good_order = target(total, name="good_order")(shuffled_sum)

CACHE = {}

@target()
def bad_cache(x):
    return CACHE.setdefault(x.shape, 2 * x).copy()

@target()
def good_cache(x):
    return CACHE.setdefault(x.tobytes(), 2 * x).copy()

@target()
def bad_pointer_cache(x):
    if CACHE.get("x") is not x:
        CACHE.update(x=x, y=2 * x)
    return CACHE["y"].copy()

SCRATCH = np.zeros(600, np.float32)

@target()
def bad_shared_result(x):
    return np.multiply(x, 2, out=SCRATCH[: len(x)])

@target()
def good_shared_result(x):
    return np.multiply(x, 2, out=SCRATCH[: len(x)]).copy()

TUNED = set()

@target()
def bad_first_call(x):
    trials = 1 if len(x) in TUNED else 3
    TUNED.add(len(x))
    return 2 * x * trials

BUILT = set()

@target(contiguous=True)
def bad_first_crash(x):
    if len(x) not in BUILT and x.ctypes.data % 16:
        os.abort()
    BUILT.add(len(x))
    return 2 * x

def bad_ring(x, state):
    state.append(x)
    return 2 * x if len(state) % 4 else 2 * x + 1

target(setup=lambda: [])(bad_ring)

@kf.op(x=kf.Tensor(N))
def positive(x):
    return x > 0

def bad_flags(x, start=np.empty):
    flags = start(len(x), bool)
    flags[x <= 0] = False
    return flags

target(positive)(bad_flags)
target(positive, name="good_flags")(lambda x: bad_flags(x, np.ones))
target(positive, name="bad_bits")(lambda x: np.empty(len(x), np.int32) & (x > 0))

@target()
def bad_empty(x):
    y = np.empty(len(x), x.dtype)
    y[: len(x) // 4 * 4] = 2 * x[: len(x) // 4 * 4]
    return y

@target()
def bad_empty_maximum(x):
    return np.fmax(np.empty(len(x), x.dtype), np.abs(2 * x)) * np.sign(x)

@target()
def good_empty(x):
    return np.multiply(x, 2, out=np.empty(len(x), x.dtype))

@target()
def bad_computed_nan(x):
    y = 2 * x
    y[64:].view(np.int32)[:] = -1
    return y

@target(buffers={"out": kf.Out(like="x")})
def bad_unwritten_buffer(x, out):
    out[:64] = 2 * x[:64]

@target(buffers={"out": kf.Out(like="x")})
def bad_overrun(x, out):
    beyond(out, int(len(x) > 7))[:] = 0
    out[:] = 2 * x

@target(buffers={"out": kf.Out(like="x")})
def good_buffer(x, out):
    out[:] = 2 * x

@target(total)
def bad_overread(x):
    return beyond(x, -len(x) % 8).sum()

@target(contiguous=True)
def bad_mutation(x):
    x *= 2
    return x

@target(mutates=["x"])
def good_mutation(x):
    x *= 2
    return x

@target()
def bad_exception(x):
    if len(x) > 300:
        raise ValueError(f"too long: {len(x)}")
    return 2 * x

@target()
def good_refusal(x):
    if not x.flags.c_contiguous:
        raise ValueError("dense only")
    return 2 * x

@target()
def bad_segfault(x):
    if len(x) > 100:
        ctypes.string_at(0)
    return 2 * x

@target()
def bad_abort(x):
    return os.abort() if len(x) == 1 else 2 * x

@target()
def bad_hang(x):
    while len(x) >= 512:
        time.sleep(1)
    return 2 * x

@target()
def good_out_of_memory(x):
    return np.empty(2**50) if len(x) > 100 else 2 * x

@target()
def bad_narrow(x):
    return (2 * x).astype(np.float16)

@target()
def bad_shape(x):
    return (2 * x)[:100]
"""

# The kind, and the least size that fails.
FAULTS = {
    "bad_tail": ("mismatch", 129),
    "bad_overflow": ("nonfinite|mismatch", 1),
    "bad_gradient": ("gradient", 2),
    "bad_order": ("nondeterministic", None),
    "bad_cache": ("stale-state", 1),
    "bad_pointer_cache": ("stale-state", 1),
    "bad_shared_result": ("stale-state", 1),
    "bad_first_call": ("stale-state", 1),
    "bad_ring": ("stale-state", 1),
    "bad_flags": ("uninitialized", 1),
    "bad_bits": ("uninitialized", 1),
    "bad_empty": ("uninitialized", 1),
    "bad_empty_maximum": ("uninitialized", 1),
    "bad_unwritten_buffer": ("uninitialized", 65),
    "bad_computed_nan": ("nonfinite", 65),
    "bad_overrun": ("out-of-bounds", 8),
    "bad_overread": ("out-of-bounds", 1),
    "bad_mutation": ("input-mutated", 1),
    "bad_exception": ("exception", 301),
    "bad_segfault": ("crash", 101),
    "bad_abort": ("crash", 1),
    "bad_first_crash": ("crash", 1),
    "bad_hang": ("hang", 512),
    "bad_narrow": ("mismatch", 1),
    "bad_shape": ("mismatch", 101),
}


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 400, "--timeout", "1s")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gives_one_minimal_finding_of_its_kind(run, name):
    kind, size = FAULTS[name]
    finding = run.finding(name)
    assert finding["kind"] in kind.split("|"), run.output
    assert size is None or finding["dims"] == {"n": size}


def test_every_correct_twin_passes_all_its_cases(run):
    twins = [target for target in run.json["targets"] if target["name"].startswith("good")]
    assert len(twins) == 12
    assert [(target["status"], target["cases"]) for target in twins] == [("passed", 400)] * 12
    assert run.code == 1


def test_the_run_goes_on_after_a_crash_and_a_hang(run):
    assert run.target("bad_segfault")["cases"] == run.target("bad_hang")["cases"] == 400
    assert "SIGSEGV" in run.finding("bad_segfault")["message"]
    assert "SIGABRT" in run.finding("bad_abort")["message"]


def test_a_crash_that_an_earlier_call_cures_needs_to_be_the_first_call(run):
    assert run.finding("bad_first_crash")["needs"] == ["x unaligned", "to be the first call"]
    assert "history" in run.finding("bad_segfault")["does_not_need"]


def test_a_saved_crash_names_its_line_without_the_projects_path(run, shared_kernfuzz):
    corpus = Corpus(shared_kernfuzz.path / "corpus")
    assert 'File "kernels.py", line' in corpus.load(corpus.find(run.finding("bad_abort")["id"])).log


def test_refusals_memory_and_reordering_are_shown_and_are_no_findings(run):
    assert run.target("good_refusal")["refused"]["x stepped"] > 0
    assert run.target("good_out_of_memory")["left_out"]["out of memory"] > 0
    assert "legal reordering" in run.target("good_order")["notes"][0]
    assert run.target("good")["notes"] == []


def test_a_finding_says_where_it_is_wrong_and_what_it_needs(run):
    finding = run.finding("bad_tail")
    assert finding["explanation"] == ["wrong only in the last element, and it is zero"]
    assert finding["needs"] == ["n just past a multiple of 128"]
    assert finding["does_not_need"] == ["layout", "scale", "history"]
    assert "it is unwritten" in run.finding("bad_unwritten_buffer")["explanation"][0]
    assert run.finding("bad_computed_nan")["explanation"] == ["wrong only in the last element"]


def test_stale_data_is_traced_to_an_input_of_the_earlier_call(run):
    for name in ("bad_cache", "bad_pointer_cache"):
        assert run.finding(name)["history"] == [name]
        assert f"stale: computed from x of call 1 ({name})" in run.finding(name)["explanation"]
    assert run.finding("bad_first_call")["needs"] == ["to be the first call"]


def test_every_saved_case_fails_replay_until_its_kernel_is_fixed(run, shared_kernfuzz):
    before = shared_kernfuzz("replay", "kernels.py", "--timeout", "1s")
    assert before.code == 1
    # A failure that is left to chance may escape one replay in a few hundred.
    passed = {case["target"] for case in before.json["cases"] if case["status"] != "failed"}
    assert passed <= {"bad_order"}
    assert len(before.json["cases"]) == len(FAULTS)
    shared_kernfuzz.write(
        KERNELS.replace("y[-1] = 0", "pass").replace("x.shape, 2", "x.tobytes(), 2"), "fixed.py"
    )
    assert shared_kernfuzz("replay", "fixed.py::bad_tail", "fixed.py::bad_cache").code == 0


BOUNDED = """
@kf.op(x=kf.Tensor(4, dtype="uint8", low=120, high=129))
def total(x):
    return x.astype(int).sum()

@kf.target(total, backend="numpy", examples=[kf.Example()])
def kernel(x):
    if x.min() < 120:
        open("outside", "w").close()
    return x[:3].astype(int).sum() + x[0] * (x[0] != x[3]) + x[3] * (x[0] == x[3])
"""


def test_shrinking_an_example_keeps_to_the_declared_bounds(kernfuzz):
    assert kernfuzz("run", kernfuzz.write(BOUNDED), "--cases", 1).finding("kernel")["kind"] == "mismatch"
    assert not (kernfuzz.path / "outside").exists()


NARROW = """
@kf.op(x=kf.Tensor(kf.Dim("rows", 1, 99), kf.Dim("cols", 1, 4)))
def doubled(x):
    return 2 * x

@kf.target(doubled, backend="numpy", examples=[kf.Example(dims={"rows": 50, "cols": 3})])
def kernel(x):
    return 2 * x + np.float32(x.shape[1] > 4 or (len(x) > 20 and x.shape[1] > 1))
"""


def test_shrinking_an_example_moves_no_size_out_of_its_dim(kernfuzz):
    assert "  x [21, 2]\n" in kernfuzz("run", kernfuzz.write(NARROW), "--cases", 1).output


def test_triage_varies_the_sizes_of_a_saved_earlier_call_too(run, shared_kernfuzz):
    triaged = shared_kernfuzz("triage", run.finding("bad_cache")["id"], "kernels.py")
    assert "  needs: an earlier call  " in triaged.output
