"""What a jax reference means as a truth: its constants, casts, branches and refusals."""

import inspect
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import kernfuzz as kf
from kernfuzz_oracles import Discard, Unfollowable, compare, evaluate, round_to

X = np.random.default_rng(0).normal(size=(3, 8))
FLOAT32 = kf.Precision(compute="float32")


def expected(reference, dtype="float32", x=X, precision=None, **others):
    inputs = {"x": round_to(x, dtype), **others}
    return evaluate(kf.from_jax(reference), inputs, dtype=dtype, precision=precision).outputs["out"]


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_the_truth_has_the_signature_and_takes_options_as_they_are():
    @jax.jit(static_argnames="mode")
    def reference(x, *, mode="double"):
        return {"z": 2 * x if mode == "double" else x, "a": None}

    truth = kf.from_jax(reference)
    assert (truth.__name__, inspect.signature(truth)) == ("reference", inspect.signature(reference))
    result = truth(X, mode="double")
    assert list(result) == ["z", "a"] and type(result["z"]) is np.ndarray and (result["z"] == 2 * X).all()
    with pytest.raises(kf.DeclarationError, match="from_jax takes a function, not 3"):
        kf.from_jax(3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_constants_are_not_rounded(dtype):
    def reference(x):
        wide = x.astype(jnp.float32) + 1e-6
        return wide / math.sqrt(3) + x / 1001 + x * np.sqrt(np.arange(8.0)) + x / jnp.sqrt(7) + jax.nn.gelu(x)

    x = round_to(X, dtype).astype(np.float64)
    gelu = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    exact = (x + 1e-6) / math.sqrt(3) + x / 1001 + x * np.sqrt(np.arange(8.0)) + x / math.sqrt(7) + gelu
    np.testing.assert_allclose(expected(reference, dtype).value, exact, rtol=1e-13)


def test_a_constant_that_the_reference_rounds_itself_may_be_either():
    def reference(x):
        return x * jnp.asarray(0.1, x.dtype)

    truth, x = expected(reference, "bfloat16", precision=FLOAT32), round_to(X, "bfloat16").astype(np.float32)
    for factor, fails in ((0.1, False), (float(ml_dtypes.bfloat16(0.1)), False), (0.102, True)):
        assert compare(x * np.float32(factor), truth).failed == fails


def test_the_reference_sees_the_dtypes_that_it_would_in_jax():
    def reference(x, n):
        seen.extend([x.dtype, (x * 2.0).dtype, (x + x.astype(jnp.float32)).dtype, n.dtype, (n / 2).dtype])
        state, _ = lax.scan(lambda state, row: (state + row, None), jnp.zeros(8, jnp.float32), x)
        return jnp.where(lax.dynamic_slice(x, (n, 0), (1, 8)) > 0, state, jnp.finfo(x.dtype).min)

    seen = []
    assert expected(reference, "float16", n=np.array(1)).value.min() == -65504
    assert seen == ["float16", "float16", "float32", "int32", "float32"]
    masked = jax.vmap(lambda x: jnp.where(x > 0, x, jnp.finfo(x.dtype).min))
    assert expected(masked).value.min() == np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("dtype", "reference"),
    [
        ("float32", lambda x: jnp.exp(x).astype(jnp.bfloat16).astype(jnp.float32)),
        ("float32", lambda x: jnp.exp(jnp.round(x * 64).astype(jnp.bfloat16) * 0 + x.astype(jnp.bfloat16))),
        ("bfloat16", lambda x: jnp.exp(x.astype(jnp.float32)).astype(x.dtype)),
    ],
)
def test_a_cast_to_16_bits_permits_a_rounding_and_does_not_demand_one(dtype, reference):
    exact = np.exp(round_to(X, dtype).astype(np.float32))
    rounded = round_to(exact, "bfloat16").astype(np.float32)
    permitted = expected(reference, dtype, precision=FLOAT32)
    assert not compare(exact, permitted).failed and not compare(rounded, permitted).failed
    assert compare(rounded, expected(lambda x: jnp.exp(x), dtype, precision=FLOAT32)).failed


@pytest.mark.parametrize("narrow", ["float8_e4m3fn", "int8"])
def test_a_cast_to_fp8_or_an_integer_is_part_of_the_op(narrow):
    truth, x = expected(lambda x: (9 * x).astype(narrow).astype(x.dtype)), 9 * X.astype(np.float32)
    assert not compare(x.astype(narrow).astype(np.float32), truth).failed
    assert compare(x, truth).failed


def test_python_may_branch_and_loop_on_data():
    def reference(x, ends):
        parts = [x[:, start:end].sum(1) for start, end in zip(ends.tolist(), ends[1:], strict=False)]
        return jnp.stack(parts) * x[x > 1].size * x[0, 0].item() if x.max() > 0 else None

    x = X.astype(np.float32).astype(np.float64)
    sums = np.stack([x[:, :3].sum(1), x[:, 3:].sum(1)])
    np.testing.assert_allclose(
        expected(reference, ends=np.array([0, 3, 8])).value, sums * (x > 1).sum() * x[0, 0]
    )


def test_a_branch_that_rounding_could_tip_is_not_judged():
    def reference(x):
        return x if (x[0, 0] / 3) * 3 > x[0, 0] else -x

    doubt = evaluate(kf.from_jax(reference), {"x": X.astype(np.float32)}, dtype="float32").doubt
    assert line_of(reference).endswith(doubt) and doubt


def test_a_tie_leaves_only_its_own_row_unjudged():
    def routed(x):
        weights, experts = lax.top_k(x, 2)
        return jnp.zeros_like(x).at[jnp.arange(3)[:, None], experts].set(weights)

    def chosen(x):
        return jnp.take_along_axis(jnp.cumsum(x, 1), x.argmax(1, keepdims=True), 1)

    tied = X.copy()
    tied[1, :3] = 5
    for reference in (routed, chosen):
        assert np.isinf(expected(reference, x=tied).radius).all(1).tolist() == [False, True, False]
        assert np.isfinite(expected(reference, x=tied).radius[::2]).all()


def test_any_update_may_win_a_scatter():
    truth = expected(lambda x: jnp.zeros((2, 8)).at[jnp.array([1, 0, 1])].set(x))
    for rows, fails in (([1, 0], False), ([1, 2], False), ([1, 1], True)):
        assert compare(X[rows].astype(np.float32), truth).failed == fails


def eigenvalues(x):
    return jnp.linalg.eigvalsh(x @ x.T)


def test_an_unmapped_primitive_is_refused_with_its_line_and_both_ways_out_work():
    with pytest.raises(
        Unfollowable,
        match=f"the jax primitive eigh at {line_of(eigenvalues)}. It may help .* ops. Wrap .*kf.opaque",
    ):
        expected(eigenvalues)
    right = np.linalg.eigvalsh(X @ X.T)
    plain = evaluate(kf.from_jax(eigenvalues), {"x": X}, dtype="float64", plain=True)
    np.testing.assert_allclose(plain.outputs["out"].value, right, rtol=1e-12)
    declared = expected(lambda x: 2 * kf.opaque(np.linalg.eigvalsh, rtol=1e-4)(x @ x.T))
    assert not compare(np.float32(2) * right.astype(np.float32), declared).failed
    assert compare(np.float32(2.01) * right.astype(np.float32), declared).failed


def test_the_vocabulary_takes_jax_arrays():
    def reference(x):
        kf.assume(x.sum() < 100)
        return kf.unspecified(jnp.sin(x), x > 0)

    assert (expected(reference).unspecified == (X > 0)).all()
    with pytest.raises(Discard):
        expected(reference, x=X + 100)


@pytest.mark.parametrize("plain", [False, True])
def test_a_random_reference_is_refused(plain):
    def dropout(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)

    with pytest.raises(Unfollowable, match=f"the reference is random: it calls .* at {line_of(dropout)}"):
        evaluate(kf.from_jax(dropout), {"x": X}, dtype="float64", plain=plain)


def test_a_key_that_is_never_drawn_from_is_not_random():
    def reference(x):
        return x + jax.nn.initializers.ones(jax.random.split(jax.random.key(0))[1], x.shape)

    np.testing.assert_array_equal(expected(reference, "float64").value, X + 1)


def test_a_float_that_leaves_jax_is_refused():
    def reference(x):
        return x * float(x.sum())

    with pytest.raises(Unfollowable, match=f"a Python float at {line_of(reference)}. Keep it a jax array"):
        expected(reference)


def test_jax_is_left_as_it_was_even_by_a_reference_that_raises():
    @jax.jit
    def twice(x):
        return 2 * x

    with pytest.raises(TypeError, match="incompatible shapes"):
        expected(lambda x: twice(x) + x.T)
    assert not jax.config.jax_enable_x64 and not jax.config.jax_disable_jit
    assert twice(X).dtype == "float32" and not isinstance(twice(X), jax.core.Tracer)


def test_a_faulty_kernel_is_found_and_its_twin_is_quiet(kernfuzz):
    kernfuzz.write("""
        import jax
        import jax.numpy as jnp

        COLS = kf.Dim("cols", 7, 8)

        @kf.op(x=kf.Tensor(3, COLS), weight=kf.Tensor(COLS))
        @kf.from_jax
        def rms_norm(x, weight):
            wide = x.astype(jnp.float32)
            scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)
            return (wide * scale).astype(x.dtype) * weight

        def norm(count):
            def kernel(x, weight):
                wide = x.astype(np.float32)
                size = np.sqrt(np.sum(wide * wide, -1, keepdims=True) / count(x.shape[1]) + 1e-6)
                return (wide / size * weight).astype(x.dtype)
            return kernel

        options = dict(backend="numpy", dtypes=["float32", "bfloat16"])
        right = kf.target(rms_norm, name="right", **options)(norm(lambda cols: cols))
        padded = kf.target(rms_norm, name="padded", **options)(norm(lambda cols: 8))
    """)
    run = kernfuzz("run", "kernels.py", "--cases", 30, "--workers", 1, "--max-findings", 1)
    assert run.target("right")["status"] == "passed", run.output
    assert run.finding("padded")["kind"] == "mismatch"
