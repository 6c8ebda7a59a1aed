"""Every entry of the table, against torch in float64: values, and gradients by autograd."""

# ruff: noqa: E501

import functools

import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernfuzz_oracles as oracles
from kernfuzz.backends.torch_truth import computing, from_torch
from kernfuzz.backends.torch_truth.ops import TABLE

# A line is one expression. Its tensors are named by their shapes, as x3_4 is [3, 4]: those in x, y and z are
# normal, those in p lie between 0 and 1, and those in i are integers below 3. `x`, `y`, `z` and `p` are [3, 4].
EXPRESSIONS = """
x + y, x - y, x * y, x / y, 2 - x, 2 / x, -x, x + 1, torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3)
x + y4, x * y3_1, x + i3_4, x * (y > 0), i3_4 / 2, i3_4 * 0.5, torch.sin(i3_4) * x
x**2, x**3, p**1.5, p**x, 2**x, p.rsqrt(), p.sqrt(), x.reciprocal(), x.abs(), x.square()
x.exp(), x.exp2(), x.expm1(), p.log(), p.log2(), p.log10(), p.log1p(), x.erf(), x.erfc(), x.sinc()
x.sin(), x.cos(), x.tan(), x.sinh(), x.cosh(), x.tanh(), p.asin(), p.acos(), x.atan(), x.atan2(y)
x.asinh(), (p + 1).acosh(), p.atanh(), x.hypot(y), x.logaddexp(y), x.logaddexp2(y), x.deg2rad(), x.rad2deg()
x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1), x.frac(), x.sign(), x.detach().sgn(), x.signbit()
x.fmod(p), x % p, x.div(p, rounding_mode="floor"), x.div(p, rounding_mode="trunc"), x.copysign(y)
x.detach() // p.detach(), x.detach().heaviside(y.detach()), *x.frexp(), *x.tril().detach().frexp()
x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.clamp(-0.5, 0.5), x.clamp(max=y), x.clamp_min(0), x.clamp_max(0)
x.addcmul(y, z, value=2), x.addcdiv(y, z), x.lerp(y, 0.3), x.lerp(y, p), x.xlogy(p), torch.special.xlog1py(x, p)
(x * 9).lgamma(), (x * 9).digamma(), (p + 1).mvlgamma(2), p.logit(), p.logit(0.2), torch.special.ndtr(x), torch.special.expit(x)
x == y, x != y, x < y, x <= 0, x > y, x >= 0, x.isnan(), x.isinf(), x.isfinite(), x.isposinf(), x.isneginf()
x.logical_and(y > 0), x.logical_or(y), x.logical_xor(y > 0), x.logical_not(), x.isclose(y, 0.5)
torch.where(x > 0, x, y), torch.where(x > 0, 1.0, y), x.masked_fill(y > 0, -2.5), x.masked_fill(y4 > 0, z[0, 0])
torch.where(y > 0, x, torch.nan).nan_to_num(), torch.where(y > 0, x, torch.inf).nan_to_num(posinf=3.0)
x.relu(), x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.mish(x), F.logsigmoid(x), F.glu(x)
F.softplus(x), F.softplus(x * 30), F.softplus(x, 2, 1), F.elu(x, 0.5), F.selu(x), F.celu(x, 2), F.leaky_relu(x, 0.2)
F.prelu(x, y4), F.hardtanh(x), F.relu6(x * 5), F.hardsigmoid(x * 3).detach(), F.hardswish(x * 3), F.softsign(x)
F.hardshrink(x), F.softshrink(x), F.threshold(x, 0.1, 2), F.tanhshrink(x), F.dropout(x, 0.5, False), F.dropout(x, 0)
x.sum(), x.sum(0), x.sum((0, 1), True), x.mean(), x.mean(-1, True), x.prod(), x.prod(1), x.nansum(1), x[0, 0].sum(0)
x.max(), x.min(), x.amax(1), x.amin((0, 1)), *x.max(0), *x.min(1, True), *x.detach().aminmax(dim=1), x.max(y)
x.argmax(), x.argmax(1, True), x.argmin(0), x.any(), x.all(1), x.count_nonzero(1), (x > 0).sum(), (x > 0).float().mean().double() > 0.1
x.var(), x.var(1), x.var(0, unbiased=False), x.std(1, keepdim=True), *torch.var_mean(x, 1), *torch.std_mean(x, 0)
x.norm(), x.norm(1, 1), x.norm(3, 0), x.norm(torch.inf, 1), x.dist(y), F.normalize(x), torch.linalg.matrix_norm(x)
F.cosine_similarity(x, y), F.pairwise_distance(x, y), torch.cdist(x, y5_4), torch.cdist(x, y5_4, 1)
torch.cdist(x2_26_3, y3_3), torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"), torch.cdist(x, x), F.pdist(x), F.pdist(x, 3), x.tril(-1).norm(dim=1)
x.softmax(0), x.log_softmax(-1), F.softmin(x, 1), x.logsumexp(1), x[0, 0].softmax(0)
torch._safe_softmax(x.masked_fill(torch.arange(3)[:, None] == 1, -torch.inf), 1)
x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), *x.cummax(1), *x.cummin(0), x.diff(), x.flip(1).cumsum(1).flip(1)
*x.sort(), *x.sort(0, True), *x.sort(stable=True, descending=True), x.argsort(), *x.topk(2), *x.topk(2, 0, False)
*x.kthvalue(2), *x.median(1), x.median(), torch.bucketize(x, y5.sort()[0]), torch.searchsorted(y.sort()[0], x, right=True)
x.T, x.t(), x.view(2, 6), x.T.reshape(-1), x[1], x[:, ::2], x[None, :, 1:3], x3_1.expand(2, 3, 4), x.diagonal(1)
*x.split(3, 1), *x.chunk(2), *x.unbind(), x.unfold(1, 2, 1), x.as_strided((2, 2), (1, 3), 2), x.narrow(1, 1, 2)
torch.cat([x, y, torch.empty(0)], 1), torch.stack([x, y], -1), torch.cat([x, i3_4]), x.tril(), x.triu(1), x4.diag()
x.flip(0), x.roll(1, 1), x.rot90(), x.repeat(2, 1, 2), x.diag_embed(1), x.diag(), x.tile(2), x.masked_select(y > 0)
x.repeat_interleave(2, 1), x.repeat_interleave(i3, 0), x.masked_scatter(y > 0, z), x.put(i5 - 1, y5, True), x.put(torch.tensor([7, 0]), y2)
x.nonzero_static(size=2), x.relu().nonzero_static(size=14, fill_value=9), (x > 0).nonzero_static(size=13)
x.slice_scatter(y3_2, 1, 0, 4, 2), x.select_scatter(y4, 0, 1), x.diagonal_scatter(y3)
F.pad(x, (1, 2)), F.pad(x, (-1, 2, 1, 0), value=1.5), F.pad(x1_3_4, (1, 2), "circular")
*(F.pad(x2_3_4_5[(0,) * (3 - n)], (1, 2) * n, mode) for n in (1, 2, 3) for mode in ("reflect", "replicate"))
F.pixel_shuffle(x1_4_2_3, 2), F.pixel_unshuffle(x1_2_4_2, 2), F.channel_shuffle(x1_4_2_3, 2)
F.unfold(x2_2_4_5, (2, 3), padding=1, stride=2), F.fold(x2_8_9, (4, 5), 2, (1, 2), 1, 2)
x[i5], x[:, i2_2], x[i5, i5], x[y > 0], x2_3_4[:, i5, None, i5], x[x.argmax(0)], x.index_select(1, i5), x.take(i5), x.nonzero()
x.gather(1, i2_5), x.gather(0, i5_4), x.take_along_dim(i3_2, 1), F.embedding(i2_5, x), F.embedding(i2_5, x, 1)
x.scatter(1, y.argsort()[:2, :3], z2_3), x.scatter(0, i1_4, 2.0), x.scatter_add(1, i3_4, y), x.index_add(0, i5, y5_4, alpha=2)
*(x.scatter_reduce(0, i5_4, y5_4, how, include_self=own) for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False))
x.index_reduce(0, i5, y5_4, "mean"), x.index_copy(1, torch.tensor([2, 0]), y3_2), x.index_fill(1, i2, 2.0)
x.index_put((i5,), y5_4, True), x.index_put((y > 0,), z[0, 0]), x.index_put((torch.tensor([2, 0]),), y4), i5.bincount(x5.detach())
x @ y4_2, x4 @ y4_2, x @ y4, x4 @ y4, x2_3_4 @ y4_2, x.mm(y.T), x2_3_4.bmm(y2_4_2), x.mv(y4), x4.dot(y4), x4.vdot(y4)
z2.addmm(x, y4_2, beta=2, alpha=3), z3_2.baddbmm(x2_3_4, y2_4_2, beta=0), z3_2.addbmm(x2_3_4, y2_4_2), z3.addmv(x, y4), z.addr(x3, y4)
F.linear(x2_3_4, y5_4, z5), F.linear(x, y4), F.bilinear(x, y3_2, z5_4_2, z5), x3.outer(y4), x.kron(y2_2), torch.tensordot(x, y, 2)
torch.einsum("bij,bjk->bik", x2_3_4, y2_4_2), torch.einsum("i j, k j, k -> i", x, y, z3), torch.einsum("...j,j->", x2_3_4, y4), torch.einsum("ii", x3_3)
x3_3.trace(), torch.linalg.cross(x2_3, y2_3), torch.linalg.inv(x3_3), torch.linalg.solve(x3_3, y), torch.linalg.solve(x2_3_3, y2_3), x3_3.matrix_power(3)
torch.linalg.solve_triangular(x3_3, y, upper=False), torch.linalg.solve_triangular(x4_4, y, upper=True, left=False, unitriangular=True)
torch.triangular_solve(y, x3_3, transpose=True)[0], x2_4_4.det(), *x2_4_4.slogdet(), (x @ x.T).logdet(), x0_0.det(), torch.cholesky_solve(y, z3_3, True)
torch.linalg.cholesky(p2_3_3 + 4 * torch.eye(3)), torch.linalg.cholesky(p3_3 + 4 * torch.eye(3), upper=True), torch.cholesky_solve(y, z3_3)
*(F.ctc_loss(x6_2_4, torch.tensor([[1, 1, 2], [3, 2, 1]]), [6, 4], lengths, 0, how) for lengths, how in (([3, 2], "none"), ([2, 0], "mean")))
F.ctc_loss(x3_2_4.log_softmax(2), torch.tensor([1, 1, 0, 2]), torch.tensor([3, 2]), torch.tensor([3, 1]), 3, "sum", True), F.ctc_loss(x4_3, torch.tensor([2]), [4], [1])
F.scaled_dot_product_attention(x2_2_3_4, y2_2_5_4, z2_2_5_4), F.scaled_dot_product_attention(x2_3_4, y2_5_4, z2_5_2, is_causal=True, scale=0.3)
F.scaled_dot_product_attention(x1_4_3_4, y1_2_5_4, z1_2_5_4, p3_5.detach(), enable_gqa=True), F.scaled_dot_product_attention(x, y5_4, z5_2, torch.ones(3, 5).tril(-1) > 0)
F.layer_norm(x, (4,), y4, z4), F.layer_norm(x2_3_4, (3, 4)), F.rms_norm(x, (4,), y4), F.group_norm(x2_4_3, 2, y4, z4), F.local_response_norm(x2_4_3, 2)
F.batch_norm(x2_4_3, None, None, y4, z4, True), F.batch_norm(x, y4.detach(), p4.detach(), z4), F.instance_norm(x2_4_3_2, weight=y4, bias=z4)
F.batch_norm(x2_4_3, m := y4.detach().clone(), v := p4.detach().clone(), training=True), m, v
F.instance_norm(x2_4_3, m := y4.detach().clone(), v := p4.detach().clone()), m, v, torch._weight_norm(x, y3_1, 0)
F.conv1d(x2_4_7, y6_2_3, z6, 2, 1, 2, 2), F.conv1d(x4_7, y3_4_2, padding="same"), F.conv2d(x2_3_5_6, y3_1_2_3, z3, (1, 2), (2, 0), groups=3)
F.conv3d(x1_2_4_5_4, y3_2_2_3_1, None, 2, 1), F.conv2d(x1_2_5_5, y3_2_1_1)
*(F.conv_transpose1d(x2_4_5, y4_3_3, z6, s, pad, s - 1, 2, d) for s in (1, 2, 3, 4) for pad in (0, 2) for d in (1, 2, 3))
F.conv_transpose2d(x2_2_3_4, y2_3_3_2, None, (2, 3), (1, 0), (1, 2)), F.conv_transpose3d(x1_2_2_3_2, y2_1_3_3_3, z1, 2, 1, 1), F.conv_transpose1d(x1_1_1, y1_1_5, None, 2, 2)
F.max_pool1d(x2_3_7, 3, 2, 1), F.max_pool2d(x2_5_6, 2), F.max_pool2d(x1_2_7_6, (2, 3), 2, 1, (2, 1), True), F.max_pool3d(x1_2_4_5_4, 2, 1)
*F.max_pool1d(x2_7, 2, return_indices=True), *F.max_pool2d(x2_5_6, 3, 2, 1, return_indices=True), *F.max_pool3d(x1_4_5_4, 2, return_indices=True)
F.max_unpool2d(*F.max_pool2d(x2_4_6, 2, return_indices=True), 2), F.max_unpool3d(*F.max_pool3d(x1_2_4_4, 2, return_indices=True), 2)
*(F.avg_pool2d(x2_6_7, 3, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True))
F.avg_pool1d(x2_3_7, 2), F.avg_pool2d(x2_5_6, 2, divisor_override=3), F.avg_pool3d(x1_2_4_5_4, 2, ceil_mode=True), F.lp_pool1d(x2_3_7, 2, 2)
F.adaptive_avg_pool1d(x2_7, 3), F.adaptive_avg_pool2d(x2_5_6, (3, 4)), F.adaptive_avg_pool2d(x1_2_5_6, 1), F.adaptive_avg_pool3d(x1_4_5_4, 2)
F.adaptive_max_pool1d(x2_7, 3), *F.adaptive_max_pool2d(x2_5_6, (3, 8), True), F.adaptive_max_pool3d(x1_4_5_4, 2)
*(F.interpolate(x, scale_factor=1.7, mode=mode) for x in (x1_2_3, x1_2_3_4, x1_1_2_3_2) for mode in ("nearest", "nearest-exact"))
F.interpolate(x1_2_5, 8, mode="linear"), F.interpolate(x1_2_3_4, scale_factor=1.7, mode="bilinear"), F.interpolate(x1_1_2_3_2, (3, 2, 5), mode="trilinear", align_corners=True)
F.interpolate(x1_2_5_4, (7, 3), mode="bicubic"), *(F.interpolate(x1_2_7_6, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic"))
*(F.grid_sample(x2_3_4_5, x2_3_2_2, mode, pad, corners) for mode in ("bilinear", "nearest") for pad in ("zeros", "border", "reflection") for corners in (False, True))
F.grid_sample(x1_2_3_4_2, x1_2_2_2_3 / 2, align_corners=False)
F.cross_entropy(x, i3), F.cross_entropy(x, i3, p4.detach(), ignore_index=1), F.cross_entropy(x, i3, label_smoothing=0.1), F.cross_entropy(x, p)
F.nll_loss(x2_3_4, i2_4, reduction="none"), F.nll_loss(x4, i3[0], reduction="sum"), F.multi_margin_loss(x, i3, 2, weight=p4.detach())
F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y, "none", 0.7), F.soft_margin_loss(x, y.detach().sign())
F.binary_cross_entropy(p, p3_4, p4.detach()), F.binary_cross_entropy_with_logits(x, p, pos_weight=p4.detach()), F.kl_div(x, p, reduction="batchmean")
F.triplet_margin_loss(x, y, z), F.hinge_embedding_loss(x, y.sign().detach()), F.margin_ranking_loss(x, y, z.sign()), F.cosine_embedding_loss(x, y, z3.sign())
torch.view_as_real(torch.complex(x, y) * torch.polar(p, z)), torch.view_as_complex(x3_2).abs(), torch.complex(x, y).angle(), (x * 1j).exp().imag
(torch.complex(x, y).conj() @ torch.complex(z, p).T).real, torch.complex(x, y).conj_physical().sum(0).imag, torch.complex(x, y).roll(1).real
torch.fft.irfft(torch.fft.rfft(x, 8) * torch.fft.rfft(y, 8))[..., :4], torch.fft.ifft(torch.fft.fft(x, dim=0), norm="ortho").real
*(f(x).abs() for f in (torch.fft.fft2, torch.fft.ifft2, torch.fft.rfft2, torch.fft.fftn, torch.fft.ifftn, torch.fft.rfftn))
torch.view_as_real(x16.stft(4, 2, window=p4, return_complex=True)), x16.stft(4, normalized=True, onesided=False, return_complex=True).real
torch.complex(x16, y16).stft(4, return_complex=True).imag, torch.fft.hfft(torch.complex(x, y)), torch.fft.ihfft(x, norm="ortho").imag + 0, torch.fft.hfft2(torch.complex(x, y), norm="forward")
*(F.embedding_bag(i7, x, torch.tensor([0, 2, 2, 6]), mode=mode, padding_idx=pad) for mode in ("sum", "mean", "max") for pad in (None, 1))
F.embedding_bag(i2_5, x), F.embedding_bag(i7, x, torch.tensor([0, 3, 7]), mode="sum", per_sample_weights=y7, include_last_offset=True)
*(torch.segment_reduce(x5_2, how, lengths=torch.tensor([2, 3])) for how in ("sum", "mean", "max", "min", "prod"))
*(torch.segment_reduce(x5.detach(), how, offsets=torch.tensor([0, 2, 2, 5]), initial=0.5) for how in ("sum", "mean", "max"))
F.affine_grid(x2_2_3, (2, 1, 3, 4)), x.renorm(2, 0, 1.5), torch.special.entr(p), x.ldexp(i3_4).detach(), x * torch.ones(4).ldexp(i4)
torch.native_layer_norm(x, (4,), y4, z4, 1e-5)[0], *torch.native_layer_norm(x.detach(), (4,), None, None, 1e-5), torch.block_diag(x, y2_2), torch.t_copy(x)
torch.ops.aten.gelu_backward(y, x), torch._softmax_backward_data(y, p, 1, torch.float64), torch.ops.aten.threshold_backward(y, x, 0), torch.ops.aten.silu_backward(y.detach(), x.detach())
*torch.ops.aten.native_layer_norm_backward(y.detach(), x.detach(), (4,), z3_1.detach(), p3_1.detach(), y4.detach(), z4.detach(), [True] * 3)
x.detach().histc(5), x.detach().histc(3, -1, 1), i3_4.double().histc(3, 0, 2)
*torch._foreach_addcdiv([x, y4], [y, z4], [p, p4], [2.0, 3.0]), *torch._foreach_norm([x, y4]), *torch._foreach_lerp([x], [y], 0.3), *torch._foreach_pow(2, [x]), *torch._foreach_maximum([x], 0.1)
*(torch._foreach_add_(own := [x.clone(), y4.clone()], [z, z4], alpha=2) and () or own), *(torch._foreach_sqrt_(own := [p.clone()]) and () or own)
torch.fft.irfft2(torch.complex(x, y)), torch.fft.irfftn(torch.complex(x, y), (3, 7))
x + torch.arange(4), x * torch.linspace(0, 1, 4), x @ torch.eye(4), x + torch.full((4,), 0.1), x.new_ones(2), torch.zeros_like(x), x + torch.tensor([1, 2, 3, 4.5])
x * torch.hann_window(4), x.long(), x.bool(), x.to(torch.int8) // 2, (x > 0) & (y > 0), x.clone(), x.T.contiguous(), x.detach() * x
"""

# Ties make integers and booleans uncertain, and then they too take the table's route.
UNCERTAIN = """
(m := x.exp().log() >= x) & (y > 0), m | (y > 0), m ^ (y > 0), ~m, F.one_hot(torch.stack([x, x], -1).argmax(-1), 3)
(n := torch.stack([x, x], -1).argmax(-1) + 6) << 2, n >> 1, n.clone().__ilshift__(1), n.clone().__irshift__(1)
torch.bitwise_left_shift(n := torch.stack([x, x], -1).argmax(-1) + 6, 2), torch.bitwise_right_shift(n, 1)
"""


class Tensors(dict):
    """Makes each tensor when an expression first names it."""

    def __missing__(self, name):
        kind, sizes = name[0], name[1:] or "3_4"
        if kind not in "xyzpi" or not sizes.replace("_", "").isdigit():
            raise KeyError(name)
        shape, generator = [*map(int, sizes.split("_"))], np.random.default_rng([*name.encode()])
        draw = {"p": generator.random, "i": functools.partial(generator.integers, 0, 3)}
        self[name] = draw.get(kind, generator.standard_normal)(shape)
        return self[name]


def inputs_of(code):
    names = {*code.co_names, *(name for inner in code.co_consts for name in getattr(inner, "co_names", ()))}
    made = Tensors()
    for name in names:
        try:
            made[name]
        except KeyError:
            continue
    return dict(made)


def compare_with_torch(expression, *, judged=True):
    code = compile(f"({expression},)", "<expression>", "eval")
    inputs = inputs_of(code)
    wrt = [name for name in inputs if name[0] != "i"]
    described = []

    def reference(**tensors):
        results = eval(code, {"torch": torch, "F": F, **tensors})
        described.append([(result.dtype, result.shape) for result in results])
        return results

    leaves = {name: torch.tensor(array, requires_grad=name in wrt) for name, array in inputs.items()}
    wanted = reference(**leaves)
    evaluation = oracles.evaluate(from_torch(reference), inputs, dtype="float64", wrt=wrt)
    assert described[0] == described[1]
    assert not evaluation.doubt
    upstream, loss = {}, 0
    for (name, ours), theirs in zip(evaluation.outputs.items(), wanted, strict=True):
        np.testing.assert_allclose(ours.value, theirs.detach(), rtol=1e-9, atol=1e-12, err_msg=name)
        if judged:
            assert ours.radius is None or np.isfinite(ours.radius).all(), name
        if theirs.is_floating_point():
            upstream[name] = np.random.default_rng(len(upstream)).standard_normal(theirs.shape)
            loss = loss + (theirs * torch.tensor(upstream[name])).sum()
    if torch.is_tensor(loss) and loss.requires_grad:
        loss.backward()
    for name, ours in evaluation.gradients(upstream).items():
        theirs = 0 if leaves[name].grad is None else leaves[name].grad
        np.testing.assert_allclose(ours.value, theirs, rtol=1e-7, atol=1e-9, err_msg=f"gradient of {name}")


@pytest.fixture(autouse=True)
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines(), ids=lambda line: line[:40])
def test_values_and_gradients_are_torchs(expression):
    compare_with_torch(expression)


@pytest.mark.filterwarnings("ignore")
def test_the_expressions_call_every_entry(monkeypatch):
    names, called, compute = {id(entry): name for name, entry in TABLE.items()}, set(), computing.compute

    def spying(op, entry, *rest):
        def function(*arguments, **options):
            called.add(names[id(entry)])
            return entry.function(*arguments, **options)

        return compute(op, entry and attrs.evolve(entry, function=function), *rest)

    monkeypatch.setattr(computing, "compute", spying)
    for expression in (EXPRESSIONS.strip() + UNCERTAIN).splitlines():
        code = compile(f"({expression},)", "<expression>", "eval")
        truth = from_torch(lambda code=code, **tensors: eval(code, {"torch": torch, "F": F, **tensors}))
        oracles.evaluate(truth, inputs_of(code), dtype="float64")
    assert TABLE.keys() - called == set()
