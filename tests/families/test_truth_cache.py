"""The disk cache of truths: a hit gives the same verdict, and any change is a miss."""

import itertools

import attrs
import numpy as np
import pytest

import kernfuzz as kf
from kernfuzz.backends import disk_cache
from kernfuzz.checks import truth_cache
from kernfuzz.checks.fingerprint import Unhashable, fingerprint
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import profile_of
from kernfuzz_targets.bev_pool import bev_pool_jax, bev_pool_torch


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """The targets whose truths were really run. Every truth is taken to last a second."""
    calls, expect = [], truth_cache.expect
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(truth_cache.time, "process_time", itertools.count().__next__)
    monkeypatch.setattr(
        truth_cache, "expect", lambda *given, **options: calls.append(given[0]) or expect(*given, **options)
    )
    return calls


CASE = profile_of(bev_pool_torch).examples[1].calls[0].case


def cached(target=bev_pool_torch, case=CASE):
    return truth_cache.expect_cached(target, case, expand_inputs(target, case))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hit_is_the_same_truth_even_for_another_kernel(computed, dtype):
    case = CASE.with_recipe(dtype=dtype)
    first, second = cached(case=case), cached(bev_pool_jax, case)
    assert computed == [bev_pool_torch] and second.target is bev_pool_jax
    np.testing.assert_array_equal(first.grad_out["out"], second.grad_out["out"], strict=True)
    for name in ("out", "grad_depth", "grad_feat"):
        np.testing.assert_array_equal(first.everything[name].value, second.everything[name].value)
        np.testing.assert_array_equal(first.everything[name].radius, second.everything[name].radius)
    assert second.compare("grad_feat", np.full_like(second.inputs["feat"], np.nan)).failed


def test_other_inputs_gradients_or_precision_are_misses(computed):
    cached()
    cached(case=CASE.with_array("ranks_bev", seed=99))
    cached(case=CASE.with_array("grad_out", seed=99))
    cached(attrs.evolve(bev_pool_torch, precision=kf.Precision(compute="bfloat16")))
    cached()
    assert len(computed) == 4


def test_paired_references_share_an_entry_only_if_they_are_the_same(computed):
    references = [lambda x: x + 1, lambda x: x + 2, lambda x: x + 1]
    targets = [kf.pair(each, each, example=np.ones(3, np.float32), name="shift") for each in references]
    case = attrs.evolve(profile_of(targets[0]).examples[0].calls[0].case, pinned=True)
    one, two, again = (cached(target, case).outputs["out"].value for target in targets)
    np.testing.assert_allclose(two - one, 1)
    np.testing.assert_array_equal(one, again)
    assert computed == targets[:2]


def test_a_hit_with_an_infinite_budget_still_refuses_nan(computed):
    def echo(x):
        y = x
        for _ in range(140):
            y = 2 * y - y
        return y - x

    op = kf.op(x=kf.Tensor(2, values="normal"))(echo)
    target = kf.target(op, backend="numpy", examples=[kf.Example()])(echo)
    case = attrs.evolve(profile_of(target).examples[0].calls[0].case, pinned=True)
    _, hit = cached(target, case), cached(target, case)
    assert computed == [target] and np.isinf(hit.outputs["out"].radius).all()
    assert [hit.compare("out", np.float32([0, got])).failed for got in (9, np.nan)] == [False, True]


def test_a_damaged_entry_is_computed_again(computed, tmp_path):
    value = cached().outputs["out"].value
    (path,) = tmp_path.rglob("*.npz")
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:2000] + b"\xff" * 8 + whole[2008:]):
        path.write_bytes(content)
        np.testing.assert_array_equal(cached().outputs["out"].value, value)
    assert len(computed) == 4


def test_nothing_is_kept_for_a_quick_truth_a_drawn_case_or_when_it_is_off(computed, monkeypatch, tmp_path):
    cached(case=attrs.evolve(CASE, pinned=False))
    with monkeypatch.context() as patch:
        patch.setenv(disk_cache.VARIABLE, "off")
        patch.chdir(tmp_path)
        cached()
    monkeypatch.setattr(truth_cache.time, "process_time", lambda: 0.0)
    cached()
    assert not list(tmp_path.iterdir())


def test_the_oldest_entries_make_room(computed, monkeypatch, tmp_path):
    cached()
    (first,) = tmp_path.rglob("*.npz")
    monkeypatch.setattr(truth_cache, "MAX_BYTES", 2.5 * first.stat().st_size)
    for seed in (98, 99):
        cached(case=CASE.with_array("ranks_bev", seed=seed))
    assert len(list(tmp_path.rglob("*.npz"))) == 2


SOURCE = """
import numpy as np
from numpy import exp
EPSILON, TABLE = 1e-5, np.arange(3.0)
def power(x, n=2):
    return x * power(x, n - 1) if n else 1
def scaled(by):
    return lambda x: x * by
double = scaled(2)
def truth(x):
    return [exp(double(row)) / np.sqrt(power(row) + EPSILON) + TABLE for row in x]
"""


def fingerprint_of(source):
    exec(source, space := {"__name__": "kernels"})
    return fingerprint(space["truth"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-5", "1e-6"),
        ("arange(3.0)", "arange(4.0)"),
        ("n=2", "n=3"),
        ("x * power", "x + power"),
        ("scaled(2)", "scaled(2.0)"),
        ("import exp", "import exp2 as exp"),
        ("np.sqrt", "np.cbrt"),
    ],
)
def test_a_change_to_anything_that_the_truth_reaches_changes_the_key(old, new):
    assert (
        fingerprint_of(SOURCE.replace(old, new)) != fingerprint_of(SOURCE) == fingerprint_of(f"#\n{SOURCE}")
    )


@pytest.mark.parametrize(
    "source",
    [
        "import numpy as np\ndef truth(x): return np.load('table.npy')",
        "from numpy import loadtxt as read\ndef truth(x): return read('table.txt')",
        "from numpy.random import rand\ndef truth(x): return rand()",
        "import os\ndef truth(x): return x * int(os.environ['FACTOR'])",
        "def truth(x):\n    import helpers\n    return helpers.f(x)",
        "class Settings: factor = 2\ndef truth(x): return x * Settings.factor",
    ],
)
def test_a_truth_that_may_depend_on_anything_else_has_no_key(source):
    with pytest.raises(Unhashable):
        fingerprint_of(source)
