"""Each option of a target, on a faulty kernel and on its correct twin."""

import pytest

KERNELS = """
N = kf.Dim("n", 1, 600)

@kf.op(x=kf.Tensor(N, N, low=-4, high=4))
def square(x):
    return x @ x

@kf.op(x=kf.Tensor(N))
def double(x):
    return 2 * x

@kf.op(x=kf.Tensor(N))
def running(x):
    return np.cumsum(x)

@kf.op(x=kf.Tensor(N))
def pair(x):
    return {"twice": 2 * x, "count": (x > 0).sum()}

def twins(name, op, good, bad, **options):
    options = {"backend": "numpy"} | options
    return [kf.target(op, name=f"{side}_{name}", **options)(f) for side, f in (("good", good), ("bad", bad))]

def wide_square(x):
    return (x.astype(np.float32) @ x.astype(np.float32)).astype(x.dtype)

twins("baseline", square, wide_square, lambda x: wide_square(x) * x.dtype.type(1.002), baseline=wide_square,
      inputs={"x": kf.Input(values="normal")}, dtypes=["float16"], dims={"n": kf.Dim("n", 16, 24)},
      precision=kf.Precision(accumulate="float16"))

def counted(x, slip=0):
    return {"twice": 2 * x, "count": (x > 0).sum() + slip * (len(x) > 5)}

twins("integers", pair, counted, lambda x: counted(x, 1))

for target in twins("relation", double, lambda x: 2 * x, lambda x: 2 * x * (1 + 1e-6 * (len(x) > 9)),
                    outputs={"out": kf.Output(rtol=1e-3, atol=1e-30)}):
    @target.relation
    def prefix_invariant(call, x):
        assert (call(x=x[:1]) == call()[:1]).all()

for target in twins("check", double, lambda x: 2 * x, lambda x: 2 * x + np.float32(1e-6),
                    outputs={"out": kf.Output(rtol=1e-3, atol=1e-3)}):
    @target.check
    def keeps_zeros(result, x):
        return (result[x == 0] == 0).all()

def leaky(x, state):
    state[:] = state + 2 * x
    return state.copy()

twins("state", double, lambda x, state: np.multiply(x, 2, out=state).copy(), leaky,
      setup=lambda n, dtype: np.zeros(n, dtype))

def strict(x):
    if x.ndim != 1:
        raise ValueError("one axis")
    return 2 * x

twins("raises", double, strict, lambda x: 2 * x,
      examples=[kf.Example(inputs={"x": [[1.0]]}, raises=ValueError)])
twins("example", double, lambda x: 2 * x, lambda x: 2 * x + (len(x) == 7777),
      examples=[kf.Example(dims={"n": 7777})])

def in_half(x):
    return np.cumsum(x, dtype=np.float16)

NARROW = dict(backend="numpy", dtypes=["float16"], inputs={"x": kf.Input(low=-4, high=4)})
kf.target(running, name="bad_precision", **NARROW)(in_half)
@kf.op(x=kf.Tensor(kf.Dim("n", 1, 127), low=1, high=2))
def total(x):
    return x.sum()

def whole_tiles(x):
    return x[: max(len(x) // 64 * 64, min(len(x), 64))].sum()

kf.target(total, backend="numpy", name="bad_tail", examples=[kf.Example(dims={"n": 100})])(whole_tiles)
kf.target(running, name="good_precision", precision=kf.Precision(accumulate="float16"), **NARROW)(in_half)
"""
AUTODIFF = """
@kf.op(x=kf.Tensor(kf.Dim.of("rows", 1, 3), kf.Dim.of("cols", 1, 5)))
def activation(x):
    return np.maximum(x, 0) * np.tanh(x)

declared = kf.op(**activation.inputs)(activation)

@declared.vjp
def _(grad_out, x):
    return {"x": grad_out * np.where(x > 0, np.tanh(x) + x * (1 - np.tanh(x) ** 2), 0)}

def in_torch(x, wrong):
    return x.relu() * (x.detach() if wrong else x).tanh()

def in_jax(x, wrong):
    import jax
    return jax.nn.relu(x) * jax.numpy.tanh(jax.lax.stop_gradient(x) if wrong else x)

def declare(name, op, backend, kernel):
    kf.target(op, name=f"good_{name}", backend=backend, grads=["x"])(lambda x: kernel(x, False))
    kf.target(op, name=f"bad_{name}", backend=backend, grads=["x"])(lambda x: kernel(x, True))

declare("torch", activation, "torch", in_torch)
declare("vjp", declared, "torch", in_torch)
declare("jax", activation, "jax", in_jax)
"""
EXPECTED = {
    "baseline": "root-mean-square error",
    "integers": "count = ",
    "relation": "the relation prefix_invariant fails",
    "check": "the check keeps_zeros fails",
    "state": "out[0] = ",
    "raises": "did not raise ValueError",
    "example": "out[",
    "precision": "out[",
    "torch": "grad_x[0, 0] = ",
    "vjp": "grad_x[0, 0] = ",
    "jax": "grad_x[0, 0] = ",
}


@pytest.fixture(scope="module")
def run(shared_kernfuzz):
    return shared_kernfuzz(
        "run", shared_kernfuzz.write(KERNELS + AUTODIFF), "--cases", 200, "--max-findings", 1
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_the_fault_is_found_and_its_twin_passes(run, name):
    assert EXPECTED[name] in run.finding(f"bad_{name}")["message"]
    assert run.target(f"good_{name}")["status"] == "passed", run.output


def test_kinds_follow_from_the_cause(run):
    kinds = [run.finding(f"bad_{name}")["kind"] for name in ("state", "torch", "vjp", "jax")]
    assert kinds == ["stale-state", "gradient", "gradient", "gradient"]


def test_a_state_that_is_never_cleared_is_traced_to_the_earlier_result(run):
    finding = run.finding("bad_state")
    assert finding["dims"] == {"n": 1}
    assert "stale: added to the result of call 1 (bad_state)" in finding["explanation"]


def test_a_failure_that_a_looser_precision_allows_gives_the_line_to_add(run):
    assert 'add precision=kf.Precision(accumulate="float16")' in run.output


def test_a_fault_that_only_its_shrunk_case_would_excuse_gets_no_such_advice(run):
    assert run.finding("bad_tail")["dims"] == {"n": 65}
    assert run.output.count("add precision=") == 1
