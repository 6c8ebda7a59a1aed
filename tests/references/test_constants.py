"""Constants that float32 has less exactly than by a few roundings: a reference passes against itself."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kernfuzz as kf
import kernfuzz_oracles as oracles


def mel_bank(xp, n):
    points = 700 * (10 ** (xp.linspace(0, 2840.023046708319, 42) / 2595) - 1)
    gaps, slopes = points[1:] - points[:-1], points - xp.linspace(0, 8000, n)[:, None]
    return xp.clip(xp.minimum(-slopes[:, :-2] / gaps[:-1], slopes[:, 2:] / gaps[1:]), 0, None)


TABLES = {
    "a high power": lambda xp, n: (1 - 2.0 ** (-5.0 - xp.arange(24)))[:, None] ** xp.arange(n),
    "a grid through zero": lambda xp, n: xp.linspace(-1, 1, n),
    "a grid in steps": lambda xp, n: xp.arange(n) * (2 / (n - 1)) - 1,
    "a difference that cancels": lambda xp, n: 1 - xp.exp(-xp.arange(1, n) / 3000),
    "joined, then cancelled": lambda xp, n: xp.stack([1 + xp.arange(n) / 7000] * 2).T[1:] - 1,
    "filters": mel_bank,
    "an angle that cancels": lambda xp, n: xp.sin((xp.arange(n) / 7000 + 1 - 1)[None] * 500),
}
WINDOWS = {
    "hann": torch.hann_window,
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "bartlett": torch.bartlett_window,
    "kaiser": torch.kaiser_window,
    "frequencies": torch.fft.fftfreq,
}
SIZES = (2, 7, 64, 201)


def fails(truth, got):
    expected = oracles.evaluate(truth, {"x": np.ones(1, np.float32)}, dtype="float32").outputs["out"]
    return oracles.compare(np.asarray(got, np.float32), expected).failed


@pytest.mark.parametrize("framework", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_passes_in_float32_and_fails_in_float16(name, framework):
    wrap = kf.from_torch if framework is torch else kf.from_jax
    for n in SIZES:
        truth = wrap(lambda x, n=n: x * TABLES[name](framework, n))
        assert not any(fails(truth, TABLES[name](each, n)) for each in (torch, jnp))
    assert fails(truth, np.float16(TABLES[name](framework, n)))


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_is_neither_torchs_float32_one_nor_exact(name):
    for n in SIZES:
        truth = kf.from_torch(lambda x, n=n: x * WINDOWS[name](n))
        exact = WINDOWS[name](n, dtype=torch.float64).numpy()
        assert np.array_equal(truth(np.ones(1)), exact)
        assert not fails(truth, exact)
        assert not fails(truth, WINDOWS[name](n))
    assert fails(truth, exact * (1 + 1e-5))


@pytest.mark.parametrize("framework", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize(
    "table",
    [
        lambda xp: xp.arange(8) * 0.5 - 1,
        lambda xp: xp.floor(xp.arange(8) / 3),
        lambda xp: xp.linspace(0, 2, 9),
    ],
    ids=["exact steps", "a decision", "an exact grid"],
)
def test_an_exact_table_stays_exact(framework, table):
    wrap = kf.from_torch if framework is torch else kf.from_jax
    truth, exact = wrap(lambda x: x * table(framework)), np.asarray(table(framework))
    assert not fails(truth, exact)
    assert fails(truth, np.where(exact == 0, 1e-30, exact))


def test_jax_still_takes_a_computed_constant_for_a_number():
    def reference(x):
        stop = jnp.asarray(10.0) / 3
        counts = (jnp.arange(2) / 3 * 1e30).astype(jnp.int32)
        return x * jnp.arange(0, stop), x * float(stop), x * np.asarray(stop * 3), counts

    steps, third, whole, counts = kf.from_jax(reference)(np.ones(1))
    assert (steps.tolist(), third.item(), whole.item()) == ([0, 1, 2, 3], 10 / 3, 10)
    assert counts.tolist() == [0, 2**31 - 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("framework", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize("made", ["cast", "computed"])
def test_a_constant_in_16_bits_carries_its_rounding_on(framework, dtype, made):
    def reference(x):
        steps = framework.arange(90, 97)
        narrow = steps.to if framework is torch else steps.astype
        wide = (steps / 97).to if framework is torch else (steps / 97).astype
        return x * (1 - (wide(x.dtype) if made == "cast" else narrow(x.dtype) / 97))

    wrap = kf.from_torch if framework is torch else kf.from_jax
    inputs = {"x": oracles.round_to(np.ones(7), dtype)}
    expected = oracles.evaluate(wrap(reference), inputs, dtype=dtype).outputs["out"]
    own = np.array(reference(framework.ones(7, dtype=getattr(framework, dtype))).tolist())
    assert not oracles.compare(oracles.round_to(own, dtype), expected).failed
    assert oracles.compare(oracles.round_to(own + 0.02, dtype), expected).failed


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_weights_of_a_resize_of_one_pixel_need_not_sum_to_exactly_one(mode):
    def resized(x, scale):
        return torch.nn.functional.interpolate(x.view(1, 1, 1, 1), scale_factor=scale, mode=mode)

    for scale in (1.7, 2.3, 5.9):
        truth, own = kf.from_torch(lambda x, scale=scale: resized(x, scale)), resized(torch.ones(1), scale)
        assert not fails(truth, own)
        assert fails(truth, own * (1 + 1e-4))


def test_a_cubic_resize_has_its_coordinates_error_though_its_edge_weights_pass_one():
    def resized(x):
        return torch.nn.functional.interpolate(x[None, None, None], scale_factor=1.7, mode="bicubic")

    for peak in range(190, 200):
        x = np.float32(np.arange(200) == peak)
        expected = oracles.evaluate(kf.from_torch(resized), {"x": x}, dtype="float32").outputs["out"]
        own = resized(torch.tensor(x)).numpy()
        assert not oracles.compare(own, expected).failed
    assert oracles.compare(own * np.float32(1.002), expected).failed


@pytest.mark.parametrize("name", [*TABLES, *WINDOWS, "filled"])
def test_in_a_float64_case_a_table_has_the_error_of_its_own_dtype(name):
    def reference(x):
        if name in TABLES:
            return x * TABLES[name](torch, 201)
        return x * (WINDOWS[name](201) if name in WINDOWS else torch.full((2,), 0.1))

    def rejects(got):
        expected = oracles.evaluate(kf.from_torch(reference), {"x": np.ones(1)}, dtype="float64").outputs
        return oracles.compare(got, expected["out"]).failed

    in_float32 = reference(torch.ones(1, dtype=torch.float64)).numpy()
    assert not rejects(in_float32)
    torch.set_default_dtype(torch.float64)
    try:
        assert rejects(in_float32)
        assert not rejects(reference(torch.ones(1)).numpy())
    finally:
        torch.set_default_dtype(torch.float32)
