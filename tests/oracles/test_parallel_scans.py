"""A parallel scan multiplies its decays first, and autodiff multiplies its gradients out."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles

torch = pytest.importorskip("torch")


def states(a, u, h0):
    out = []
    for decay, term in zip(a, u, strict=True):
        out.append(h0 := decay * h0 + term)
    return out


def in_parallel(a, u, h0):
    """Products of decays are flushed to zero, as XLA and TPUs flush them."""
    for shift in (2**n for n in range((len(a) - 1).bit_length())):
        u = torch.cat([u[:shift], a[shift:] * u[:-shift] + u[shift:]])
        a = torch.cat([a[:shift], a[shift:] * a[:-shift]])
        a = a * (a >= 2.0**-126)
    return a * h0 + u


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "steps", "decay", "start"),
    [("float32", 12, 4.6e-4, 4096), ("float32", 2, 2.0**-64, 2.0**70), ("float16", 3, 2.0**-9, 4096)],
)
def test_decays_may_underflow_before_they_meet_a_large_state(dtype, steps, decay, start, last):
    given = {"a": np.full((steps, 8), decay), "u": np.zeros((steps, 8)), "h0": np.full(8, start)}
    inputs = {name: oracles.round_to(values, dtype) for name, values in given.items()}
    kept = -1 if last else slice(None)
    truth = (lambda **named: states(**named)[-1]) if last else (lambda **named: np.stack(states(**named)))
    expected = oracles.evaluate(truth, inputs, dtype=dtype).outputs["out"]
    got = in_parallel(*map(torch.from_numpy, inputs.values())).numpy()
    comparison = oracles.compare(got[kept], expected)
    assert (comparison.failed, comparison.allowances) == (False, ("regrouped product",))
    got[-1] = got[-2] if dtype == "float16" or steps == 2 else 1e-20
    assert oracles.compare(got[kept], expected).failed


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_decays_gradient_may_be_multiplied_out(dtype):
    random, used = np.random.default_rng(0), 0
    for _ in range(20):
        given = {"a": random.random((7, 64)), "u": random.normal(size=(7, 64)), "h0": random.normal(size=64)}
        inputs = {name: oracles.round_to(values, dtype) for name, values in given.items()}
        upstream = oracles.round_to(random.normal(size=(7, 64)), dtype)
        a, *rest = map(torch.from_numpy, inputs.values())
        in_parallel(a.requires_grad_(), *rest).backward(torch.from_numpy(upstream))
        evaluation = oracles.evaluate(
            lambda **named: np.stack(states(**named)), inputs, dtype=dtype, wrt=["a"]
        )
        expected, got = evaluation.gradients({"out": upstream})["a"], a.grad.numpy()
        comparison = oracles.compare(got, expected)
        assert not comparison.failed
        assert oracles.compare(got * (1 + 64 * np.finfo(dtype).eps), expected).failed
        used += "cancelled state" in comparison.allowances
    assert used


def test_a_format_of_little_range_does_not_excuse_ordinary_errors():
    inputs = {"a": np.full((4, 8), 0.5, "f"), "u": np.ones((4, 8), "f"), "h0": np.ones(8, "f")}
    precision = oracles.Precision(compute=oracles.Format(6, 20))
    evaluation = oracles.evaluate(
        lambda **named: states(**named)[-1], inputs, dtype="float32", precision=precision
    )
    expected = evaluation.outputs["out"]
    assert [oracles.compare(np.float32(expected.value * by), expected).failed for by in (1, 1.1)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("matmul", "allowed"), [("tf32", True), (None, False)])
def test_a_states_last_term_may_be_truncated_after_a_decay_just_under_one(expect, passes, matmul, allowed):
    def last_state(k, v, g):
        return states(np.exp(g), [np.outer(*pair) for pair in zip(k, v, strict=True)], np.zeros((1, 1)))[-1]

    expected = expect(last_state, [[0], [0], [2]], [[0], [0], [4]], [-1, -1, 0], matmul=matmul)
    assert passes(8 * (1 - 2.0**-11), expected) == allowed
    assert not passes(7.9, expected)
