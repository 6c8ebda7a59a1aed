"""What a torch reference means beyond single ops: aliasing, dtypes, branches, modules and refusals."""

import functools
import inspect
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernfuzz as kf
import kernfuzz_oracles as oracles

X = np.random.default_rng(0).standard_normal((3, 4))
SPARSE = torch.eye(3).to_sparse()


def evaluated(reference, x=X, dtype="float64", wrt=(), **options):
    inputs = {"x": oracles.round_to(x, dtype)}
    return oracles.evaluate(kf.from_torch(reference), inputs, dtype=dtype, wrt=wrt, **options)


def writes_through_views(x):
    out = torch.zeros(2, 3, 4, dtype=x.dtype, device=x.device)
    rows = out.transpose(0, 1)[1:]
    rows[0, 1] = x[2]
    rows[1] += x[:2] * 2
    out.view(-1)[::5].mul_(3)
    out[0].diagonal().copy_(x[0, :3])
    return out


def a_reshape_that_copies_is_no_view(x):
    y = x.clone()
    copy, view = y.T.reshape(-1), y.reshape(-1)
    copy[0] = 5
    view[1] = 7
    return y * copy.view(3, 4)


def results_keep_their_operands_layout(x):
    y = x.T * 2
    y.T.view(-1)[1] = 0  # only a view in that layout
    y.contiguous()[0] = 1  # and so this is a copy
    return y


def an_expanded_view_sees_writes(x):
    row = x[0].clone()
    wide = row.expand(3, 4)
    row.exp_()
    return wide + row.as_strided((3, 1), (1, 1), 1)


def writes_to_its_input(x):
    x = x * 1 if x.requires_grad else x
    x[0] = 0
    x.unsqueeze_(0).transpose_(1, 2)
    return x.relu_()


def a_value_is_kept_from_before_a_write(x):
    y = x.clone()
    largest, where = y.detach().max(1)
    y[:, 0] = 100
    return y + largest[:, None] + where[:, None]


def writes_into_out(x):
    out, index = torch.empty(2, 3, dtype=x.dtype), torch.empty(3, dtype=torch.long)
    torch.max(x.detach(), 1, out=(out[0], index))
    torch.add(out[0], index, out=out[1])
    return out * x[:, 0]


def writes_under_masks(x):
    y = x.clone()
    y[y < 0] = 0.25
    y[x > 1] *= 2
    y[[0, 2], 1] = x[0, :2]
    return y.masked_fill_(torch.eye(3, 4) > 0, -1).index_add_(0, torch.tensor([1, 1]), x[:2])


def writes_to_complex_views(x):
    y = x.clone()
    pairs = torch.view_as_complex(y.view(3, 2, 2))
    pairs[1] *= 1j
    pairs.real[0] = 2
    return y


def counts_in_place(x):
    counts = torch.zeros(4, dtype=torch.int32)
    for row in x:
        counts[row.argmax()] += 1
    counts <<= 1
    return x * counts


def branches_on_data(x):
    total = 0.0
    for row in x:
        if row.sum() > 0 and row[0].item() < 5:
            total += row.max().item()
    steps = int((x > 0).sum()) + len((x < 0).nonzero()) + int(x.abs().max())
    return x * total / steps * math.cos(float(x[0, 0].detach())) + x.tolist()[1][1]


def makes_tensors_of_lists(x):
    sums = torch.tensor([row.sum().item() for row in x], dtype=x.dtype)
    mixed = x.new_tensor([[x[0, 0].detach().exp(), 1], [0.5, x.std().item()]])
    places = torch.as_tensor((x.argmax(), x.argmin()))
    return x * sums[:, None] * mixed.view(-1) + x.view(-1)[places].sum()


def stops_gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale + (x.round() - x).detach() + x.data[0]


def clamps_behind_autograds_back(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(min=0.1)
    return y * y


@pytest.mark.parametrize(
    "reference",
    [
        writes_through_views,
        a_reshape_that_copies_is_no_view,
        results_keep_their_operands_layout,
        an_expanded_view_sees_writes,
        writes_to_its_input,
        a_value_is_kept_from_before_a_write,
        writes_into_out,
        writes_under_masks,
        writes_to_complex_views,
        counts_in_place,
        branches_on_data,
        makes_tensors_of_lists,
        stops_gradients,
        clamps_behind_autograds_back,
    ],
)
def test_a_program_gives_what_torch_gives(reference):
    leaf, before = torch.tensor(X, requires_grad=True), X.copy()
    wanted = reference(leaf)
    upstream = np.random.default_rng(1).standard_normal(wanted.shape)
    (wanted * torch.tensor(upstream)).sum().backward()
    evaluation = evaluated(reference, wrt=["x"])
    assert not evaluation.doubt
    np.testing.assert_allclose(evaluation.outputs["out"].value, wanted.detach(), rtol=1e-12)
    np.testing.assert_allclose(evaluation.gradients({"out": upstream})["x"].value, leaf.grad, atol=1e-12)
    np.testing.assert_allclose(kf.from_torch(reference)(X), wanted.detach(), rtol=1e-12)  # with no graph
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize(
    "reference",
    [
        *(F.relu, F.leaky_relu, F.elu, F.hardtanh, F.hardswish, F.hardsigmoid, F.softshrink, F.relu6, abs),
        lambda x: x.clamp(0, 1),
        lambda x: x.max(0).values,
        lambda x: F.max_pool1d(x[None], 3, 1),
        lambda x: x.sort().values,
        lambda x: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none"),
    ],
)
def test_torchs_gradient_at_kinks_and_ties_passes(reference):
    x = np.array([-3, -1, -0.5, 0, 0, 0.5, 1, 3, 6, 6], np.float32)
    leaf = torch.tensor(x, requires_grad=True)
    (result := reference(leaf)).sum().backward()
    evaluation = evaluated(lambda x: reference(x), x, "float32", ["x"])
    expected = evaluation.gradients({"out": np.ones(result.shape, np.float32)})["x"]
    assert not oracles.compare(leaf.grad.numpy(), expected).failed
    assert oracles.compare(leaf.grad.numpy() + 20, expected).failed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("plain", [False, True])
def test_tensors_report_the_cases_dtype(dtype, plain):
    seen = []

    def reference(x):
        seen.extend([x.dtype, (x * torch.tensor(2.0)).dtype, (x + torch.ones(4)).dtype, x.argmax().dtype])
        return x + torch.finfo(x.dtype).eps

    evaluated(reference, dtype=dtype, plain=plain)
    assert seen == [getattr(torch, dtype), getattr(torch, dtype), torch.float32, torch.int64]


def test_a_narrower_float_is_permitted_and_not_demanded():
    x = X.astype(np.float32)
    loose, tight = (evaluated(f, x, "float32").outputs["out"] for f in (lambda x: x.half(), lambda x: x * 1))
    rounded = x.astype(np.float16).astype(np.float32)
    assert not oracles.compare(x, loose).failed
    assert not oracles.compare(rounded, loose).failed
    assert oracles.compare(rounded, tight).failed


def allowed_in_float32(reference):
    precision = kf.Precision(compute="float32")
    return evaluated(reference, dtype="float16", precision=precision).outputs["out"].radius


@pytest.mark.parametrize(
    "cast",
    [
        lambda y, x: y.to(x.dtype),
        lambda y, x: y.to(device=x.device, dtype=x.dtype),
        lambda y, x: y.T.type_as(x).T,
        lambda y, x: y.half().half().to(x),
    ],
)
def test_a_cast_to_the_dtype_that_a_tensor_has_permits_one_rounding(cast):
    widened = allowed_in_float32(lambda x: (x.float() * 0.3).half() + 1)
    assert np.allclose(allowed_in_float32(lambda x: cast(x * 0.3, x) + 1), widened, rtol=1e-3, atol=0)
    assert (widened > 10 * allowed_in_float32(lambda x: (x * 0.3).to(x.device) + 1)).all()
    assert (allowed_in_float32(lambda x: cast(x, x) * 0.3) == allowed_in_float32(lambda x: x * 0.3)).all()


def test_such_a_cast_gives_the_same_tensor():
    def reference(x):
        y = x * 2
        y.to(x.dtype)[0] = 7
        return y

    assert (evaluated(reference, dtype="float16").outputs["out"].value[0] == 7).all()


def test_a_cast_to_fp8_is_part_of_the_op():
    x = X.astype(np.float32)
    expected = evaluated(lambda x: x.to(torch.float8_e4m3fn).float(), x, "float32").outputs["out"]
    assert not oracles.compare(torch.tensor(x).to(torch.float8_e4m3fn).float().numpy(), expected).failed
    assert oracles.compare(x, expected).failed


def test_a_branch_that_rounding_could_turn_is_not_judged_and_names_its_line():
    def reference(x):
        return x if (x.exp().log() - x).sum() > 0 else -x

    line = reference.__code__.co_firstlineno + 1
    assert evaluated(reference, dtype="float32").doubt == f"test_torch_semantics.py:{line}"


def test_of_two_values_scattered_to_one_place_either_passes():
    def reference(x):
        return x[0].scatter(0, torch.tensor([1, 1, 3]), x[1])

    expected = evaluated(reference).outputs["out"]
    assert not oracles.compare(np.array([X[0, 0], X[1, 0], X[0, 2], X[1, 2]]), expected).failed
    assert oracles.compare(np.array([X[0, 0], X[1, 1], X[0, 2], X[0, 3]]), expected).failed


@pytest.mark.parametrize(("signs", "any_order"), [([1.0, -1.0], True), ([1.0, 1.0], False)])
def test_zeros_of_two_signs_may_land_in_any_order_and_are_still_judged(signs, any_order):
    evaluation = evaluated(lambda x: x[0].scatter(0, torch.tensor([1, 1]), 0 * x[0, 0] * torch.tensor(signs)))
    assert evaluation.any_order == any_order
    assert oracles.compare(np.array([X[0, 0], 1, X[0, 2], X[0, 3]]), evaluation.outputs["out"]).failed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.lstm = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True).eval()

    def forward(self, x, scale=2.0):
        return self.attention(self.lstm(self.norm(self.linear(x)))[0][None]) * scale


def test_a_module_is_a_truth_and_is_left_as_it_was():
    block = Block()
    state = {name: value.clone() for name, value in block.state_dict().items()}
    assert [*inspect.signature(kf.from_torch(block)).parameters] == ["x", "scale"]
    expected = evaluated(block, dtype="float32").outputs["out"]
    torch.testing.assert_close(block.state_dict(), state, rtol=0, atol=0)
    got = block(torch.tensor(X).float()).detach().numpy()
    assert not oracles.compare(got, expected).failed
    assert oracles.compare(got * np.float32(1.01), expected).failed


def test_parameters_and_buffers_may_be_inputs():
    block = Block().double()
    state = {name: value.numpy().copy() for name, value in block.state_dict().items()}

    @kf.from_torch
    def truth(x, **state):
        return torch.func.functional_call(block, state, (x,)), state["norm.running_var"]

    evaluation = oracles.evaluate(truth, {"x": X, **state}, dtype="float64", wrt=["linear.weight"])
    assert (state["norm.running_var"] == 1).all() and state["norm.num_batches_tracked"] == 0
    (wanted := block(torch.tensor(X)))[0, 0, 0].backward()
    np.testing.assert_allclose(evaluation.outputs["out0"].value, wanted.detach(), rtol=1e-9)
    np.testing.assert_allclose(evaluation.outputs["out1"].value, block.norm.running_var, rtol=1e-12)
    gradient = evaluation.gradients({"out0": np.eye(1, 12).reshape(1, 3, 4)})["linear.weight"]
    np.testing.assert_allclose(gradient.value, block.linear.weight.grad, atol=1e-9)


def test_a_cached_table_serves_later_calls_and_the_kernel():
    table = functools.cache(lambda: torch.arange(4).cos())

    def reference(x):
        return x * table()

    first, second = (evaluated(reference, dtype="float32").outputs["out"] for _ in range(2))
    np.testing.assert_array_equal(first.radius, second.radius)
    np.testing.assert_allclose(reference(torch.tensor(X)), second.value, rtol=1e-6)
    np.testing.assert_array_equal(evaluated(reference, dtype="float32").outputs["out"].value, first.value)


def test_state_from_an_earlier_call_is_refused():
    kept = []

    def reference(x):
        kept.append(x * 2)
        return kept[0] + x

    evaluated(reference)
    with pytest.raises(oracles.Unfollowable, match="computed in an earlier call"):
        evaluated(reference)


@pytest.mark.parametrize(
    ("reference", "error", "words"),
    [
        (lambda x: torch.linalg.svdvals(x), oracles.Unfollowable, r"torch's aten::_linalg_svd.*kf\.opaque"),
        (lambda x: (x / 3).view(torch.int64), oracles.Unfollowable, "a float's bits after arithmetic"),
        (lambda x: torch.ops.higher_order.cond(True, abs, abs, (x,)), oracles.Unfollowable, "order op cond"),
        (lambda x: torch.eye(3).to_sparse() @ x, oracles.Unfollowable, "sparse"),
        (lambda x, held=SPARSE: held @ x, oracles.Unfollowable, "sparse"),
        (lambda x: x.numpy(), oracles.Unfollowable, "to numpy"),
        (lambda x: torch.asarray([x.argmax(), x.argmin()]), oracles.Unfollowable, r"torch\.stack"),
        (lambda x: x.data_ptr(), oracles.Unfollowable, "address"),
        (lambda x: torch.autograd.grad(x.requires_grad_().sum(), x), oracles.Unfollowable, "autograd inside"),
        (lambda x: F.dropout(x, 0.1), kf.DeclarationError, "random: it runs dropout with p=0.1 in training"),
        (lambda x: x + torch.randn(4), kf.DeclarationError, "random: it runs aten::randn"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5), kf.DeclarationError, "dropout_p=0.5"),
    ],
)
def test_a_refusal_names_its_cause_and_line(reference, error, words):
    with pytest.raises(error, match=words) as caught:
        evaluated(reference)
    assert re.search(rf"test_torch_semantics\.py:{reference.__code__.co_firstlineno}\b", str(caught.value))


def test_an_unmapped_op_can_be_declared_opaque():
    spectrum = kf.opaque(np.linalg.svdvals, rtol=1e-4)
    expected = evaluated(lambda x: spectrum(x * 2).log(), dtype="float32").outputs["out"]
    got = torch.linalg.svdvals(torch.tensor(X).float() * 2).log().numpy()
    assert not oracles.compare(got, expected).failed
    assert oracles.compare(got + np.float32(0.01), expected).failed


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x + x.T,
        lambda x: x @ x,
        lambda x: x.T.view(-1),
        lambda x: x[0].add_(x[:1]),
        lambda x: x[0].expand(3, 4).add_(1),
        lambda x: x.long().mul_(x),
        lambda x: x.as_strided((4, 4), (4, 1)),
        lambda x: x[torch.tensor([3])],
        lambda x: x.gather(0, torch.tensor([[-1]])),
        lambda x: F.embedding(torch.tensor([-1]), x),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1, 4])),
        lambda x: F.conv1d(x, x.new_ones(1, 3, 5)),
        lambda x: F.max_pool1d(x, 5),
        lambda x: F.layer_norm(x, (3,)),
        lambda x: F.group_norm(x, 3),
        lambda x: x.topk(5),
        lambda x: x[:0].amax(0),
        lambda x: x if x > 0 else -x,
    ],
)
def test_what_torch_rejects_raises(reference):
    with pytest.raises((RuntimeError, IndexError)):
        reference(torch.tensor(X))
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        evaluated(reference)


def test_a_sample_at_a_pixels_centre_is_judged_and_other_modes_are_refused():
    def sampled(mode):
        return lambda x: F.grid_sample(
            x[None, None], x[None, None, :1, :2] * 0.1 * 0 - 1, mode, align_corners=True
        )

    expected = evaluated(sampled("bilinear"), dtype="float32").outputs["out"]
    assert expected.value.item() == pytest.approx(X[0, 0]) and expected.radius.item() < 1e-4
    with pytest.raises(oracles.Unfollowable, match="this mode of grid_sample"):
        evaluated(sampled("bicubic"))


def shifted_in_place(codes):
    packed = codes[::2].clone()
    packed <<= 4
    return packed | codes[1::2]


@pytest.mark.parametrize(
    "pack",
    [
        lambda codes: (codes[::2] << 4) | codes[1::2],
        lambda codes: (codes[::2] * 32 >> 1) + codes[1::2],
        lambda codes: (codes[::2] * 16 + codes[1::2]).view(torch.int8),
        shifted_in_place,
    ],
)
def test_a_packed_code_on_a_boundary_leaves_the_others_judged(pack):
    def reference(x):
        return pack(torch.bucketize(x / 3, torch.tensor([-0.5, 0.0, 0.5])).to(torch.uint8))

    x = np.float32([1.5, 0.3, -2, 2])
    evaluation = evaluated(reference, x, "float32")
    expected, right = evaluation.outputs["out"], reference(torch.from_numpy(x)).numpy()
    assert not evaluation.doubt and np.array_equal(expected.value, right)
    others = [right + np.array(change, right.dtype) for change in ([16, 0], [0, 1])]
    assert [oracles.compare(got, expected).failed for got in others] == [False, True]


def test_a_tensor_made_of_computed_numbers_keeps_their_budget():
    def reference(x):
        made = torch.tensor([row.square().mean().item() for row in x])
        assert made.dtype == torch.tensor(x.sum().item()).dtype == torch.float32
        return made

    expected = evaluated(reference, dtype="float32").outputs["out"]
    right = np.float32(X**2).mean(1)
    assert not oracles.compare(right, expected).failed and oracles.compare(right * 1.0001, expected).failed


@pytest.mark.parametrize("make", [lambda x, c: x.new_tensor(c), lambda x, c: torch.tensor(c, dtype=x.dtype)])
def test_a_constant_made_in_16_bits_may_be_rounded_and_need_not(make):
    def reference(x):
        return x - make(x, [0.456])

    expected = evaluated(reference, np.array([0.4375]), "bfloat16").outputs["out"]
    for constant, wrong in ((0.456, False), (0.455078125, False), (0.47, True)):
        assert oracles.compare(oracles.round_to([0.4375 - constant], "bfloat16"), expected).failed == wrong
