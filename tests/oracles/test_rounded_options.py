"""A kernel takes an option as a float32, where the truth works with it in Python."""

import math

import numpy as np
import pytest

import kernfuzz_oracles as oracles

G = np.float32(np.random.default_rng(0).normal(size=50))


def adam(g, betas, step):
    first, second = (1 - betas[0]) * g, (1 - betas[1]) * g * g
    size = math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    return {"second": second, "update": size * first / (np.sqrt(second + 1) + 1e-8)}


def in_float32(g, betas, step):
    betas, one = np.float32(betas), np.float32(1)
    first, second = (one - betas[0]) * g, (one - betas[1]) * g * g
    size = np.sqrt(one - betas[1] ** np.float32(step)) / (one - betas[0] ** np.float32(step))
    return {"second": second, "update": size * first / (np.sqrt(second + one) + np.float32(1e-8))}


def compared(got, betas, step, dtype="float32"):
    inputs = {"g": G.astype(dtype), "betas": betas, "step": step}
    outputs = oracles.evaluate(adam, inputs, dtype=dtype).outputs
    return [oracles.compare(got[name].astype(dtype), outputs[name]) for name in outputs]


@pytest.mark.parametrize("step", [1, 2, 3, 50, 5000])
@pytest.mark.parametrize("betas", [(0.9, 0.999), [0.95, 0.9999]])
def test_adam_with_its_betas_in_float32_passes(betas, step):
    second, update = compared(in_float32(G, betas, step), betas, step)
    assert not second.failed and not update.failed
    assert second.allowances == ("rounded option",)


@pytest.mark.parametrize(("betas", "step"), [((0.9, 0.999001), 3), ((0.901, 0.999), 3), ((0.9, 0.999), 4)])
def test_another_beta_or_step_fails(betas, step):
    assert any(each.failed for each in compared(in_float32(G, betas, step), (0.9, 0.999), 3))


def test_a_float64_kernel_must_keep_its_options_whole():
    got = {"second": (1 - float(np.float32(0.999))) * np.float64(G) ** 2, "update": G}
    assert compared(got, (0.9, 0.999), 1, "float64")[0].failed


def test_a_gradient_gets_the_same_room_and_no_more():
    evaluation = oracles.evaluate(
        lambda g, beta: (1 - beta) * g, {"g": G, "beta": 0.999}, dtype="float32", wrt=["g"]
    )
    expected, rest = evaluation.gradients({"out": G})["g"], 1 - np.float32(0.999)
    assert not oracles.compare(rest * G, expected).failed
    assert oracles.compare(rest * np.float32(1.001) * G, expected).failed


@pytest.mark.parametrize(
    "truth",
    [
        lambda g, share: g * (np.arange(50) < int(share * 50)),
        lambda g, share: g * (np.arange(50) < {0.8: 40}[share]),
        lambda g, share: np.concatenate([g[: int(share * 50)], np.zeros(10)]),
    ],
)
def test_a_count_that_the_option_decides_is_not_excused(truth):
    expected = oracles.evaluate(truth, {"g": G, "share": 0.8}, dtype="float32").outputs["out"]
    assert [oracles.compare(G * (np.arange(50) < kept), expected).failed for kept in (39, 40)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("beta", [0.999, 0.9999])
def test_a_bias_correction_from_the_host_need_not_cancel_the_rounding(beta):
    truth = oracles.evaluate(
        lambda g, beta: (1 - beta) * g * g / (1 - beta**1), {"g": G, "beta": beta}, dtype="float32"
    ).outputs["out"]
    got = (1 - np.float32(beta)) * G * G / np.float32(1 - beta)
    assert oracles.compare(got, truth).allowances == ("rounded option",)
    assert oracles.compare(got * np.float32(1.01), truth).failed


def test_a_root_may_overflow_only_where_a_kernel_scales_before_it():
    def excused(truth, v):
        expected = oracles.evaluate(truth, {"v": np.float32([v])}, dtype="float32").outputs["out"]
        return not oracles.compare(np.float32([0]), expected).failed

    assert excused(lambda v: 1 / (np.sqrt(v) / 0.03 + 1e-8), 7e35)
    assert not excused(lambda v: 1 / (np.sqrt(v) / 0.03 + 1e-8), 7e33)
    assert not excused(lambda v: 1e10 / (v / 0.03 + 1e-8), 7e35)
