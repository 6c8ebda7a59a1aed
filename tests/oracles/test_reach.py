"""On ordinary inputs, an allowance widens only the graphs that its reason fits."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.comparison import latent
from kernfuzz_oracles.expected import ask, budget_of
from kernfuzz_oracles.truths.normalization import layer_norm


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def results(truth, dtype, **shapes):
    random = np.random.default_rng(0)
    inputs = {name: oracles.round_to(random.normal(size=shape), dtype) for name, shape in shapes.items()}
    evaluation = oracles.evaluate(truth, inputs, dtype=dtype, wrt=list(shapes))
    upstream = oracles.round_to(random.normal(size=evaluation.outputs["out"].value.shape), dtype)
    return evaluation.outputs | evaluation.gradients({"out": upstream})


def refuses(expected, factor, dtype):
    return oracles.compare(oracles.round_to(expected.value * factor, dtype), expected).failed


@pytest.mark.parametrize("name", ["out", "x", "weight"])
def test_the_means_of_a_long_float16_norm_do_not_underflow_together(name):
    expected = results(layer_norm, "float16", x=(1, 16384), weight=16384, bias=16384)[name]
    assert latent(expected) is None
    assert refuses(expected, 1.05, "float16") and not refuses(expected, 1, "float16")


def test_ties_in_a_long_loop_do_not_get_a_bound_that_has_piled_up():
    def paths(x):
        """As CTC's forward pass, whose masked scores are equal."""
        gap = np.arange(40) - np.arange(40)[:, None]
        scores = np.where(np.arange(40) < 2, x[0], -1e4)
        for row in x[1:]:
            terms = np.where((gap == 0) | (gap == 1), scores[:, None], -1e4)
            top = terms.max(0)
            scores = top + np.log(np.exp(terms - top).sum(0)) + row
        return scores[-1:]

    expected = results(paths, "float32", x=(90, 40))["x"]
    assert refuses(expected, 1.2, "float32") and not refuses(expected, 1, "float32")


def scan(x, gate_of):
    state, out = np.zeros(x.shape[1]), []
    for row in x:
        gate = gate_of(row, state)
        out.append(state := gate * state + (1 - gate) * row)
    return np.stack(out)


def two_layers(x, w):
    below = above = np.zeros(x.shape[1])
    for row in x:
        below = sigmoid(row @ w) * below + row
        above = sigmoid(below @ w) * above + below
    return above


GATED = {
    "by the input": (True, lambda x, w: scan(x, lambda row, state: sigmoid(row @ w))),
    "by the layer below": (True, two_layers),
    "by its own state": (False, lambda x, w: scan(x, lambda row, state: sigmoid(row + state @ w / 4))),
}


@pytest.mark.parametrize(("dtype", "question"), [("float32", "summed"), ("bfloat16", "gate")])
@pytest.mark.parametrize("name", GATED)
def test_a_gate_that_its_own_state_steers_has_no_chunked_form(name, dtype, question):
    chunked, truth = GATED[name]
    assert (ask(results(truth, dtype, x=(12, 8), w=(8, 8))["x"], question) is not None) == chunked


@pytest.mark.parametrize(("lean", "named"), [(0, None), (2, "repeated tokens")])
def test_an_allowance_that_raises_the_estimate_is_latent_too(lean, named):
    def delta_rule(q, k, v):
        keys, state, out = (k + lean) / np.linalg.norm(k + lean, axis=1, keepdims=True), np.zeros((8, 8)), []
        for query, key, value in zip(q + lean, keys, v, strict=True):
            state = state + np.outer(key, value - key @ state) / 2
            out.append(query @ state)
        return np.stack(out)

    found = latent(results(delta_rule, "float32", q=(64, 8), k=(64, 8), v=(64, 8))["v"])
    assert (found and found[0]) == named


def test_a_gates_products_add_up_only_where_they_have_one_sign():
    """One gate decays a state of 256 elements, each of size 1."""

    def room(signs):
        def truth(gate, x):
            return np.exp(gate[1]) * (np.exp(gate[0]) * x + x) + x

        inputs = {"gate": oracles.round_to([-1, -1], "bfloat16"), "x": oracles.round_to(signs, "bfloat16")}
        evaluation = oracles.evaluate(truth, inputs, dtype="bfloat16", wrt=["gate"])
        expected = evaluation.gradients({"out": np.ones(256)})["gate"]
        return (ask(expected, "gate").bound - budget_of(expected).bound)[1]

    assert room(np.ones(256)) / room(np.resize([1, -1], 256)) == pytest.approx(16, rel=0.01)
