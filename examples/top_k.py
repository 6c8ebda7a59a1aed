"""Routing tokens to their k best experts. With ties there are many right answers, so a check judges them."""

import numpy as np
import torch

import kernfuzz as kf

TOKENS, K, SPARE = kf.Dim("tokens", 1, 128), kf.Dim("k", 1, 8), kf.Dim("spare_experts", 0, 120)


@kf.op(scores=kf.Tensor(TOKENS, K + SPARE), k=K)
def route(scores, k):
    best = np.sort(scores, -1)[:, ::-1][:, :k]
    weights = np.exp(best - best[:, :1])
    return {
        "weights": weights / weights.sum(-1, keepdims=True),
        "experts": kf.unspecified(np.zeros(best.shape, np.int64)),
    }


@route.check
def experts_are_distinct_and_best(result, scores, k):
    experts = result["experts"]
    assert ((experts >= 0) & (experts < scores.shape[1])).all(), "there is no such expert"
    assert np.diff(np.sort(experts)).all(), "a token goes to one expert twice"
    assert (np.take_along_axis(scores, experts, -1) == -np.sort(-scores)[:, :k]).all(), "not the best experts"


OPTIONS = {"backend": "torch", "dtypes": ["bfloat16", "float32"], "deterministic": True}


@kf.target(route, **OPTIONS)
def top_k_router(scores, k):
    best, experts = (x[:, :k] for x in scores.sort(dim=-1, descending=True, stable=True))
    return {"weights": best.softmax(-1), "experts": experts}


@top_k_router.relation
def a_token_is_routed_alike_in_any_batch(call, scores):
    assert np.array_equal(call(scores=scores[-1:])["experts"], call()["experts"][-1:])


@kf.target(route, **OPTIONS)
def faulty_top_k_router(scores, k):
    """Looks each score up again, and so finds the first of tied experts twice. Its weights are right."""
    best = scores.topk(k).values
    experts = (scores[:, None] == best[..., None]).to(torch.uint8).argmax(-1)
    return {"weights": best.softmax(-1), "experts": experts}
