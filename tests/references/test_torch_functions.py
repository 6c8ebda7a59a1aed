"""A reference's `torch.autograd.Function` has the gradient that its own `backward` gives."""

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import kernfuzz as kf
import kernfuzz_oracles as oracles

X, W, G = np.random.default_rng(0).standard_normal((3, 3, 4))


class Quantise(Function):
    @staticmethod
    def forward(ctx, x, scale, limit):
        ctx.save_for_backward(x / scale, None)
        ctx.limit = limit
        return (x / scale).round().clamp(-limit, limit) * scale

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        steps, _ = ctx.saved_tensors
        inside = steps.abs() <= ctx.limit
        by_scale = grad * (steps.round().clamp(-ctx.limit, ctx.limit) - steps.mul_(inside))
        return grad * inside, by_scale if ctx.needs_input_grad[1] else None, None


class Reverse(Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Several(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w, gain=3.0):
        return x * w, x.argmax(-1), x + 1, w.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[2]
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, product, index, shifted, unused):
        return product * ctx.gain + shifted + unused, None, None


class Lazy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.gain = 5
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, grad, unused):
        assert unused is None
        return grad * vars(ctx).pop("gain")


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: grad * 5)


class Turn(Function):
    forward = staticmethod(lambda ctx, z: z * 1j)
    backward = staticmethod(lambda ctx, grad: grad * (2 + 1j))


quantise = Quantise.apply


def several(x, w):
    product, index, shifted, _ = Several.apply(x, w)
    return product * shifted + index[..., None]


def in_place(x, w):
    y = x * w
    InPlace.apply(y)
    return y * x


def without_gradients(x, w):
    with torch.no_grad():
        y, row = Reverse.apply(x), w[0]
    return y * x + row * w + Reverse.apply(w.detach())


REFERENCES = {
    "a broadcast scale": lambda x, w: quantise(x.exp(), w[0].abs() / 4, 7) * w,
    "a constant scale": lambda x, w: quantise(x, torch.tensor(0.25), 3) * w,
    "its input returned": lambda x, w: Reverse.apply(x) * x + Reverse.apply(Reverse.apply(w.T)).T,
    "several outputs": several,
    "under vmap": torch.vmap(several),
    "an unused output": lambda x, w: Lazy.apply(x)[0] * w,
    "in place": in_place,
    "complex": lambda x, w: Turn.apply(torch.complex(x, w)).abs(),
    "without gradients": without_gradients,
    "checkpoint": lambda x, w: checkpoint(lambda a: Reverse.apply(a).sin(), x, use_reentrant=True) * w,
    "new checkpoint": lambda x, w: checkpoint(lambda a: Reverse.apply(a).sin(), x, use_reentrant=False) * w,
}


def evaluated(reference, dtype="float64"):
    inputs = {"x": oracles.round_to(X, dtype), "w": oracles.round_to(W, dtype)}
    truth = kf.from_torch(lambda x, w: reference(x, w))
    return oracles.evaluate(truth, inputs, dtype=dtype, wrt=["x", "w"])


def natively(reference, dtype):
    x, w = (torch.tensor(each, dtype=dtype, requires_grad=True) for each in (X, W))
    (out := reference(x, w)).backward(torch.tensor(G, dtype=dtype))
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in (x, w)]
    return out.detach().numpy(), dict(zip("xw", (grad.numpy() for grad in grads), strict=True))


@pytest.mark.parametrize("name", REFERENCES)
def test_values_and_gradients_are_torchs(name):
    evaluation = evaluated(REFERENCES[name])
    out, grads = natively(REFERENCES[name], torch.float64)
    np.testing.assert_allclose(evaluation.outputs["out"].value, out, atol=1e-12)
    for _ in range(2):  # a backward pass that writes to what it saved must not spoil the next
        for key, expected in evaluation.gradients({"out": G}).items():
            np.testing.assert_allclose(expected.value, grads[key], atol=1e-12)


def test_the_backward_pass_has_a_budget():
    reference = REFERENCES["a broadcast scale"]
    expected = evaluated(reference, "float32").gradients({"out": G.astype(np.float32)})
    for name, grad in natively(reference, torch.float32)[1].items():
        assert not oracles.compare(grad, expected[name]).failed
        assert oracles.compare(grad * np.float32(1.001), expected[name]).failed


def test_too_few_gradients_are_named():
    class Short(Function):
        forward = staticmethod(lambda ctx, x, w: x * w)
        backward = staticmethod(lambda ctx, grad: grad)

    with pytest.raises(kf.DeclarationError, match=r"Short\.backward returned 1 gradients for 2 arguments"):
        evaluated(Short.apply).gradients({"out": G})
