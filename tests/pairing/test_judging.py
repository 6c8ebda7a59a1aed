"""Pairs on drawn cases, judged in this process: each correct kernel passes, and its faulty twin fails."""

import collections
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kernfuzz as kf
from kernfuzz.checks.runner import Runner
from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.draw import draw_recipe
from kernfuzz.generate.profile import profile_of
from kernfuzz.phase import PhaseClock


def verdicts(kernel, reference, example, cases=40, **options):
    target = kf.pair(kernel, reference, example=example, name="t", max_elements=256, **options)
    runner, space, choose = (
        Runner({"t": target}, "cpu", PhaseClock()),
        profile_of(target).space,
        random.Random(1),
    )
    return [runner.run(Call("t", Case(draw_recipe(choose.randrange, space)))) for _ in range(cases)]


def outcomes(*arguments, **options):
    """How many cases had each outcome, or each kind of failure."""
    found = verdicts(*arguments, **options)
    return collections.Counter(each.failure.kind if each.failure else each.outcome for each in found)


def rms_norm(x, weight, width=None):
    return x * torch.rsqrt(x[:, :width].pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def spoken(x):
    kf.assume(x.abs() < 100)
    return kf.unspecified(kf.opaque(np.cos, rtol=0.01, atol=0.01)(kf.cast(x, "float16")), x == 0).float()


class Fused(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Unbiased(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def add_rows(table, rows, updates):
    table.index_add_(0, rows, updates)


def put_rows(table, rows, updates):
    table[rows] += updates


def overwritten(table, rows, updates):
    out = table.clone()
    out[rows] = updates
    return out


def first_stays(table, rows, updates):
    """Only that update gets a gradient, where torch gives one to each."""
    first = torch.full((len(table),), len(rows)).scatter_reduce(0, rows, torch.arange(len(rows)), "amin")
    return torch.where(first[:, None] < len(rows), updates[first % len(rows)], table)


SCATTER = (torch.randn(5, 3), torch.tensor([4, 1]), torch.randn(2, 3))
TRAINED = tuple(each.clone().requires_grad_(each.is_floating_point()) for each in SCATTER)
# The reference, an example, a correct kernel and a faulty one.
TWINS = {
    "a function": (
        rms_norm,
        (torch.randn(4, 8), torch.randn(8)),
        lambda a, gain: torch.nn.functional.rms_norm(a, a.shape[-1:], gain, 1e-6),
        lambda a, gain: rms_norm(a, gain, 16),
    ),
    "a module": (torch.nn.Linear(8, 3), torch.randn(4, 8), Fused(8, 3), Unbiased(8, 3)),
    "what a truth may say": (
        spoken,
        torch.tensor([1.0, 2.0, 3.0]).bfloat16(),
        lambda x: x.half().float().cos(),
        lambda x: x.half().float().sin(),
    ),
    "in place": (add_rows, SCATTER, add_rows, put_rows),
    "any update of a row may stay": (
        overwritten,
        TRAINED,
        first_stays,
        lambda table, rows, updates: table.index_add(0, rows, updates),
    ),
    "any scatter may stay": (
        lambda table, rows, updates: table.index_copy(0, rows, updates).sum(0),
        TRAINED,
        lambda table, rows, updates: table.scatter(
            0, rows[:, None].expand_as(updates).flip(0), updates.flip(0)
        ).sum(0),
        lambda table, rows, updates: table.index_add(0, rows, updates).sum(0),
    ),
}


@pytest.mark.parametrize(("reference", "example", "right", "wrong"), TWINS.values(), ids=TWINS)
def test_only_the_faulty_twin_fails(reference, example, right, wrong):
    discards = {"discarded"} if reference is spoken else set()
    assert set(outcomes(right, reference, example)) == {"passed", *discards}
    assert outcomes(wrong, reference, example)["mismatch"]


def test_a_search_of_unsorted_bounds_is_discarded():
    def search(x, bounds, **side):
        return torch.bucketize(x.contiguous(), bounds.contiguous(), **side)

    example = (torch.ones(5), torch.arange(3.0))
    assert set(outcomes(search, search, example)) == {"passed", "discarded"}
    assert outcomes(lambda x, bounds: search(x, bounds, right=True), search, example)["mismatch"]


def test_a_jax_reference_gets_indices_in_range(capsys):
    example = (jnp.ones((10, 4)), jnp.array([0, 2, 1]))
    options = {"cases": 4, "dims": {"table_0": 12, "table_1": 4, "rows_0": 3}}

    def gather(table, rows):
        return table[rows]

    assert set(outcomes(lambda t, r: jnp.take(t, r, 0), gather, example, **options)) == {"passed"}
    assert "kf.Indices(ROWS_0, below=TABLE_0, dtype='int32')" in capsys.readouterr().out
    assert outcomes(lambda t, r: t[r % 8], gather, example, **options)["mismatch"]


def test_a_jax_reference_may_drop_a_sentinel_and_is_told_why_not_a_larger_index():
    def sums(x, ids):
        return jax.ops.segment_sum(x, ids, 3)

    example, options = (jnp.ones(4), jnp.array([0, -1, 2, 1])), {"cases": 6, "dims": {"x_0": 4}}
    assert set(outcomes(lambda x, ids: x @ jax.nn.one_hot(ids, 3), sums, example, **options)) == {"passed"}
    assert outcomes(lambda x, ids: sums(x, ids % 3), sums, example, **options)["mismatch"]
    with pytest.raises(kf.DeclarationError, match="clamps or drops an index"):
        kf.pair(sums, sums, example=(example[0], example[1] + 1))
    with pytest.raises(kf.DeclarationError, match="clamps or drops an index"):
        kf.pair(sums, sums, example=(example[0], example[1] - 9))
    with pytest.raises(kf.DeclarationError, match="'ids' is a random key"):
        kf.pair(sums, sums, example=(example[0], jax.random.key(0)))


@pytest.mark.parametrize(("sign", "outcome"), [(1, "passed"), (-1, "mismatch")])
def test_a_complex_tensor_is_fuzzed_as_its_two_parts(sign, outcome):
    def rotary(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2)

    def kernel(x, turns):
        even, odd, cos, sin = x[:, 0::2].float(), x[:, 1::2].float(), turns.real, sign * turns.imag
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    example = torch.randn(5, 8).bfloat16(), torch.polar(torch.ones(5, 4), torch.randn(5, 4)).conj()
    seen = outcomes(kernel, rotary, example)
    assert seen[outcome] > 25 and set(seen) <= {"passed", outcome}


def spectrum(x):
    return torch.fft.rfft(x).conj()


@pytest.mark.parametrize(
    "form", [lambda z: z, lambda z: (z.real.sum(), z), lambda z: {"z": z, "sum": z.real.sum()}]
)
def test_both_parts_of_a_complex_output_are_judged_with_their_gradients(form):
    def seen(kernel):
        example = torch.randn(3, 10, requires_grad=True)
        return set(outcomes(lambda x: form(kernel(x)), lambda x: form(spectrum(x)), example, cases=12))

    assert seen(lambda x: torch.fft.fft(x)[:, : x.shape[1] // 2 + 1].conj()) == {"passed"}
    assert "mismatch" in seen(torch.fft.rfft)
    assert "exception" not in seen(lambda x: spectrum(x).real)
    assert "gradient" in seen(lambda x: torch.complex(spectrum(x).real, spectrum(x).imag.detach()))


def masked_mean(x, lengths):
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1) / lengths


def test_a_kernel_is_not_blamed_where_its_reference_divides_zero_by_zero():
    example = torch.randn(3, 7), torch.tensor([7, 2, 5])
    guarded = outcomes(lambda x, lengths: masked_mean(x, lengths.clamp(min=1)), masked_mean, example)
    assert guarded.keys() == {"passed", "discarded"}

    def first_undefined(x):
        return torch.cat([x[:1] * 0 / 0, x])

    assert "nonfinite" in outcomes(lambda x: first_undefined(x) * torch.inf, first_undefined, torch.randn(5))


def test_a_refusal_does_not_advise_the_tolerance_that_is_declared_already():
    def special(x):
        return torch.special.i0e(x)

    options = {"outputs": {"out": kf.Output(atol=1e-3)}}
    assert outcomes(special, special, (torch.ones(3),), 4, **options) == {"passed": 4}
    [refused] = verdicts(special, special, (torch.ones(3, requires_grad=True),), 1, **options)
    assert refused.outcome == "broken"
    assert "their gradients need it: set grads=[]" in refused.reason
