"""Ordinary numpy keeps its values when it is followed, gets a telling budget, and has right gradients."""

import math
from math import exp as imported_exp

import numpy as np
import pytest
import scipy.linalg
import scipy.special  # noqa: F401 (named in FORMULAS)
from numpy import zeros
from numpy.lib.stride_tricks import sliding_window_view  # noqa: F401 (named in FORMULAS)

import kernfuzz_oracles as oracles

ROWS = np.array([2, 0, 2, 3, 2])
ORDER = np.array([[4, 0, 1], [2, 2, 3], [0, 1, 2], [3, 1, 0]])
MASK = np.arange(20).reshape(4, 5) % 3 > 0
VECTORIZED_ERF = np.vectorize(math.erf)


def scatter_loop(x, y):
    out = np.zeros((4, 4), dtype=x.dtype)
    for row, update in zip(ROWS, x.T, strict=True):
        out[row] += update * y[0, 0]
    return out


def diagonal_state(x, y):
    state, out = np.zeros(5, complex), np.zeros((4, 5), complex)
    for step, row in enumerate(x):
        state *= np.exp(-0.1 + 1j * y[0])
        state += row
        out[step] = state
    return out.real


def scatter_at(x, y):
    out = zeros((4, 4), np.float32)
    np.add.at(out, ROWS, x.T)
    np.subtract.at(out, (ROWS, 1), y[0])
    return out


def other_at(x, y):
    np.maximum.at(x, (ROWS, ROWS), y[0])
    np.multiply.at(x, (ROWS, 1), y[1])
    return x


def aliasing_views(x, y):
    out = np.empty_like(x)
    out[:] = y
    row, column, flat = out[1], out.T[2], out.reshape(-1)
    before = out * 2
    row += x[0]
    column *= x[:, 1]
    flat[::3] = flat[::3] ** 2
    out[2, 1:][::2] -= row[:2]
    return out + before + row


def updates_its_inputs(x, y):
    head = x[:2]
    x *= y
    x[1:] += x[:-1]
    y[MASK] = 0
    return x + y + head.sum()


def scalars_do_not_alias(x, y):
    first = total = x[0, 0]
    total += y[0, 0]
    return first * total + x


def out_and_where(x, y):
    out = np.ones(x.shape)
    np.divide(x, y, out=out, where=MASK)
    np.exp(out[0] / 100, out=out[1])
    np.sum(x, axis=0, out=out[2])
    np.copyto(out, y, where=x > 1)
    return out


def puts(x, y):
    out = np.full_like(x, 0.5)
    np.put_along_axis(out, ORDER[:, 1:], y[:, :2], axis=1)
    np.fill_diagonal(out, x[0, 0])
    np.put(out, [1, 7], y[3, :2])
    out.flat[3] = x.flat[4]
    np.putmask(out, ~MASK, x)
    return out


def online_softmax(x, y):
    highest, total = -math.inf, 0.0
    for value in x[0]:
        new = max(highest, value)
        total = total * math.exp(highest - new) + imported_exp(value - new)
        highest = new
    return np.array([math.exp(float(value) - highest) / total for value in x[0].tolist()])


def recurrence(x, y):
    state, states = np.zeros(5), []
    for step in range(len(x)):
        state = np.tanh(state * y[step] + x[step])
        states.append(state)
    return np.stack(states)


def rotary(x, y):
    angles = np.outer(np.arange(4), 10000 ** (-np.arange(0, 4, 2) / 4))
    out = x.copy()
    out[:, 0:4:2] = x[:, 0:4:2] * np.cos(angles) - x[:, 1:4:2] * np.sin(angles)
    return out


def sinusoids(x, y):
    table = np.arange(900, 904)[:, None] / 10000 ** (np.arange(5) // 2 / 2.5)
    table[:, 0::2] = np.sin(table[:, 0::2])
    table[:, 1::2] = np.cos(table[:, 1::2])
    return x * 100 + table


def strided_windows(x, y):
    padded = np.pad(x, 1)
    rows, columns = padded.strides
    return np.lib.stride_tricks.as_strided(padded, (2, 2, 3), (2 * rows, columns, rows), writeable=False)


def plain_accumulator(x, y):
    total = MASK.astype(float)
    total += x
    return total


def masked_branches(x, y):
    out = np.empty(x.shape, dtype=float)
    positive = x * y > 0
    out[positive] = np.sqrt((x * y)[positive])
    out[~positive] = y[~positive]
    return out


def helper(x):
    padded = np.zeros((6, 5), np.float64)
    padded[1:-1] = x
    return padded


def local_import(x, y):
    import numpy

    out = numpy.zeros(5)
    out[:] = x[0]
    return out


FORMULAS = """
x + y; 2 - x; x * y / 3; 1 / x; -x + abs(y); +x; x ** 2; x ** 3; x ** -1; abs(x) ** 0.3; 2.5 ** x; abs(x) ** y
x ** 5
x % y; np.fmod(x, 0.7); x // y; divmod(x, 2)[1]; np.modf(x)[0]; np.frexp(x)[0]; np.square(x); np.reciprocal(x)
np.float_power(abs(x), 1.5)
np.exp(x); np.exp2(x); np.expm1(x); np.log(abs(x)); np.log2(abs(x)); np.log10(abs(x)); np.log1p(abs(x))
np.sqrt(abs(x)); np.cbrt(x)
np.sin(x); np.cos(x); np.tan(x); np.sinh(x); np.cosh(x); np.tanh(x); np.arctan(x); np.arcsinh(x)
np.arctan2(x, y); np.hypot(x, y)
np.arcsin(x / 9); np.arccos(x / 9); np.arctanh(x / 9); np.arccosh(1.5 + x * x); np.deg2rad(x); np.degrees(x)
np.sinc(x)
np.logaddexp(x, y); np.logaddexp2(x, y); np.logaddexp.reduce(x, 1); np.logaddexp.accumulate(x, 1)
np.ldexp(x, 3); np.copysign(x, y)
1 / (1 + np.exp(-x)); x / (1 + np.exp(-x)); np.exp(x) / (np.exp(x) + 1); (np.exp(x) - 1) / (np.exp(x) + 1)
np.log(1 + np.exp(x))
oracles.erf(x); VECTORIZED_ERF(x); np.vectorize(math.tanh)(x)
np.vectorize(lambda v: v * v if v > 0 else -v)(x)
np.frompyfunc(math.erf, 1, 1)(x).astype(np.float64); math.sqrt(abs(x).sum()) * y; math.log(abs(x[0, 0]), 2)
math.fsum(x[0])
scipy.special.erf(x); scipy.special.erfc(x); scipy.special.expit(x); scipy.special.ndtr(x)
scipy.special.xlogy(x, abs(y))
scipy.special.softmax(x, axis=-1); scipy.special.log_softmax(x, axis=0); scipy.special.logsumexp(x, axis=1)
scipy.special.log_expit(x)
np.maximum(x, y); np.minimum(x, 0); np.fmax(x, y); np.clip(x, -0.5, y); x.clip(min=0); np.clip(x, None, 1)
np.heaviside(x, 0.5) * y
np.floor(x) + y; np.ceil(x) * y; np.round(x, 1) + y; x.round() * y; np.trunc(x) * y; np.sign(x) * y
(x * 9).astype(np.int32) * y
np.where(x > y, x, 0.1 * y); x * (y > 0); x * ((x > 0) & ~(y > 1) | MASK)
np.select([x > 1, x < 0], [x, y], 2); np.choose(MASK, [x, y])
np.nan_to_num(x); np.where(np.isfinite(x) & ~np.isnan(y), x, 0); x[x > 0].sum(); x[np.where(y > 0)]
x[np.nonzero(y > 0)]; np.where(MASK, 0, -1.5) + x
x.sum(); x.sum(0); np.sum(x, (0, 1), keepdims=True); x.sum(1, where=MASK, initial=2); np.add.reduce(x); sum(x)
np.sum([x, y], axis=0)
x.mean(-1); np.mean(x, 1, where=MASK); x.var(1); np.var(x, ddof=1); x.std(0, keepdims=True)
np.average(x, 1, abs(y[0])); np.cov(x)
x.prod(1); np.cumprod(x, 1); x.cumsum(); np.cumsum(x, 0); np.add.accumulate(x, 1); np.maximum.accumulate(x, 1)
np.diff(x, 2, prepend=0)
x.max(); x.min(1); np.max(x, 0, initial=0.3); np.ptp(x, 1); max(x[0]); min(x[0, 0], 0.5, y[0, 0])
np.add.reduceat(x, [0, 3, 2], axis=1)
np.nansum(np.where(MASK, x, np.nan), 1); np.nanmean(np.where(MASK, x, np.nan), 1)
np.nanmax(np.where(MASK, x, np.nan), 1); np.nanstd(x, 0)
np.median(x, 1); np.median(x); np.quantile(x, [0.3, 0.9], axis=1); np.percentile(x, 40); np.trace(x)
np.count_nonzero(x > 0) * y
np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True); np.linalg.norm(x, 1)
np.linalg.norm(x[0], np.inf); np.linalg.norm(x, 3, 0)
np.sort(x); np.sort(x, 0)[::-1]; np.take_along_axis(y, np.argsort(-x), 1); y[np.arange(4), x.argmax(1)]
np.partition(x, 2)[:, 2]; y.flat[x.argmin()]
x @ y.T; x[0] @ y.T; x @ y[0]; x[0] @ y[0]; MASK @ x.T; np.matmul(x[:, None], y.T); x.dot(y.T)
np.dot(x, np.stack([y.T, x.T])); np.dot(2, x)
np.inner(x, y); np.outer(x, y[0]); np.vdot(x, y); np.vecdot(x, y); np.tensordot(x, y)
np.tensordot(x, y, ([0], [0])); np.kron(x, y[0])
np.einsum("ij,kj->ik", x, y); np.einsum("ij,ij", x, y); np.einsum("...j,...j->...", x, y[0])
np.einsum("ij->j", x); np.einsum("ji", x)
np.einsum("ii->i", x[:, :4]); np.einsum("ij,kj,kl->li", x, y, x, optimize=True); np.einsum("i,j", x[0], y[0])
np.einsum("ij,kl->i", x, y)
np.einsum(x, [0, 1], y, [2, 1], [2, 0]); np.linalg.multi_dot([x, y.T, x[:, 0]]); np.multiply.outer(x[0], y)
np.cross(x[:, :3], y[:, :3])
np.convolve(x[0], y[0, :2]); np.convolve(x[0, :4], y[0], "same"); np.correlate(x[0], y[0, :3])
np.correlate(x[0, :2], y[0], "full"); np.polyval(y[0], x)
np.bincount(ROWS, weights=x[0], minlength=6); np.apply_along_axis(np.cumsum, 0, x); x[ROWS]
x[ROWS, ::-1][:, None]; x[..., [1, 1]]; x[MASK]
x.T; x.mT; x.reshape(2, -1); x.reshape((10, 2), order="F"); x.T.ravel(); x.flatten(); np.squeeze(x[:1])
np.expand_dims(x, 1); x.swapaxes(0, 1)
np.moveaxis(x, 0, 1); np.transpose(x, (1, 0)); np.flip(x); np.rot90(x); np.roll(x, 2, 1); np.tile(x, (2, 1))
x.repeat(2, axis=0); np.delete(x, 1, 0)
np.broadcast_to(x, (3, 4, 5)); np.broadcast_arrays(x[0], y)[0]; np.atleast_3d(x); np.diagonal(x)
np.diag(x[0]); np.tril(x); np.triu(x, 1)
np.concatenate([x, y, MASK], 1); np.stack((x, y), -1); np.hstack([x[0], 1.5]); np.vstack([x, y[0]])
np.block([[x, y], [y, x]]); np.append(x, y[0, 0])
np.split(x, 2)[1]; np.array_split(x, 2, axis=1)[0]; np.insert(x, 1, y[0], 0); np.meshgrid(x[0], y[1])[1]
np.take(x, ROWS, 1); np.compress(MASK[0], x, 1)
np.pad(x, 1); np.pad(x, ((0, 1), (2, 0)), constant_values=0.3); np.pad(x, 2, "reflect")
np.pad(x, 1, mode="edge"); np.pad(x, 6, "wrap")
sliding_window_view(x, (2, 2)).max((-1, -2))
np.lib.stride_tricks.sliding_window_view(x, 3, axis=1) @ y[0, :3]; helper(x)
np.asarray(x, dtype=np.float32) * y; np.array([x[0], y[1]]); np.array([[x[0, 0], 1], [2.5, y[0, 0]]])
np.ascontiguousarray(x.T); np.float32(x[0, 0]) * y
x.astype(float); x.astype("float32", copy=False); np.full((2, 2), x[0, 0]); np.eye(4) @ x
x * np.tril(np.ones((4, 5))); x[0, 0].item() * y; x.item(3)
x * np.linalg.inv(np.eye(5) * 2)[0, 0]; x * np.finfo(np.float32).eps
x if isinstance(x, np.ndarray) and x.dtype != np.int32 else y; x[:0].sum(0) + y
np.searchsorted(np.cumsum(abs(y[0])), x) * y; np.digitize(x / 3, [0.5, 0, -0.1]) * y; len(np.argwhere(x)) * y
np.linalg.inv(x[:, :4] + 4 * np.eye(4)); np.linalg.solve(x[:, :4] + 4 * np.eye(4), y)
np.linalg.solve(x[:, :4] + 4 * np.eye(4), y[:, 0]); np.linalg.matrix_power(x[:, :4] + 4 * np.eye(4), -3)
np.linalg.solve(np.stack([x[:, :4], y[:, :4]]) + 4 * np.eye(4), x); scipy.linalg.inv(x[:, 1:] + 4 * np.eye(4))
scipy.linalg.solve_triangular(x[:, :4], y, lower=True, unit_diagonal=True)
np.linalg.det(x[:, :4]); np.linalg.slogdet(y[:, :4]).logabsdet; np.linalg.cholesky(x @ x.T + np.eye(4))
scipy.linalg.cho_solve(scipy.linalg.cho_factor(x @ x.T + np.eye(4)), y); scipy.linalg.det(y[:, :4])
scipy.special.gammaln(x * 9); scipy.special.digamma(x * 9); scipy.special.betaln(abs(x), abs(y))
scipy.linalg.solve_triangular(x[:, :4] + 4 * np.eye(4), y, trans="T")
((x + 1j * y) * np.exp(1j * np.arange(1, 6) / 7)).imag; abs(x + 1j * y); np.angle((x - 2j) / (y + 1j))
(x[:, :4].astype(np.float64).view(np.complex128) * np.exp(0.3j)).view(np.float64)
np.real((x + 1j * y) @ np.conj(y - 1j * x).T); np.exp(x * (0.1 + 0.7j)).real; ((x + 1j) ** 2).sum(0).imag
np.einsum("ij,kj->ik", x + 1j * y, y * (1 + 2j)).imag; np.concatenate([x * 1j + y, y]).T.real
np.where(MASK, x * (1 + 2j), y).real; np.log(x + 1j * y).real; diagonal_state(x, y)
np.fft.irfft(np.fft.rfft(x, 10) * np.fft.rfft(y, 10))[:, :9]
np.fft.fft(x + 1j * y, axis=0, norm="ortho").imag
np.fft.ifft(np.fft.fft(x) * y, 3).real; abs(np.fft.rfft2(x)); np.fft.irfft(x + 1j * y, 7, norm="forward")
np.fft.irfftn(np.fft.rfftn(x) * y[:, :3], (4, 5), (0, 1)); np.fft.fft2(x, norm="forward").real
np.interp(x, [-1, 0.2, 1], y[0, :3]); x * (np.array(1.0, np.float32).view(np.uint32) + 1).view(np.float32)
"""
TRUTHS = {
    formula.strip(): eval(f"lambda x, y: {formula}")
    for line in FORMULAS.strip().splitlines()
    for formula in line.split(";")
}
TRUTHS |= {
    truth.__name__: truth
    for truth in (
        *(scatter_loop, scatter_at, other_at, aliasing_views, updates_its_inputs, scalars_do_not_alias),
        *(out_and_where, puts, online_softmax, recurrence, rotary, plain_accumulator, masked_branches),
        *(local_import, sinusoids, strided_windows),
    )
}
# These lower their own precision when they run as plain numpy.
NARROWING = ("float32", "scatter_at")


def inputs(dtype):
    generator = np.random.default_rng(5)
    arrays = {name: generator.normal(size=(4, 5)).astype(np.float32).astype(dtype) for name in "xy"}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def plainly(truth, arrays):
    return np.asarray(truth(**{name: array.copy() for name, array in arrays.items()}))


@pytest.mark.parametrize("name", TRUTHS)
def test_a_followed_truth_has_numpys_values_and_a_budget_that_tells_right_from_wrong(name):
    truth = TRUTHS[name]
    expected = oracles.evaluate(truth, inputs(np.float32), dtype="float32").outputs["out"]
    wanted = plainly(truth, inputs(np.float64))
    assert expected.value.shape == wanted.shape
    narrow = any(word in name for word in NARROWING)
    np.testing.assert_allclose(expected.value, wanted, rtol=1e-6 if narrow else 1e-11, atol=1e-14)
    honest = oracles.compare(plainly(truth, inputs(np.float32)).astype(np.float32), expected)
    assert not honest.failed
    assert honest.judged == honest.elements
    assert oracles.compare((wanted * 1.001).astype(np.float32), expected).failed


@pytest.mark.parametrize("name", TRUTHS)
def test_the_gradient_is_the_slope_of_the_truth(name):
    truth, arrays = TRUTHS[name], inputs(np.float64)
    evaluation = oracles.evaluate(truth, arrays, dtype="float64", wrt=("x", "y"))
    generator = np.random.default_rng(6)
    grad_out = generator.normal(size=evaluation.outputs["out"].value.shape)
    gradients = evaluation.gradients({"out": grad_out})
    for key, gradient in gradients.items():
        step = generator.normal(size=(4, 5)) * 1e-7
        above, below = (
            oracles.evaluate(truth, arrays | {key: arrays[key] + sign * step}, dtype="float64")
            .outputs["out"]
            .value
            for sign in (1, -1)
        )
        slope = ((above - below) * grad_out).sum() / 2
        assert (gradient.value * step).sum() == pytest.approx(slope, rel=1e-4, abs=1e-13)
        # A gradient may be rounded where its value is, and digamma's has float32's series in torch.
        share = 1e-6 if "float32" in name or "digamma" in name else 1e-9
        assert gradient.radius is None or (gradient.radius <= share * (1 + abs(gradient.value))).all()
