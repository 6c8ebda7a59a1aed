"""A chunked delta rule on queries and keys that lean one way, as those after a SiLU do."""

import functools

import numpy as np
import pytest
import torch

import kernfuzz_oracles as oracles
from kernfuzz_oracles.expected import budget_of
from kernfuzz_oracles.readings.repeats import piling_up

TOKENS, DEPTH = 64, 16

READS = {
    "product": lambda row, state: row @ state,
    "sum": lambda row, state: (state * row[:, None]).sum(0),
    "einsum": lambda row, state: np.einsum("d,de->e", row, state),
    "scaled": lambda row, state: (row / np.linalg.norm(row)) @ state,
}


def delta_rule(q, k, v, read=READS["product"], erases=True):
    state, out = np.zeros((k.shape[1], v.shape[1])), []
    for query, key, value in zip(q, k, v, strict=True):
        state = state + key[:, None] * (value - read(key, state) if erases else value)
        out.append(read(query, state))
    return np.stack(out)


def in_chunks(q, k, v):
    def dot(a, b):
        return a.bfloat16().float() @ b.bfloat16().float()

    state, out = torch.zeros(k.shape[1], v.shape[1]), []
    for queries, keys, values in zip(*(each.split(TOKENS) for each in (q, k, v)), strict=True):
        inverse = torch.linalg.inv(torch.eye(len(keys)) + dot(keys, keys.T).tril(-1))
        written = dot(inverse, values) - dot(dot(inverse, keys), state)
        out.append(dot(queries, state) + dot(dot(queries, keys.T).tril(), written))
        state = state + dot(keys.T, written)
    return torch.cat(out)


def leaning(seed, *cosines, signs=False):
    random = np.random.default_rng(seed)
    for cosine in cosines:
        rows = cosine**0.5 + (1 - cosine) ** 0.5 * random.normal(size=(TOKENS, DEPTH))
        rows *= random.choice([-1, 1], (TOKENS, 1)) if signs else 1
        yield oracles.round_to(rows / np.linalg.norm(rows, axis=1, keepdims=True), "bfloat16")


def factor(cosines, *, backward=True, signs=False, **options):
    inputs = dict(zip("qkv", leaning(0, *cosines, signs=signs), strict=True))
    out = oracles.evaluate(functools.partial(delta_rule, **options), inputs, dtype="bfloat16").outputs["out"]
    return piling_up(budget_of(out).results.nodes, backward=backward)


@pytest.mark.parametrize("seed", range(3))
def test_the_chunks_gradients_pass_and_wrong_ones_do_not(seed):
    *given, upstream = leaning(seed, 0.9, 0.9, 0.99, 0.99)
    evaluation = oracles.evaluate(
        delta_rule, dict(zip("qkv", given, strict=True)), dtype="bfloat16", wrt="qkv"
    )
    leaves = [torch.tensor(np.float32(each), requires_grad=True) for each in given]
    in_chunks(*leaves).backward(torch.tensor(np.float32(upstream)))
    expected = evaluation.gradients({"out": upstream})

    def judged(grads):
        pairs = zip("qkv", grads, strict=True)
        return [oracles.compare(oracles.round_to(grad, "bfloat16"), expected[name]) for name, grad in pairs]

    right = judged(leaf.grad.numpy() for leaf in leaves)
    assert not any(each.failed for each in right)
    assert ("repeated tokens",) in [each.allowances for each in right]
    never_erased = np.float32(np.triu(np.float32(given[1]) @ np.float32(given[0]).T) @ np.float32(upstream))
    assert judged([leaves[0].grad.numpy(), leaves[1].grad.numpy(), never_erased])[2].failed


@pytest.mark.parametrize(("tokens", "depth", "upstream"), [(128, 9, 0.6), (64, 1, 0.7)])
def test_the_chunks_gradient_passes_on_equal_tokens(tokens, depth, upstream):
    def unit(x):
        return x / (x * x).sum(-1, keepdims=True) ** 0.5

    given = {"q": np.ones((tokens, depth)), "k": np.ones((tokens, depth)), "v": np.ones((tokens, 1))}
    given = {name: oracles.round_to(values, "bfloat16") for name, values in given.items()}
    upstream = oracles.round_to(np.full((tokens, 1), upstream), "bfloat16")
    evaluation = oracles.evaluate(
        lambda q, k, v: delta_rule(unit(q), unit(k), v), given, dtype="bfloat16", wrt="v"
    )
    q, k, v = (torch.tensor(np.float32(each), requires_grad=True) for each in given.values())
    in_chunks(unit(q), unit(k), v).backward(torch.tensor(np.float32(upstream)))
    expected = evaluation.gradients({"out": upstream})["v"]
    right = oracles.compare(oracles.round_to(v.grad.numpy(), "bfloat16"), expected)
    assert not right.failed and right.allowances == ("repeated tokens",)
    never_erased = np.arange(tokens, 0, -1)[:, None] * np.float32(upstream)
    assert oracles.compare(oracles.round_to(never_erased, "bfloat16"), expected).failed


@pytest.mark.parametrize("signs", [False, True])
@pytest.mark.parametrize("read", READS)
def test_the_factor_follows_the_cosine_however_the_state_is_read(read, signs):
    found = factor((0.5, 0.5, 0), read=READS[read], signs=signs)
    assert found == pytest.approx(TOKENS * 0.5 / 4, rel=0.15)
    assert factor((0.5, 0.5, 0), read=READS[read], signs=signs, backward=False) == pytest.approx(found**0.5)


@pytest.mark.parametrize(
    ("cosines", "erases"), [((0, 0, 0), True), ((0, 0, 0.9), True), ((0, 0.5, 0), True), ((0.9,) * 3, False)]
)
def test_there_is_none_unless_both_lean_and_the_loop_corrects_itself(cosines, erases):
    assert 1 <= factor(cosines, erases=erases) < 1.5  # chance gives a little


@pytest.mark.parametrize(("depth", "width", "expected"), [(1, DEPTH, TOKENS), (DEPTH, 1, 1)])
def test_keys_of_width_one_are_parallel_and_values_do_not_count(depth, width, expected):
    def truth(q, k, v):
        state, out = np.zeros((depth, width)), []
        for query, key, value in zip(q, k, v, strict=True):
            state = state - np.outer(key, key @ state) + np.outer(key, value)
            out.append(query @ state)
        return np.stack(out)

    q, k, v = leaning(0, 0, 0, 0)
    given = {"q": q[:, :depth], "k": k[:, :depth], "v": v[:, :width]}
    out = oracles.evaluate(truth, given, dtype="bfloat16").outputs["out"]
    assert piling_up(budget_of(out).results.nodes) == pytest.approx(expected, rel=0.3)
