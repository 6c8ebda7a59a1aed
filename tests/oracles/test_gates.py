"""A recurrence's gates get the room of a chunked kernel, however the truth spells their product."""

import numpy as np
import pytest

import kernfuzz_oracles as oracles
from kernfuzz_oracles.expected import ask

STEPS, WIDTH = 6, 4
KEPT = np.ones(WIDTH, bool)
PRECISIONS = [None, oracles.Precision(compute="float32", matmul="bfloat16")]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_rows(state, g):
    return state * np.exp(g)[:, None]


# Each decays the state's rows by exp(g).
SPELLINGS = {
    "twice": lambda s, g: by_rows(by_rows(s, g / 4), g * 0.75),
    "with a gate for columns": lambda s, g: s * np.outer(np.exp(g), np.exp(g * 0)),
    "then reset": lambda s, g: np.where(KEPT, by_rows(s, g), 0),
    "then masked": lambda s, g: by_rows(s, g) * KEPT.astype(float),
    "masked first": lambda s, g: s * (np.exp(g) * KEPT)[:, None],
    "scaled": lambda s, g: 0.5 * np.exp(g + np.log(2))[:, None] * s,
    "einsum": lambda s, g: np.einsum("k,kv->kv", np.exp(g), s),
    "transposed": lambda s, g: (s.T * np.exp(g)).T,
    "diagonal": lambda s, g: np.diag(np.exp(g)) @ s,
    "diagonal on the right": lambda s, g: (s.T @ np.diag(np.exp(g))).T,
    "transition": lambda s, g: (np.diag(np.exp(g)) - np.outer(g, g) * 0) @ s,
    "before a transition": lambda s, g: (np.eye(WIDTH) - np.outer(g, g) * 0) @ by_rows(s, g),
    "on a transition": lambda s, g: np.exp(g) * (np.eye(WIDTH) - np.outer(g, g) * 0) @ s,
    "two matrices": lambda s, g: (np.eye(WIDTH) - np.outer(g, g) * 0) @ np.diag(np.exp(g)) @ s,
    "with a floor": lambda s, g: s * np.maximum(np.exp(g), 1e-30)[:, None],
    "exp2": lambda s, g: s * np.exp2(g / np.log(2))[:, None],
    "power of a number": lambda s, g: s * (0.5 ** (g / np.log(0.5)))[:, None],
    "power of a gate": lambda s, g: s * (np.exp(4 * g) ** 0.25)[:, None],
    "root of a gate": lambda s, g: s * np.sqrt(np.exp(2 * g))[:, None],
    "quotient": lambda s, g: s / np.exp(-g)[:, None],
}


def gate_gradient(decayed, dtype, precision=None):
    """The state's rows have very different sizes, so that room which went to the wrong gate would show."""

    def truth(g, k, v, state):
        for gate, key, value in zip(g, k, v, strict=True):
            state = decayed(state, gate) + np.outer(key, value)
        return state

    random, rows = np.random.default_rng(0), 8.0 ** np.arange(WIDTH)
    k, v = random.normal(size=(2, STEPS, WIDTH))
    given = {"g": -random.random(k.shape), "k": k * rows, "v": v, "state": np.zeros((WIDTH, WIDTH))}
    inputs = {name: oracles.round_to(value, dtype) for name, value in given.items()}
    evaluation = oracles.evaluate(truth, inputs, dtype=dtype, wrt=["g"], precision=precision)
    return evaluation.gradients({"out": np.ones((WIDTH, WIDTH))})["g"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_first_gates_gradient_gets_the_same_room_in_every_spelling(name, precision):
    """That gate decays a state of zeros, so all its room is the allowance's."""
    usual, other = (ask(gate_gradient(f, "bfloat16", precision), "gate") for f in (by_rows, SPELLINGS[name]))
    assert other.bound[0] == pytest.approx(usual.bound[0], rel=0.2)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_has_the_roundings_of_summed_gates_and_no_more(name):
    expected = gate_gradient(SPELLINGS[name], "float32")
    assert ask(expected, "summed") is not None
    assert oracles.compare(np.float32(expected.value * 1.001), expected).failed


def test_one_less_a_sigmoid_is_a_gate():
    assert ask(gate_gradient(lambda s, g: s * (1 - sigmoid(g))[:, None], "bfloat16"), "gate") is not None


@pytest.mark.parametrize(
    "step",
    [
        lambda s, g: s + np.outer(g, sigmoid(g) * g),
        lambda s, g: s + sigmoid(g[0]) * np.outer(g, g),
        lambda s, g: s + s * sigmoid(s * g) * s.T,
        lambda s, g: s + np.exp(np.outer(g, g)) @ s,
    ],
    ids=["a step size", "a step size outside", "SwiGLU", "attention"],
)
def test_a_sigmoid_that_decays_no_state_gets_no_room(step):
    assert ask(gate_gradient(step, "bfloat16"), "gate") is None


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 3), (3, 1)])
@pytest.mark.parametrize("name", ["einsum", "transposed", "diagonal", "power of a number"])
def test_a_state_may_be_empty_or_have_one_row(name, shape):
    def truth(g, state):
        return SPELLINGS[name](SPELLINGS[name](state, g[0]) + 1, g[1]) + 1

    inputs = {"g": np.full((2, shape[0]), -1, np.float32), "state": np.ones(shape, np.float32)}
    expected = oracles.evaluate(truth, inputs, dtype="float32", wrt=["g"]).gradients(
        {"out": inputs["state"]}
    )["g"]
    assert 0 in shape or ask(expected, "summed").confirmed.shape == expected.value.shape
    assert oracles.compare(np.float32(expected.value + 0.01), expected).failed == bool(shape[0])
