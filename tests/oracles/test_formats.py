import pickle

import ml_dtypes
import numpy as np
import pytest

import kernfuzz_oracles as oracles


@pytest.mark.parametrize("name", oracles.FLOAT_DTYPES)
def test_a_formats_limits_are_its_dtypes(name):
    known, limits = oracles.format_of(name), ml_dtypes.finfo(oracles.numpy_dtype(name))
    assert known.name == name
    assert known == oracles.format_of(oracles.numpy_dtype(name))
    assert (known.largest, known.unit_roundoff) == (float(limits.max), float(limits.eps) / 2)
    assert known.smallest_normal == float(limits.smallest_normal)
    assert known.smallest == float(limits.smallest_subnormal)
    assert oracles.is_float(name)
    assert oracles.is_float(oracles.numpy_dtype(name))


def test_integers_and_booleans_are_not_floats():
    assert not any(map(oracles.is_float, ["int32", "bool", np.dtype(np.uint64), np.dtype(np.complex64)]))


def test_tf32_may_be_truncated():
    assert oracles.format_of("tf32").unit_roundoff == 2 * oracles.Format(8, 10).unit_roundoff


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_rounding_goes_to_the_nearest_even_just_beside_a_tie(name):
    step = 2 * oracles.format_of(name).unit_roundoff
    rounded = oracles.round_to([1 + step / 2, 1 + step / 2 + 1e-12, 1 + 1.5 * step - 1e-12], name)
    assert rounded.dtype == oracles.numpy_dtype(name)
    assert rounded.astype(float).tolist() == [1, 1 + step, 1 + step]


def test_rounding_out_of_range_is_silent():
    with np.errstate(all="raise"):
        assert oracles.round_to(1e9, "float16") == np.inf
        assert oracles.round_to([1e30, -1e30, np.nan, 2.6], "int64").tolist() == [2**63 - 1, -(2**63), 0, 3]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: oracles.numpy_dtype("half"), "'half'.*bfloat16"),
        (lambda: oracles.format_of("int8"), "'int8'.*tf32"),
        (lambda: oracles.Format(8, 60), "mantissa_bits"),
        (lambda: oracles.Precision(compute="fp32"), "compute.*'fp32'"),
        (lambda: oracles.Precision(matmul=32), "matmul.*32"),
        (lambda: oracles.Precision(matmul={"tf32": "float32"}), "the key 'tf32'; a key is the case's dtype"),
        (lambda: oracles.Precision(matmul={"float32": None}), "matmul.*None"),
        (lambda: oracles.opaque(np.sin, rtol=-1), "rtol"),
    ],
)
def test_a_bad_argument_is_named(declare, message):
    with pytest.raises(oracles.DeclarationError, match=message):
        declare()


def test_a_precision_survives_pickling():
    precision = oracles.Precision(accumulate=oracles.Format(8, 13), matmul="tf32")
    assert pickle.loads(pickle.dumps(precision)) == precision
