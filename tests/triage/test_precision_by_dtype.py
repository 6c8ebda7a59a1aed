"""A precision that is offered for one dtype, and declared, leaves the others as tight as they were."""

import re

import pytest

import kernfuzz as kf
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import space_of
from kernfuzz.triage.looser import looser_precisions, source_of

KERNELS = """
M, K = kf.Dim("m", 1, 6), kf.Dim("k", 1, 40)

@kf.op(s=kf.Tensor(M, K, low=-4, high=4), v=kf.Tensor(K, M, low=-4, high=4))
def weighted(s, v):
    return np.exp(s) @ v

def rounded_to(dtype, s, v):
    weights = np.exp(s.astype(np.float32)).astype(dtype)
    return (weights.astype(np.float32) @ v.astype(np.float32)).astype(s.dtype)

OPTIONS = dict(backend="numpy", dtypes=["float32", "float16", "bfloat16"], precision=PRECISION)
kf.target(weighted, name="own_dtype", **OPTIONS)(lambda s, v: rounded_to(s.dtype, s, v))
kf.target(weighted, name="always_half", **OPTIONS)(lambda s, v: rounded_to(np.float16, s, v))
"""


def test_the_offered_line_passes_the_kernel_and_hides_nothing_in_float32(kernfuzz):
    def run(precision):
        return kernfuzz("run", kernfuzz.write(KERNELS.replace("PRECISION", precision)), "--cases", 300)

    offered = re.findall(r"add precision=(.*)", run('kf.Precision(compute="float32")').output)
    wanted = 'kf.Precision(compute="float32", matmul={"float16": "float16", "bfloat16": "bfloat16"})'
    assert wanted in offered
    declared = run(wanted)
    assert declared.target("own_dtype")["status"] == "passed"
    assert {finding["dtype"] for finding in declared.target("always_half")["findings"]} == {"float32"}


@pytest.mark.parametrize(
    ("dtypes", "declared", "first"),
    [
        (["bfloat16"], None, kf.Precision(accumulate="bfloat16")),
        (["bfloat16", "float32"], None, kf.Precision(accumulate={"bfloat16": "bfloat16"})),
        (
            ["float32", "float16"],
            kf.Precision(matmul=kf.Format(8, 20)),
            kf.Precision(matmul={"float32": "tf32", "float16": kf.Format(8, 20)}),
        ),
    ],
)
def test_an_offer_keeps_what_was_declared_and_can_be_pasted(dtypes, declared, first):
    op = kf.op(x=kf.Tensor(4))(lambda x: x)
    target = kf.target(op, name="copy", backend="numpy", dtypes=dtypes, precision=declared)(lambda x: x)
    offered = next(looser_precisions(target, plain_recipe(space_of(target), dtypes[0], {})))
    assert eval(source_of(offered), {"kf": kf}) == first
    assert hash(offered) == hash(first)


@pytest.mark.parametrize(
    ("dtype", "small", "large"), [("float32", 7, 1), ("float64", 1, 0), ("float16", 1, 1)]
)
def test_a_wide_dtype_that_fails_only_at_large_sizes_is_tried_under_tf32_alone(dtype, small, large):
    op = kf.op(x=kf.Tensor(kf.Dim("n", 1, 99)))(lambda x: x)
    target = kf.target(op, name="copy", backend="numpy", dtypes=[dtype])(lambda x: x)
    shrunk = (plain_recipe(space_of(target), dtype, {"n": n}) for n in (4, 5))
    assert [len(list(looser_precisions(target, recipe))) for recipe in shrunk] == [small, large]


def test_a_stored_16_bit_step_is_offered_compute_before_16_bit_sums():
    op, wide = kf.op(x=kf.Tensor(4))(lambda x: x), kf.Precision(compute="float32")
    target = kf.target(op, name="copy", backend="numpy", dtypes=["bfloat16"], precision=wide)(lambda x: x)
    offers = looser_precisions(target, plain_recipe(space_of(target), "bfloat16", {}))
    assert [(each.compute, each.accumulate) for each in offers][1:] == [
        ("bfloat16", None),
        ("float32", "bfloat16"),
    ]
