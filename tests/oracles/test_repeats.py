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
    state, out = np.zeros((DEPTH, DEPTH)), []
    for query, key, value in zip(q, k, v, strict=True):
        state = state + key[:, None] * (value - read(key, state) if erases else value)
        out.append(read(query, state))
    return np.stack(out)


def in_one_chunk(q, k, v):
    def dot(a, b):
        return a.bfloat16().float() @ b.bfloat16().float()

    return dot(dot(q, k.T).tril(), dot(torch.linalg.inv(torch.eye(TOKENS) + dot(k, k.T).tril(-1)), v))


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
    in_one_chunk(*leaves).backward(torch.tensor(np.float32(upstream)))
    expected = evaluation.gradients({"out": upstream})

    def judged(grads):
        pairs = zip("qkv", grads, strict=True)
        return [oracles.compare(oracles.round_to(grad, "bfloat16"), expected[name]) for name, grad in pairs]

    right = judged(leaf.grad.numpy() for leaf in leaves)
    assert not any(each.failed for each in right)
    assert ("repeated tokens",) in [each.allowances for each in right]
    never_erased = np.float32(np.triu(np.float32(given[1]) @ np.float32(given[0]).T) @ np.float32(upstream))
    assert judged([leaves[0].grad.numpy(), leaves[1].grad.numpy(), never_erased])[2].failed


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
