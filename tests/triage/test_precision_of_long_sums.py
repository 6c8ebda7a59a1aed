"""A 16-bit accumulator would excuse most faults of a long sum. It is offered only where there is one."""

import pytest

KERNELS = """
N = kf.Dim("n", 1, 1500)
WIDE = kf.Precision(compute="float32")

def target(op, name, kernel, dtype, **options):
    narrowed = lambda **inputs: np.asarray(kernel(**inputs)).astype(dtype)
    kf.target(op, backend="numpy", name=name, dtypes=[dtype], **options)(narrowed)

def wide(x):
    return x.astype(np.float32)

def in_own_dtype(terms, x):
    return np.cumsum(terms.astype(x.dtype), dtype=x.dtype)[-1:]

@kf.op(x=kf.Tensor(N, low=-2, high=2))
def normed(x):
    return x / np.sqrt((x * x).mean() + 1e-3)

def normed_by(x, squares, count):
    return wide(x) / np.sqrt(wide(squares) / np.float32(count) + np.float32(1e-3))

target(normed, "stalls", lambda x: normed_by(x, in_own_dtype(wide(x) ** 2, x), len(x)), "bfloat16")
padded = lambda n: n if n <= 512 else -(-n // 64) * 64
target(normed, "counts_padding", lambda x: normed_by(x, (wide(x) ** 2).sum(), padded(len(x))), "bfloat16")

total = kf.op(x=kf.Tensor(N, low=-8, high=8))(lambda x: x.sum(keepdims=True))
target(total, "cancels", lambda x: in_own_dtype(x, x), "float16", precision=WIDE)
target(total, "adds_one_twice", lambda x: wide(x).sum(keepdims=True) + wide(x)[1024:1025].sum(), "bfloat16")

dot = kf.op(a=kf.Tensor(1, N, low=-2, high=2), b=kf.Tensor(N, 1, low=-2, high=2))(lambda a, b: a @ b)
target(dot, "drops_one", lambda a, b: wide(a)[:, :1024] @ wide(b)[:1024], "float16", precision=WIDE)

@kf.op(s=kf.Tensor(1, N, low=-4, high=4), v=kf.Tensor(N, 1, low=0, high=4))
def weighted(s, v):
    return np.exp(s) / 64 @ v

def weighted_in_half(s, v):
    return in_own_dtype(np.exp(wide(s[0])) / 64 * wide(v[:, 0]), s)[None]

LONG = [kf.Example(dims={"n": 1500})]
target(weighted, "not_the_operands", weighted_in_half, "float16", precision=WIDE, examples=LONG)
"""
ACCUMULATORS = ["stalls", "cancels", "not_the_operands"]


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz("run", shared_kernfuzz.write(KERNELS), "--cases", 300, "--max-findings", 1)


@pytest.mark.parametrize("name", [*ACCUMULATORS, "counts_padding", "adds_one_twice", "drops_one"])
def test_an_accumulator_is_offered_only_where_there_is_one(run, name):
    shown = run.output.partition(run.finding(name)["id"])[2].partition("replay:")[0]
    assert ("add precision=" in shown) == ("accumulate=" in shown) == (name in ACCUMULATORS)
