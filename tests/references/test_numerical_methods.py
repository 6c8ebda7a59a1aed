"""Ops of statistics, geometry and optimisers: another algorithm passes, and a small fault does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernfuzz as kf
import kernfuzz_oracles as oracles

X = np.random.default_rng(0).normal(size=(2, 6, 6)).astype(np.float32)


def wrong(reference, kernel, x=X, upstream=1.0):
    """Which of the kernel's output and gradient fail."""
    truth = oracles.evaluate(kf.from_torch(lambda x: reference(x)), {"x": x}, dtype=x.dtype.name, wrt=["x"])
    got = kernel(leaf := torch.tensor(x, requires_grad=True))
    got.backward(grad := torch.full_like(got, upstream))
    expected = {"out": truth.outputs["out"], "x": truth.gradients({"out": grad.numpy()})["x"]}
    results = {"out": got.detach().numpy(), "x": leaf.grad.numpy()}
    return {name for name in results if oracles.compare(results[name], expected[name]).failed}


def gram(x):
    return x @ x.mT + torch.eye(x.shape[-1])


def by_outer_products(a):
    columns = []
    for step in range(a.shape[-1]):
        columns.append(a[..., step] * a[..., step, step, None].rsqrt() * (torch.arange(a.shape[-1]) >= step))
        a = a - columns[-1][..., None] * columns[-1][..., None, :]
    return torch.stack(columns, -1)


def by_stirling(x):
    far = x + 6
    series = (far - 0.5) * far.log() - far + 0.9189385332 + 1 / (12 * far) - far**-3 / 360 + far**-5 / 1260
    return series - sum((x + step).log() for step in range(6))


def ctc(x, labels=((1, 1, 2), (3, 4, 4))):
    return F.ctc_loss(
        x.transpose(0, 1).log_softmax(2), torch.tensor(labels), [6, 5], [3, 3], reduction="none"
    )


PAIRS = {
    "cholesky": (lambda x: torch.linalg.cholesky(gram(x)), lambda x: by_outer_products(gram(x))),
    "logdet": (
        lambda x: gram(x).logdet(),
        lambda x: by_outer_products(gram(x)).diagonal(0, 1, 2).log().sum(1) * 2,
    ),
    "det": (torch.det, lambda x: x.flip(1, 2).mT.det()),
    "lgamma": (lambda x: x.abs().lgamma(), lambda x: by_stirling(x.abs())),
    "digamma": (torch.digamma, lambda x: (x + 1).digamma() - 1 / x),
    "ctc": (ctc, lambda x: ctc(x.double()).float()),
}


@pytest.mark.parametrize("name", PAIRS)
def test_another_algorithm_passes_and_a_thousandth_more_does_not(name):
    reference, kernel = PAIRS[name]
    assert wrong(reference, kernel) == set()
    assert wrong(reference, lambda x: kernel(x) * 1.001) == {"out", "x"}


@pytest.mark.parametrize(
    ("function", "x", "upstream"),
    [
        (torch.inverse, np.float32([[-0.42639437, 0.46416587], [-0.4491735, -12660.855]]), 1),
        (lambda x: x.slogdet()[1], np.float32([[80, 128], [0.013671875, -112]]), 1),
        (torch.det, np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), 1),
        (torch.prod, np.float32([1e-22, 3e-22]), 1),
        (torch.prod, np.float32([2e-6, 5e-10]), 2e-27),
        (lambda x: x.cumprod(0), np.float32([1e12, 4e12, 4e12]), 1e10),
        (lambda x: torch.cdist(x, x), np.repeat(X.reshape(-1, 4), 2, 0) + 5, 1),
        (torch.digamma, np.float16([0.002]), 0),
        (ctc, X[:, :, :5] * np.float32(1e30), 1),
        (lambda x: ctc(x, ((1, 1, 2), (4, 4, 4)))[1] + ctc(x[:, :, :5] * 2)[0], X, 1),
    ],
)
def test_torch_passes_against_itself_at_the_edges(function, x, upstream):
    assert wrong(function, function, x, upstream) == set()


def test_log_gamma_may_be_infinite_only_where_a_subnormal_is_flushed():
    x = np.float32([6e-39, 1e-30])
    truth = oracles.evaluate(kf.from_torch(lambda x: x.lgamma()), {"x": x}, dtype="float32").outputs["out"]
    assert not oracles.compare(np.float32([np.inf, truth.value[1]]), truth).failed
    assert oracles.compare(np.float32([np.inf, np.inf]), truth).failed


@pytest.mark.parametrize(
    "function", [torch.linalg.cholesky, torch.inverse, lambda a: torch.linalg.solve(a, a)]
)
@pytest.mark.parametrize("gap", [0, 2.0**-23])
def test_a_matrix_for_which_torch_may_raise_is_discarded(function, gap):
    truth = kf.from_torch(lambda x: function(x))
    oracles.evaluate(truth, {"x": np.float32([[1, 1], [1, 1.001]])}, dtype="float32")
    with pytest.raises(oracles.Discard, match="implied"):
        oracles.evaluate(truth, {"x": np.float32([[1, 1], [1, 1 + gap]])}, dtype="float32")


def test_lu_factors_are_refused_as_their_pivots_may_differ():
    with pytest.raises(oracles.Unfollowable, match="other pivots"):
        oracles.evaluate(
            kf.from_jax(lambda x: jax.scipy.linalg.lu_factor(x)[0]), {"x": X[0]}, dtype="float32"
        )


def test_an_integer_that_could_be_anything_stays_so_when_it_is_multiplied():
    reference = kf.from_jax(lambda x: jnp.floor(x / 7 * 7).astype(int) % 4 * 2)
    truth = oracles.evaluate(reference, {"x": np.float32([4, 4.5])}, dtype="float32").outputs["out"]
    assert not oracles.compare(np.int32([6, 0]), truth).failed
    assert oracles.compare(np.int32([0, 6]), truth).failed


@pytest.mark.parametrize("points", [6, 36])
@pytest.mark.parametrize("distances", [torch.cdist, lambda x, y: (x[:, None] - y).norm(dim=2)])
def test_the_gradient_of_a_distance_is_never_nan_at_zero(distances, points):
    def squares(x):
        return (x[:, None] - x).square().sum(2)

    def guarded(x):
        return torch.where(squares(x) > 0, squares(x).clamp(min=1e-30).sqrt(), 0)

    x = X.reshape(points, -1)
    assert wrong(lambda x: distances(x, x), guarded, x) == set()
    assert wrong(lambda x: distances(x, x), lambda x: squares(x).sqrt(), x) == {"x"}


def test_expm1_may_serve_one_of_two_uses_whose_gradients_cancel():
    def opacity(s):
        return (first := 1 - (-s[0]).exp()) + (1 - first) * (1 - (-s[1]).exp())

    def by_expm1(s):
        return -(-s[0]).expm1() - (-s[0]).exp() * (-s[1]).expm1()

    assert wrong(opacity, by_expm1, np.float32([26, 30])) == set()
    assert wrong(opacity, lambda s: by_expm1(s) * 1.001, np.float32([2, 3])) == {"out", "x"}


@pytest.mark.parametrize(
    "step",
    [
        lambda x, rate: x.clone().add_(x.flip(0), alpha=rate.item()),
        lambda x, rate: torch.addcdiv(x, x.flip(0), torch.ones_like(x), value=rate.item()),
        lambda x, rate: x.index_add(0, torch.tensor([1, 0]), x, alpha=rate.detach()),
        lambda x, rate: torch._foreach_sub([x], [-x.flip(0)], alpha=rate.item())[0],
    ],
)
def test_a_computed_step_size_keeps_the_case_judged(step):
    def reference(x):
        return step(x, x.norm())

    assert wrong(reference, lambda x: x + x.flip(0) * x.detach().norm()) == set()
    assert wrong(reference, lambda x: x + x.flip(0) * x.detach().norm() * 1.001) == {"out", "x"}


def test_an_iteration_on_the_square_of_its_state_is_no_delta_rule():
    def orthogonalised(x, steps):
        x = x / x.norm()
        for _ in range(steps):
            square = x @ x.mT
            x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
        return x

    x = oracles.round_to([[612, 0], [540, -1.203]], "bfloat16")
    truth = oracles.evaluate(kf.from_torch(lambda x: orthogonalised(x, 5)), {"x": x}, dtype="bfloat16")
    results = (orthogonalised(torch.tensor(x.astype(np.float32)), steps).numpy() for steps in (5, 4))
    assert [oracles.compare(each.astype(x.dtype), truth.outputs["out"]).failed for each in results] == [
        False,
        True,
    ]
