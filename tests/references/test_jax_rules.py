"""Each rule of `kf.from_jax` against jax itself in float64: values, and gradients where jax has them."""

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ad_checkpoint, lax, nn
from jax.scipy.linalg import cholesky, solve_triangular

import kernfuzz as kf
from kernfuzz.backends.jax_truth.table import RULES
from kernfuzz_oracles import evaluate, is_float

RNG = np.random.default_rng(0)
INPUTS = {
    "x": RNG.normal(size=(4, 6)),
    "y": RNG.uniform(0.2, 0.9, size=(4, 6)),
    "image": RNG.normal(size=(2, 4, 5, 6)),
    "w": RNG.normal(size=(6, 2, 2, 3)),
    "n": RNG.integers(-40, 40, size=(4, 6), dtype=np.int32),
    "rows": np.array([3, -1, 0, 9, 3, -7], np.int32),
}


def functions(x, y, **_):
    of_any = (lax.exp, lax.exp2, lax.expm1, lax.logistic, lax.erf, lax.erfc, lax.sin, lax.cos, lax.atan)
    of_any += (lax.sinh, lax.cosh, lax.tanh, lax.asinh, lax.cbrt, lax.square, lax.neg, lax.abs)
    of_fractions = (lax.sqrt, lax.rsqrt, lax.log, lax.log1p, lax.tan, lax.asin, lax.acos, lax.atanh)
    of_fractions += (lax.lgamma, lax.digamma)
    of_two = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.atan2, lax.max, lax.min, jnp.logaddexp)
    return [
        jnp.stack([f(x) for f in of_any] + [f(y) for f in of_fractions] + [f(x, y) for f in of_two]),
        jnp.stack([lax.acosh(1 + y), y**x, x**3, y**-2, x**0, lax.clamp(-y, x, y), x * lax.stop_gradient(x)]),
    ]


def steps(x, y, n, **_):
    halves = n / 2
    tests = [f(x, jnp.where(n > 0, x, y)) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)]
    return [
        jnp.stack(
            [f(3 * x) for f in (lax.floor, lax.ceil, lax.sign)] + [lax.round(halves), jnp.round(halves)]
        ),
        jnp.stack([*tests, jnp.isfinite(x / jnp.maximum(n, 0))]),
        lax.select_n(n % 3, x, y, x * y),
        (4 * x).astype(jnp.int32),
        (n * 9.0).astype(jnp.int8),
        jnp.stack([each.astype(jnp.int4).astype(jnp.int8) for each in (6 * x, n)]),
        x.astype(jnp.float8_e4m3fn).astype(x.dtype) * 0 + lax.stop_gradient(lax.reduce_precision(x, 5, 4)),
        jnp.searchsorted(jnp.linspace(-1, 1, 5), x, method="compare_all"),
        jnp.searchsorted(jnp.linspace(-1, 1, 5), x, "right", method="compare_all"),
    ]


def integers(n, **_):
    seven, two = jnp.int32(7), jnp.int32(2)
    shifts = [f(n, two) for f in (lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical)]
    bits = [n & seven, n | seven, n ^ seven, ~n, lax.population_count(n), lax.div(n, seven), n // 7, n % -7]
    bytes_ = lax.bitcast_convert_type(n, jnp.uint8)
    small = n.astype(jnp.int8)
    return [
        jnp.stack([*shifts, *bits, n**2, lax.bitcast_convert_type(bytes_, jnp.int32)]),
        *(bytes_, (n > 0).all(0), (n > 30).any(1), lax.reduce_xor(n, [1]), lax.reduce_or(n, [0]), n.max(1)),
        lax.dot(small, small.T, preferred_element_type=jnp.int32),
        n.at[1, 2:4].add(5).at[jnp.array([0, 0])].max(3),
        lax.reduce_window(n, np.int32(-(2**31)), lax.max, (2, 2), (2, 2), ((1, 0), (1, 1))),
    ]


def moves(x, y, image, **_):
    return [
        lax.reshape(image, (6, 40), (3, 0, 2, 1)),
        image.transpose(2, 0, 3, 1)[1:4:2, ::-1, None, 1],
        lax.broadcast_in_dim(x, (4, 3, 6), (0, 2)) * lax.broadcasted_iota(x.dtype, (4, 3, 6), 1),
        jnp.concatenate([*jnp.split(x, [1, 4], 1)[::-1], jnp.stack(jnp.unstack(y, axis=1)[::2], 1)], 1),
        jnp.tile(x, (2, 1)),
        jnp.diagonal(x[:, :4]),
        jnp.roll(x, 2, 1) + jnp.tril(y) + jnp.copy(jax.device_put(ad_checkpoint.checkpoint_name(x, "x"))),
        lax.optimization_barrier((x, y))[1],
        lax.pad(x, y[0, 0], [(1, -1, 2), (-2, 3, 0)]),
        jnp.pad(x, 2, "reflect"),
        lax.empty((4, 6), x.dtype).at[:].set(x),
    ]


def gathers(x, image, n, rows, **_):
    return [
        x[rows],
        image[:, rows % 4, :, rows[::-1] % 6],
        jnp.take(x, rows, 1, mode="clip"),
        x.at[rows].get(mode="fill", fill_value=2.5),
        jnp.take_along_axis(x, n % 6, 1),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, [at], [3]))(x, rows[:4]),
        lax.dynamic_slice(x, (rows[3], rows[1] - 2), (2, 2)),
        lax.dynamic_update_slice(x, image[0, 0, :2, :2], (rows[3], rows[2])),
    ]


def scatters(x, y, n, rows, **_):
    updates, apart = jnp.concatenate([y, y[:2] + 1]), jnp.array([2, 9, 0])
    return [
        *(x.at[rows].add(updates), x.at[rows].add(updates, mode="clip"), x.at[rows].subtract(updates)),
        *(x.at[rows].max(updates), x.at[rows].min(updates), x.at[apart].set(y[:3]), x.at[1:3, ::2].set(7.0)),
        x.at[apart].multiply(y[:3], unique_indices=True),
        jax.vmap(lambda row, at, new: row.at[at].add(new))(x, n % 8, y),
        jax.ops.segment_sum(x.T, rows, 4),
    ]


def reductions(x, y, image, n, **_):
    running = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
    return [
        jnp.stack([f(image, (0, 2)) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.mean, jnp.var)]),
        jnp.stack([f(x, axis % 2, reverse=axis % 3 == 0) for axis, f in enumerate(running)]),
        *(x.argmax(0), x.argmin(1), jnp.sort(x, 0), jnp.argsort(n % 3, descending=True), *lax.top_k(x, 3)),
        *(x[:0].max(0, initial=-1), n[:0].min(0, initial=3), x[:0].sum(0), x[:0].T @ y[:0], x[n[0, :0]]),
        *lax.sort([n % 2, x, y], num_keys=2),
    ]


def products(x, y, image, **_):
    square = x[:, :4] + 3 * jnp.eye(4)
    solve = lax.linalg.triangular_solve
    return [
        *(x @ y.T, x[0] @ y[1], jnp.einsum("bhij,hj->ibh", image, x), jnp.einsum("ij,kl->ikjl", x, y)),
        solve_triangular(square, y, lower=True),
        solve_triangular(square, y, trans=1, unit_diagonal=True),
        solve(square, y.T, left_side=False, lower=True),
        solve(square, y.T, left_side=False, transpose_a=True),
        *(jnp.linalg.solve(x[:, :4], y), jnp.linalg.det(x[:, :4]), *jnp.linalg.slogdet(x[:, 2:])),
        cholesky(y[:, :4] + 3 * jnp.eye(4)),
        lax.ragged_dot(x.T, image[:, :, 0], jnp.array([2, 3], jnp.int32)),
    ]


def windows(x, image, w, **_):
    conv = lax.conv_general_dilated
    last = image.transpose(0, 2, 3, 1)
    return [
        conv(image, w, (2, 1), ((1, 2), (-1, 1)), rhs_dilation=(2, 1), feature_group_count=2),
        conv(image[:, :2], w, (1, 2), ((1, 1), (2, 0)), lhs_dilation=(2, 3), batch_group_count=2),
        lax.conv_transpose(last, w.reshape(3, 2, 4, 3), (2, 2), "SAME"),
        conv(image[None], w[:, :, :, None], (1, 1, 2), "VALID"),
        jnp.convolve(x[0], x[1, :3], "same"),
        lax.reduce_window(image, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME"),
        lax.reduce_window(x, jnp.inf, lax.min, (2, 2), (1, 2), "VALID"),
        lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), ((1, 0), (2, 2)), (2, 1), (1, 2)),
    ]


def complex_numbers(x, y, **_):
    turned = lax.complex(x, y) * jnp.exp(1j * jnp.arange(6.0))
    spectrum = jnp.fft.ifft(jnp.fft.fft(turned) * jnp.conj(turned))
    return [turned.real, turned.imag, abs(spectrum), jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(y), 6)]


def layers(x, y, image, **_):
    q, k = image.transpose(0, 2, 1, 3), image.transpose(0, 2, 1, 3)[:, :, :2] ** 2
    activations = (nn.relu, nn.gelu, nn.silu, nn.softplus, nn.elu, nn.softmax, nn.log_softmax, nn.standardize)
    return [
        jnp.stack(
            [f(x) for f in activations] + [nn.gelu(x, approximate=False), nn.softmax(x, where=y > 0.3)]
        ),
        nn.logsumexp(x, 1),
        nn.one_hot(x.argmax(1), 6),
        # It takes its softmax in float32 whatever the dtype, so jax's own result is no better than that.
        1e-6 * nn.dot_product_attention(q, k, -k, is_causal=True),
    ]


def loops(x, y, rows, **_):
    def step(state, row):
        return jnp.tanh(state * y[0] + row), state.sum()

    def halve(row):
        return lax.while_loop(lambda v: abs(v).max() > 0.4, lambda v: v / 2, row)

    def choose(x):
        return lax.switch(rows[2], [jnp.sin, jnp.cos], lax.cond(x.sum() > 0, jnp.exp, jnp.tanh, x))

    return [
        *lax.scan(step, y[1], x, reverse=True),
        lax.fori_loop(0, 3, lambda i, v: v.at[i].add(v[i + 1]), x),
        lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (y, x))[1],
        *(choose(x), jax.checkpoint(choose)(y)),
        *(halve(lax.stop_gradient(x)), jax.vmap(halve)(lax.stop_gradient(x))),
        jax.grad(lambda v: (jnp.sin(v) * v).sum())(x),
    ]


def loop_of_no_steps(x, y, **_):
    """It makes the whole reference run under jit, so the other loop is traced too."""

    def step(state, row):
        return state * y[0] + row, 2 * state

    return [*lax.scan(step, y[1], x[:0]), *lax.scan(step, y[1], x, reverse=True), jnp.cumsum(x, 1)]


@jax.custom_vjp
def quantise(x, scale, levels):
    return jnp.round(x * levels) * scale, (x > 0).sum()


quantise.defvjp(
    lambda x, scale, levels: (quantise(x, scale, levels), (x, scale)),
    lambda saved, grads: (grads[0] * saved[1], (grads[0] * saved[0]).sum(0), None),
)


@jax.custom_jvp
def step_function(x):
    return (x > 0).astype(x.dtype)


step_function.defjvps(lambda tangent, _, x: tangent * nn.sigmoid(x))


def declared_gradients(x, y, n, **_):
    return [*quantise(jnp.sin(x), y[0], n), step_function(x * y) * x, jax.vmap(step_function)(x)]


REFERENCES = [functions, steps, integers, moves, gathers, scatters, reductions, products, windows]
REFERENCES += [complex_numbers, layers, loops, loop_of_no_steps, declared_gradients]
QUICKLY = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False
FLOATS = [name for name, array in INPUTS.items() if is_float(array.dtype)]


def by_jax(reference, upstream):
    """One compilation for all the results and gradients."""

    def both(floats, inputs):
        def loss(floats):
            results = reference(**inputs | floats)
            return sum((results[at] * grad).sum() for at, grad in upstream.items()) + 0.0, results

        return jax.grad(loss, has_aux=True)(floats)

    with jax.enable_x64(True):
        arguments = ({name: INPUTS[name] for name in FLOATS}, INPUTS)
        compiled = jax.jit(both).lower(*arguments).compile(QUICKLY)
        return jax.tree.map(np.asarray, compiled(*arguments))


@pytest.mark.parametrize("reference", REFERENCES)
def test_values_and_gradients_are_those_of_jax(reference):
    truth = evaluate(kf.from_jax(reference), INPUTS, dtype="float64", wrt=FLOATS)
    values = [each.value for each in truth.outputs.values()]
    rng = np.random.default_rng(1)
    upstream = {at: rng.normal(size=each.shape) for at, each in enumerate(values) if is_float(each.dtype)}
    gradients, results = by_jax(reference, upstream)
    assert not truth.doubt
    for at, (ours, theirs) in enumerate(zip(values, results, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), at
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-11, err_msg=f"result {at}")
    for name, ours in truth.gradients({f"out{at}": grad for at, grad in upstream.items()}).items():
        np.testing.assert_allclose(ours.value, gradients[name], rtol=1e-9, atol=1e-10, err_msg=name)


def without_values(x, **_):
    """Steps that leave nothing to compare."""
    jax.debug.print("{}", x)
    jax.debug.callback(print, x)
    return lax.with_sharding_constraint(x, jax.sharding.SingleDeviceSharding(jax.devices()[0]))


def test_every_rule_is_exercised(monkeypatch, capsys):
    used = set()

    def noting(name, function):
        return lambda *operands, **params: used.add(name) or function(*operands, **params)

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, attrs.evolve(rule, function=noting(name, rule.function)))
    for reference in REFERENCES:
        kf.from_jax(reference)(**INPUTS)
    np.testing.assert_array_equal(kf.from_jax(without_values)(**INPUTS), INPUTS["x"])
    assert set(RULES) - used == set()
    assert capsys.readouterr().out == ""
