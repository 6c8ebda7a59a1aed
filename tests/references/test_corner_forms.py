"""Less usual forms of common ops. Each passes against itself, and fails once it is a little wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernfuzz as kf
import kernfuzz_oracles as oracles
from kernfuzz.backends.references.torch_framework import FRAMEWORK

ROWS, WIDTH = torch.tensor([0, 0, 2]), 65


def pooled_by_a_learned_power(x, y):
    power = y[0, 0].abs() + 2
    return x.abs().pow(power).mean(-1).pow(1 / power)


def stored_in_16_bits(x, y):
    hidden = (x.float() * 1.1).bfloat16().float()
    return (hidden * y.float()).to(x.dtype)


IN_FLOAT32 = {
    "a learned power": pooled_by_a_learned_power,
    "a product by rows": lambda x, y: x.index_reduce(0, ROWS, y[:3], "prod"),
    "a product without its own": lambda x, y: x.index_reduce(0, ROWS, y[:3], "prod", include_self=False),
    "any float as ldexp's exponent": torch.ldexp,
    "xlogy at zero": lambda x, y: torch.xlogy(y, x.abs()),
    "xlog1py at zero": lambda x, y: torch.special.xlog1py(y, x.abs()),
    "windows that share a maximum": lambda x, y: F.max_unpool1d(*F.max_pool1d_with_indices(x, 3, 1), 3, 1),
    "the ends of a grid as tensors": lambda x, y: (
        x * torch.linspace(y.detach().min(), y.detach().max(), WIDTH)
    ),
    "exp of a mask": lambda x, y: x * torch.exp(torch.arange(WIDTH) > 3),
    "sigmoid of a mask": lambda x, y: x * torch.sigmoid(torch.arange(WIDTH) > 3),
    "the angle of minus zero": lambda x, y: x + torch.angle(-torch.zeros(WIDTH)),
    "numbers alone": lambda x, y: x * torch.div(3, 7),
    "a number over integers": lambda x, y: 41 / torch.arange(1, 50),
    "a gradient through a narrowing cast": stored_in_16_bits,
}
IN_BFLOAT16 = {
    "a grid in 16 bits": lambda x, y: x[0, 0] * torch.linspace(-2, 1, 50, dtype=x.dtype),
    "a normal tail": lambda x, y: torch.special.ndtr(x * 2),
    "a gradient that torch leaves implicit": lambda x, y: torch.stack([x.sgn().sum(), y.sum()]),
}
IN_FLOAT64 = {
    "through float32": lambda x, y: x.float().to(x.dtype),
    "steps in float32": lambda x, y: (x.float() * torch.sin(y.float()) + x.float()).to(x.dtype),
}
CASES = [
    pytest.param(function, dtype, id=name)
    for dtype, table in (("float32", IN_FLOAT32), ("bfloat16", IN_BFLOAT16), ("float64", IN_FLOAT64))
    for name, function in table.items()
]


def wrong_results(reference, kernel, dtype):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(4, WIDTH, generator=generator, dtype=torch.float64) for name in "xy"}
    tensors["y"][3, :5] = 0
    tensors = {name: each.to(getattr(torch, dtype)).requires_grad_() for name, each in tensors.items()}
    inputs = {name: FRAMEWORK.to_numpy(each) for name, each in tensors.items()}
    evaluation = oracles.evaluate(
        kf.from_torch(lambda x, y: reference(x, y)), inputs, dtype=dtype, wrt=list(inputs)
    )
    got, expected = {"out": kernel(*tensors.values())}, dict(evaluation.outputs)
    if got["out"].requires_grad:
        upstream = torch.randn(got["out"].shape, generator=generator, dtype=torch.float64).to(
            got["out"].dtype
        )
        grads = torch.autograd.grad(got["out"], list(tensors.values()), upstream, materialize_grads=True)
        got |= dict(zip(tensors, grads, strict=True))
        expected |= evaluation.gradients({"out": FRAMEWORK.to_numpy(upstream)})
    return {name for name in got if oracles.compare(FRAMEWORK.to_numpy(got[name]), expected[name]).failed}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("function", "dtype"), CASES)
def test_it_passes_against_itself_and_not_a_tenth_off(function, dtype):
    assert wrong_results(function, function, dtype) == set()
    assert "out" in wrong_results(function, lambda x, y: function(x, y) * 1.125, dtype)


@pytest.mark.parametrize(("cast", "wrong"), [(torch.Tensor.bfloat16, set()), (torch.Tensor.float, {"x"})])
def test_a_gradient_may_be_rounded_only_where_the_reference_narrows(cast, wrong):
    def rounding_its_gradient(x, y):
        (hidden := x * 1.1).register_hook(lambda grad: grad.bfloat16().float())
        return hidden * y

    assert wrong_results(lambda x, y: cast(x * 1.1).float() * y, rounding_its_gradient, "float32") == wrong


def test_an_op_that_torch_cannot_spell_is_refused_by_its_own_name():
    with pytest.raises(oracles.Unfollowable, match="aten::special_log_ndtr"):
        oracles.evaluate(
            kf.from_torch(lambda x: torch.special.log_ndtr(x)), {"x": np.full(3, 4.0)}, dtype="float32"
        )
