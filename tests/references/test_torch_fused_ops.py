"""References that use torch's own fused ops and bit views: torch's result passes, and a wrong one fails."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kernfuzz as kf
import kernfuzz_oracles as oracles

pytestmark = pytest.mark.filterwarnings("ignore")
FP8 = torch.float8_e4m3fn


def normal(**shapes):
    random = np.random.default_rng(0)
    return {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}


def failed(reference, kernel, inputs):
    """For each output, whether the kernel's fails. The kernel gets tensors."""
    outputs = oracles.evaluate(kf.from_torch(reference), inputs, dtype="float32").outputs.values()
    got = kernel(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    results = got if isinstance(got, tuple) else [got]
    return [oracles.compare(each.numpy(), out).failed for each, out in zip(results, outputs, strict=True)]


def flexible(q, k, v, slopes):
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 5), None, None, 9, 9, device="cpu")
    return flex_attention(
        q, k, v, lambda s, b, h, i, j: (s / 2).tanh() + slopes[h] * (j - i), mask, enable_gqa=True
    )


def written_out(q, k, v, slopes, window=5):
    back = torch.arange(9)[:, None] - torch.arange(9)
    scores = (q @ k.mT / 8).tanh() - slopes[:, None, None] * back
    return scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(-1) @ v


def test_flex_attention_has_its_mods_and_their_gradients():
    inputs = normal(q=(1, 2, 9, 16), k=(1, 1, 9, 16), v=(1, 1, 9, 16), slopes=2)
    assert failed(flexible, written_out, inputs) == [False]
    assert failed(flexible, lambda **given: written_out(**given, window=6), inputs) == [True]
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in inputs.items()}
    upstream = normal(out=(1, 2, 9, 16))
    written_out(**leaves).backward(torch.from_numpy(upstream["out"]))
    evaluation = oracles.evaluate(kf.from_torch(flexible), inputs, dtype="float32", wrt=inputs)
    for name, expected in evaluation.gradients(upstream).items():
        gradient = leaves[name].grad.numpy()
        assert [oracles.compare(each, expected).failed for each in (gradient, gradient * 1.01)] == [0, 1]


@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "row"])
@pytest.mark.parametrize("newer", [False, True])
def test_a_scaled_product_is_torchs(shapes, newer):
    def older(a, b, s, t, bias):
        return torch._scaled_mm(a.to(FP8), b.to(FP8).T, s, t, bias, out_dtype=torch.float32)

    def public(a, b, s, t, bias):
        kind = F.ScalingType.RowWise if s.dim() else F.ScalingType.TensorWise
        return F.scaled_mm(a.to(FP8), b.to(FP8).T, s, kind, t, kind, bias=bias, output_dtype=torch.float32)

    inputs = normal(a=(16, 48), b=(32, 48), s=shapes[0], t=shapes[1], bias=32)
    inputs, reference = {name: np.asarray(each) for name, each in inputs.items()}, public if newer else older
    assert failed(reference, older, inputs) == [False]
    assert failed(reference, lambda a, b, s, t, bias: (a @ b.T) * s * t + bias, inputs) == [True]


def test_scales_by_block_cover_128_elements_and_others_are_refused():
    def reference(a, b, s, t):
        return torch._scaled_mm(a.to(FP8), b.to(FP8), s, t, out_dtype=torch.float32)

    def blocks(a, b, s, t, width=128):
        parts = zip(a.to(FP8).float().split(width, 1), b.to(FP8).float().split(width), s.T, t, strict=True)
        return sum((x @ y) * row[:, None] * block for x, y, row, block in parts)

    inputs = normal(a=(4, 200), b=(200, 8), s=(4, 2), t=(2, 1))
    assert failed(reference, blocks, inputs) == [False]
    assert failed(reference, lambda **given: blocks(**given, width=100), inputs) == [True]
    with pytest.raises(oracles.Unfollowable, match=r"scales of the shape \[4, 7\]"):
        failed(reference, blocks, inputs | normal(s=(4, 7)))


@pytest.mark.parametrize(
    ("a", "b"), [((16, 8), (3, 8, 4)), ((3, 4, 8), (3, 8, 4)), ((4, 16), (16, 8)), ((3, 4, 8), (8, 16))]
)
def test_a_grouped_product_is_torchs(a, b):
    def grouped(a, b, ends=(4, 12, 16)):
        return torch._grouped_mm(a, b, None if a.dim() == b.dim() == 3 else torch.tensor(ends).int())

    assert failed(grouped, grouped, normal(a=a, b=b)) == [False]
    assert failed(grouped, lambda a, b: grouped(a, b, (8, 12, 16)), normal(a=a, b=b)) == [len(a + b) < 6]


def test_rows_beyond_the_last_group_are_left_to_the_kernel():
    def kernel(rows):
        return lambda a, b: (a @ b[0]).index_fill(0, torch.arange(rows, 8), torch.nan)

    def reference(a, b):
        return torch._grouped_mm(a, b, torch.tensor([4]).int())

    inputs = normal(a=(8, 8), b=(1, 8, 4))
    assert [failed(reference, kernel(rows), inputs) for rows in (4, 3)] == [[False], [True]]


def microscaled(x, bias=8):
    """Each row's scale is a power of two, from the exponent's bits."""
    exponent = ((x.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) & 0xFF) - bias
    scaled = (x / (exponent << 23).view(torch.float32)).clamp(-448, 448)
    return scaled.to(FP8).view(torch.uint8), exponent.to(torch.uint8)


def test_the_bits_of_a_largest_element_and_of_a_cast_are_judged():
    inputs = normal(x=(4, 32))
    assert failed(microscaled, microscaled, inputs) == [False, False]
    assert failed(microscaled, lambda x: microscaled(x, 7), inputs) == [True, True]


def test_an_exponent_is_exact_at_a_power_of_two_unless_that_was_computed():
    def by_logarithm(x):
        return x.abs().log2().ceil().int()

    inputs = {"x": np.float32([0.3, -4, 1e30])}
    assert failed(lambda x: x.frexp(), lambda x: tuple(x.frexp()), inputs) == [False, False]
    assert failed(lambda x: x.frexp()[1], by_logarithm, inputs) == [True]
    assert failed(lambda x: (x * 0.1 * 10).frexp()[1], by_logarithm, inputs) == [False]
    edges = np.array([0, np.inf, np.nan, 1.7e308, 5e-324])
    outputs = oracles.evaluate(lambda x: np.frexp(x), {"x": edges}, dtype="float64").outputs.values()
    assert not any(oracles.compare(*pair).failed for pair in zip(np.frexp(edges), outputs, strict=True))


SCALES, ZEROS = torch.tensor([0.1, 0.3, 0.02]), torch.tensor([0, 2, -1], dtype=torch.int32)


@pytest.mark.parametrize(
    "quantised",
    [
        lambda x, low=-8: torch.fake_quantize_per_tensor_affine(x, 0.1, 2, low, 7),
        lambda x, low=-8: torch.fake_quantize_per_tensor_affine(x, SCALES[:1], ZEROS[1:2], low, 7),
        lambda x, low=-8: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 0, low, 7),
    ],
)
def test_fake_quantisation_passes_its_gradient_where_it_does_not_clamp(quantised):
    inputs, upstream = normal(x=(3, 20)), {"out": np.ones((3, 20), np.float32)}
    inputs["x"][0, :2] = -np.inf, np.nan
    assert failed(quantised, quantised, inputs) == [False]
    assert failed(quantised, lambda x: quantised(x, -7), inputs) == [True]
    evaluation = oracles.evaluate(kf.from_torch(quantised), inputs, dtype="float32", wrt=inputs)
    expected, x = evaluation.gradients(upstream)["x"], torch.tensor(inputs["x"], requires_grad=True)
    quantised(x).sum().backward()
    assert not oracles.compare(x.grad.numpy(), expected).failed
    assert oracles.compare(upstream["out"], expected).failed


def test_bits_that_a_kernel_may_see_otherwise_are_not():
    def bits(x):
        return x.view(torch.int32)

    inputs = {"x": np.float32([1e-40, 1])}
    assert failed(bits, lambda x: bits(x * torch.tensor([0, 1])), inputs) == [False]
    assert failed(bits, lambda x: bits(x * 0), inputs) == [True]


def test_a_users_op_keeps_its_meaning_though_torch_has_one_of_its_name():
    with torch.library._scoped_library("kernfuzz_test", "DEF") as library:
        library.define("special_entr(Tensor x) -> Tensor")
        library.impl("special_entr", lambda x: x * 2, "CompositeImplicitAutograd")
        own = torch.ops.kernfuzz_test.special_entr
        assert failed(lambda x: own(x), lambda x: x * 2, normal(x=4)) == [False]
